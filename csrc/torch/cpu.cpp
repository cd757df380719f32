#include "torch/cpu.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/bitwise_left_shift.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "torch/dtypes.h"

namespace tgemm::cpu {
namespace {

constexpr std::array<float, 16> kE2m1Values{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// Each value `times` over along `dim`, cut to `size`.
at::Tensor repeated(const at::Tensor& values, int64_t dim, int64_t times, int64_t size) {
  return values.repeat_interleave(times, dim).narrow(dim, 0, size);
}

// [runs, rows, run] as [rows, runs * run].
at::Tensor deinterleaved(const at::Tensor& tensor) { return tensor.transpose(0, 1).flatten(1); }

// A pack is the high nibbles of two runs of 16 values, and then the low bytes of each (docs/operators.md).
at::Tensor from_fp12(const at::Tensor& rows) {
  const at::Tensor packs = rows.to(at::kShort).unflatten(-1, {rows.size(-1) / 48, 3, 4, 4});
  const at::Tensor nibbles = packs.select(-3, 0);
  const at::Tensor rotated = at::bitwise_right_shift(nibbles, 4) + nibbles.roll(-1, -1).bitwise_and(8) * 16;
  const at::Tensor high = at::stack({nibbles, rotated}, -3);
  const at::Tensor magnitudes = (high.bitwise_and(7) * 256 + packs.slice(-3, 1)) * 8;
  const at::Tensor values = magnitudes.view(at::kHalf).to(at::kFloat) * at::where(high >= 128, -1, 1);
  return values.unflatten(-1, {2, 2}).transpose(-3, -2).flatten(-5);
}

// An operand's values, as rows of K. Sums of fewer than 2^31 products of bytes are exact in float64, which has a fast
// matmul.
at::Tensor rows_of_k(at::Tensor rows, Type type, const Checked& checked) {
  if (checked.epilogue.interleaved) rows = deinterleaved(rows);
  if (bits_of(type) == 4) {
    // Shifting down from the top of the byte extends an int8's sign.
    const at::Tensor bytes = type == Type::i4 ? rows.view(at::kChar) : rows;
    rows = at::bitwise_right_shift(at::stack({at::bitwise_left_shift(bytes, 4), bytes}, -1), 4).flatten(-2);
  }
  if (type == Type::e4m7) rows = from_fp12(rows);
  if (type == Type::e2m1) rows = at::tensor(c10::ArrayRef<float>(kE2m1Values)).take(rows.to(at::kLong));
  return rows.narrow(-1, 0, checked.product.k.expect_int())
      .to(accumulator_type(checked.a) == Type::f32 ? at::kFloat : at::kDouble);
}

// A low-bit weight, less its zero points and times the scales of its groups.
at::Tensor dequantized(at::Tensor b, const Views& views, const Checked& checked) {
  const auto of_each_value = [&](Slot slot) {
    at::Tensor values = views[slot].to(at::kFloat);
    if (values.size(-1) > 1) values = repeated(values, -1, checked.block_scales.segment, b.size(-1));
    return values.size(-2) > 1 ? repeated(values, -2, checked.group, b.size(-2)) : values;
  };
  if (views[kZeroB].defined()) b = b - of_each_value(kZeroB);
  return checked.group == 0 ? b : b * of_each_value(kScaleB);
}

at::Tensor sum_scaled_blocks(const at::Tensor& a, const at::Tensor& b, const Views& views, const Checked& checked) {
  const BlockScaleSpec& spec = checked.block_scales;
  const at::Tensor scale_a = !spec.a ? at::Tensor() : views[kScaleA].to(at::kFloat);
  const at::Tensor scale_b =
      !spec.b ? at::Tensor() : repeated(views[kScaleB].to(at::kFloat), -1, spec.segment, b.size(-1));
  const auto block_of = [](const at::Tensor& operand, int64_t dim, int64_t block) {
    return operand.slice(dim, block * kScaleBlock, (block + 1) * kScaleBlock);
  };
  at::Tensor sums = a.slice(-1, 0, 0).matmul(b.slice(-2, 0, 0)).to(at::kFloat);
  for (int64_t block = 0; block < ceil_div(a.size(-1), kScaleBlock); ++block) {
    at::Tensor weight = scale_a.defined() ? scale_a.narrow(-1, block, 1) : sums.new_ones({});
    if (scale_b.defined()) weight = weight * scale_b.narrow(-2, block, 1);
    sums.addcmul_(block_of(a, -1, block).matmul(block_of(b, -2, block)).to(at::kFloat), weight);
  }
  return sums;
}

// int32 sums come back as int32, wrapped. It adds the column sums of b, if a zero point needs them.
at::Tensor multiply(Views& views, const Checked& checked) {
  const at::Tensor a = rows_of_k(views[kA], checked.a, checked);
  const at::Tensor b = dequantized(rows_of_k(views[kB].mT(), checked.b, checked).mT(), views, checked);
  if (checked.block_scales.any()) return sum_scaled_blocks(a, b, views, checked);
  if (!is_integer(checked.a)) return a.matmul(b);
  if (checked.longest_sum != 0) return (views[kZeroA].defined() ? a - views[kZeroA] : a).matmul(b).to(at::kFloat);
  if (views[kZeroA].defined() && !views[kBSums].defined()) views[kBSums] = b.sum(-2, true).to(at::kLong).to(at::kInt);
  return a.matmul(b).to(at::kLong).to(at::kInt);
}

at::Tensor to_integers(const at::Tensor& y, Type out, const at::Tensor& zero) {
  const int64_t lowest = is_signed_integer(out) ? -(1L << (bits_of(out) - 1)) : 0;
  at::Tensor whole = y.is_floating_point() ? y.clamp(-0x1p40, 0x1p40).nan_to_num(0).round().to(at::kLong) : y;
  if (zero.defined()) whole = whole + zero;
  whole = whole.clamp(lowest, lowest + (1L << bits_of(out)) - 1);
  if (bits_of(out) != 4) return whole;
  const at::Tensor nibbles = at::constant_pad_nd(whole.bitwise_and(15), {0, whole.size(-1) % 2});
  return nibbles.slice(-1, 0, std::nullopt, 2) + 16 * nibbles.slice(-1, 1, std::nullopt, 2);
}

// ATen narrows a double through float, which rounds twice. Rounding to odd first leaves one rounding that counts.
at::Tensor to_float_rounding_to_odd(const at::Tensor& y) {
  const at::Tensor nearest = y.to(at::kFloat);
  const at::Tensor toward_zero = nearest.view(at::kInt) - (nearest.abs() > y.abs()).to(at::kInt);
  return toward_zero.bitwise_or(nearest != y).view(at::kFloat);
}

// `dim` as two last dimensions, of blocks and within them. Zeros fill the last block.
at::Tensor in_blocks(const at::Tensor& values, int64_t dim) {
  const at::Tensor last = values.movedim(dim, -1);
  const at::Tensor padded = at::constant_pad_nd(last, {0, round_up(last.size(-1), kScaleBlock) - last.size(-1)});
  return padded.unflatten(-1, {-1, kScaleBlock});
}

at::Tensor block_maxima(const at::Tensor& magnitudes, int64_t dim) {
  return in_blocks(magnitudes, dim).amax(-1).movedim(-1, dim);
}

at::Tensor group_maxima(const at::Tensor& magnitudes, Granularity granularity) {
  switch (granularity) {
    case Granularity::tensor: return magnitudes.amax();
    case Granularity::row: return magnitudes.amax(-1, true);
    case Granularity::block: return block_maxima(magnitudes, -1);
    case Granularity::tile: return block_maxima(block_maxima(magnitudes, -1), -2);
  }
  TORCH_INTERNAL_ASSERT(false);
}

void write_sink(SinkKind kind, int sink, const at::Tensor& y, const Views& views, const EpilogueSpec& spec) {
  const at::Tensor& out = views[sink_slot(sink)];
  switch (kind) {
    case SinkKind::store: {
      const at::Tensor values = convertible(y, spec.out, views[kOutZero]);
      out.copy_(spec.interleaved ? values.unflatten(1, {-1, kRunUnits}).transpose(0, 1) : values);
      break;
    }
    case SinkKind::quantize: quantize(y, out, views[kOutScale], Granularity::block); break;
    case SinkKind::sum: out.copy_(y.sum(-1, true)); break;
    case SinkKind::block_sums: out.copy_(in_blocks(y, -1).sum(-1)); break;
    case SinkKind::mean: out.copy_(y.mean(-1, true)); break;
    case SinkKind::amax: out.copy_(y.amax(-1, true)); break;
    case SinkKind::amin: out.copy_(y.amin(-1, true)); break;
    case SinkKind::logsumexp: out.copy_(y.logsumexp(-1, true)); break;
    case SinkKind::argmax: out.copy_(y.argmax(-1, true)); break;
    case SinkKind::argmin: out.copy_(y.argmin(-1, true)); break;
    case SinkKind::max:
    case SinkKind::min: {
      const auto [values, indices] = kind == SinkKind::max ? y.max(-1, true) : y.min(-1, true);
      out.copy_(values);
      views[indices_slot(sink)].copy_(indices);
    }
  }
}

void finish(const at::Tensor& sums, Views views, const Checked& checked) {
  const EpilogueSpec& spec = checked.epilogue;
  if (spec.interleaved && spec.has_c()) views[kC] = deinterleaved(views[kC].expand_as(views[kOut]));
  if (spec.norms) views[kScaleA] = (views[kScaleA].sum(-1, true) / checked.norm.length + checked.norm.epsilon).rsqrt();
  at::DimVector shape(sums.sizes());
  shape.back() /= spec.halves();
  int sink = 0;
  for (const auto& [kind, y] : run_epilogue(sums, views, checked))
    write_sink(kind, sink++, y.expand(shape), views, spec);
}

// Rows of zeros where `rows` names none.
at::Tensor gathered(const at::Tensor& matrix, const at::Tensor& rows, int64_t count) {
  const at::Tensor padded = matrix.new_zeros({1, count + 1, matrix.size(2)});
  padded.narrow(1, 0, count).copy_(matrix);
  return padded.index_select(1, at::where(rows.ge(0).logical_and(rows < count), rows, count));
}

}  // namespace

at::Tensor convertible(const at::Tensor& y, Type out, const at::Tensor& zero) {
  if (is_integer(out)) return to_integers(y, out, zero);
  const at::Tensor narrow = y.scalar_type() == at::kDouble && bits_of(out) < 32 ? to_float_rounding_to_odd(y) : y;
  return is_fp8(out) ? narrow.clamp(-quantized_max(out), quantized_max(out)) : narrow;
}

void gemm(Views views, Checked checked) {
  // gemm_out arrives with autocast still on, which would narrow the sums.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor sums = multiply(views, checked);
  if (checked.longest_sum != 0) checked.epilogue = on_float_sums(checked.epilogue);
  finish(sums, std::move(views), checked);
}

void grouped_gemm(const GemmArguments& args, Views views, const Checked& checked) {
  if (args.a_rows.defined()) {
    views[kA] = gathered(views[kA], args.a_rows, args.a.size(0));
    if (checked.epilogue.gathered || checked.block_scales.a)
      views[kScaleA] = gathered(views[kScaleA], args.a_rows, args.a.size(0));
  }
  views[kOut].zero_();
  if (checked.epilogue.quantize) views[kOutScale].fill_(1);
  int64_t start = 0;
  for (int64_t group = 0; group < args.offsets.numel(); ++group) {
    const int64_t end = std::clamp<int64_t>(args.offsets[group].item<int32_t>(), start, views[kOut].size(1));
    if (end == start) continue;
    Views own = views;
    for (int slot = 0; slot < kSlots; ++slot) {
      at::Tensor& view = own[slot];
      const bool of_matrix = belongs_to_columns(slot);
      if (view.defined() && view.size(of_matrix ? 0 : 1) > 1)
        view = of_matrix ? view.narrow(0, group, 1) : view.slice(1, start, end);
    }
    gemm(std::move(own), checked);
    start = end;
  }
}

void reduce(const at::Tensor& partials, const Views& views, const Checked& checked) {
  at::Tensor sums = at::zeros(partials.sizes().slice(1), partials.options());
  for (int64_t part = 0; part < partials.size(0); ++part) sums += partials[part];
  finish(sums, views, checked);
}

void quantize(const at::Tensor& x, const at::Tensor& q, const at::Tensor& scale, Granularity granularity) {
  const at::Tensor values = x.to(at::kFloat);
  const at::Tensor ratio = group_maxima(values.abs(), granularity) / quantized_max(type_of(q));
  scale.copy_(at::where(ratio == 0, 1, ratio));
  const bool by_blocks = granularity == Granularity::block || granularity == Granularity::tile;
  at::Tensor divisor = by_blocks ? repeated(scale, -1, kScaleBlock, x.size(-1)) : scale;
  if (granularity == Granularity::tile) divisor = repeated(divisor, -2, kScaleBlock, x.size(-2));
  q.copy_(convertible(values / divisor, type_of(q)));
}

}  // namespace tgemm::cpu
