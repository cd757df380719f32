#include "torch/cpu.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/bitwise_left_shift.h>
#include <ATen/ops/bitwise_right_shift.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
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

// An operand's values, as rows of K. Sums of fewer than 2^31 products of bytes are exact in float64, which has a fast
// matmul.
at::Tensor rows_of_k(at::Tensor rows, Type type, const Checked& checked) {
  if (checked.epilogue.interleaved) rows = deinterleaved(rows);
  if (bits_of(type) == 4) {
    // Shifting down from the top of the byte extends an int8's sign.
    const at::Tensor bytes = type == Type::i4 ? rows.view(at::kChar) : rows;
    rows = at::bitwise_right_shift(at::stack({at::bitwise_left_shift(bytes, 4), bytes}, -1), 4).flatten(-2);
  }
  if (type == Type::e2m1) rows = at::tensor(c10::ArrayRef<float>(kE2m1Values)).take(rows.to(at::kLong));
  return rows.narrow(-1, 0, checked.product.k.expect_int())
      .to(accumulator_type(checked.a) == Type::f32 ? at::kFloat : at::kDouble);
}

// A low-bit weight, less its zero points and times the scales of its groups.
at::Tensor dequantized(at::Tensor b, const Matrices& matrices, const Checked& checked) {
  const auto of_each_value = [&](Slot slot) {
    at::Tensor values = matrices[slot].to(at::kFloat);
    if (values.size(-1) > 1) values = repeated(values, -1, checked.block_scales.segment, b.size(-1));
    return values.size(-2) > 1 ? repeated(values, -2, checked.group, b.size(-2)) : values;
  };
  if (matrices[kZeroB].defined()) b = b - of_each_value(kZeroB);
  return checked.group == 0 ? b : b * of_each_value(kScaleB);
}

at::Tensor sum_scaled_blocks(const at::Tensor& a, const at::Tensor& b, const Matrices& matrices,
                             const Checked& checked) {
  const BlockScaleSpec& spec = checked.block_scales;
  const at::Tensor scale_a = !spec.a ? at::Tensor() : matrices[kScaleA].to(at::kFloat);
  const at::Tensor scale_b =
      !spec.b ? at::Tensor() : repeated(matrices[kScaleB].to(at::kFloat), -1, spec.segment, b.size(-1));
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

// int32 sums come back as int32, wrapped.
at::Tensor multiply(const Matrices& matrices, const Checked& checked) {
  const at::Tensor a = rows_of_k(matrices[kA], checked.a, checked);
  const at::Tensor b = dequantized(rows_of_k(matrices[kB].mT(), checked.b, checked).mT(), matrices, checked);
  if (checked.block_scales.any()) return sum_scaled_blocks(a, b, matrices, checked);
  if (!is_integer(checked.a)) return a.matmul(b);
  at::Tensor sums = a.matmul(b).to(at::kLong);
  if (const at::Tensor zero = matrices[kZeroA]; zero.defined()) {
    const at::Tensor b_sums =
        matrices[kBSums].defined() ? matrices[kBSums] : b.sum(-2, true).to(at::kLong).to(at::kInt);
    sums = sums - zero.to(at::kLong) * b_sums;
  }
  return sums.to(at::kInt);
}

at::Tensor c_of(const Matrices& matrices, const Checked& checked) {
  return checked.epilogue.interleaved ? deinterleaved(matrices[kC].expand_as(matrices[kOut])) : matrices[kC];
}

at::Tensor activate(const at::Tensor& y, Activation activation) {
  switch (activation) {
    case Activation::none: return y;
    case Activation::relu: return at::where(y < 0, 0, y);
    // ATen's own gelu gives NaN for infinity.
    case Activation::gelu: return y * (0.5 * (y * -M_SQRT1_2).erfc());
    case Activation::gelu_tanh: return at::gelu(y, "tanh");
    case Activation::silu: return at::silu(y);
    case Activation::sigmoid: return y.sigmoid();
    case Activation::tanh: return y.tanh();
  }
  TORCH_INTERNAL_ASSERT(false);
}

at::Tensor exact_affine(const at::Tensor& sums, const Matrices& matrices, const Checked& checked) {
  at::Tensor y = sums.to(at::kLong) * static_cast<int64_t>(checked.alpha);
  if (matrices[kBias].defined()) y = y + matrices[kBias];
  if (!matrices[kC].defined()) return y;
  // Two products near 2^62 can overflow int64 together. Anything this large saturates all the same.
  const at::Tensor addend = c_of(matrices, checked).to(at::kLong) * static_cast<int64_t>(checked.beta);
  return at::where(y.bitwise_xor(addend) < 0, y, y.clamp(-(1L << 61), 1L << 61)) + addend;
}

at::Tensor column_scale(const Matrices& matrices, const Checked& checked, at::ScalarType real) {
  if (checked.epilogue.scale_b == Type::none) return matrices[kScaleB2].to(real);
  const at::Tensor scale = matrices[kScaleB].to(real);
  return matrices[kScaleB2].defined() ? scale * matrices[kScaleB2].to(real) : scale;
}

at::Tensor real_affine(const at::Tensor& sums, const Matrices& matrices, const Checked& checked) {
  const at::ScalarType real = checked.epilogue.accumulator == Type::f64 ? at::kDouble : at::kFloat;
  at::Tensor y = sums.to(real);
  if (checked.epilogue.scale_a != Type::none) {
    y = y * (matrices[kScaleA].to(real) * checked.alpha);
  } else if (checked.epilogue.alpha) {
    y = y * checked.alpha;
  }
  if (checked.epilogue.has_column_scale()) y = y * column_scale(matrices, checked, real);
  if (matrices[kBias].defined()) y = y + matrices[kBias].to(real);
  if (matrices[kC].defined()) y = y + c_of(matrices, checked).to(real) * checked.beta;
  return y;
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

// Values that copy_ turns into `out` with just the one documented rounding.
at::Tensor convertible(const at::Tensor& y, Type out, const at::Tensor& zero = {}) {
  if (is_integer(out)) return to_integers(y, out, zero);
  const at::Tensor narrow = y.scalar_type() == at::kDouble && bits_of(out) < 32 ? to_float_rounding_to_odd(y) : y;
  return is_fp8(out) ? narrow.clamp(-quantized_max(out), quantized_max(out)) : narrow;
}

// The largest of each block along `dim`.
at::Tensor block_maxima(const at::Tensor& magnitudes, int64_t dim) {
  const at::Tensor last = magnitudes.movedim(dim, -1);
  const at::Tensor padded = at::constant_pad_nd(last, {0, round_up(last.size(-1), kScaleBlock) - last.size(-1)});
  return padded.unflatten(-1, {-1, kScaleBlock}).amax(-1).movedim(-1, dim);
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

void finish(const at::Tensor& sums, const Matrices& matrices, const Checked& checked) {
  const EpilogueSpec& spec = checked.epilogue;
  at::Tensor y = spec.exact ? exact_affine(sums, matrices, checked) : real_affine(sums, matrices, checked);
  if (spec.gated) {
    const std::vector<at::Tensor> halves = y.chunk(2, -1);
    y = activate(halves[0], spec.activation) * halves[1];
  } else {
    y = activate(y, spec.activation);
  }
  if (spec.quantize) return quantize(y, matrices[kOut], matrices[kOutScale], Granularity::block);
  if (matrices[kOutScale].defined()) y = y * matrices[kOutScale].to(y.scalar_type()).reciprocal();
  const at::Tensor values = convertible(y, spec.out, matrices[kOutZero]);
  matrices[kOut].copy_(spec.interleaved ? values.unflatten(1, {-1, kRunUnits}).transpose(0, 1) : values);
}

}  // namespace

void gemm(const Matrices& matrices, const Checked& checked) {
  // gemm_out arrives with autocast still on, which would narrow the sums.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  finish(multiply(matrices, checked), matrices, checked);
}

void reduce(const at::Tensor& partials, const Matrices& matrices, const Checked& checked) {
  at::Tensor sums = at::zeros(partials.sizes().slice(1), partials.options());
  for (int64_t part = 0; part < partials.size(0); ++part) sums += partials[part];
  finish(sums, matrices, checked);
}

void quantize(const at::Tensor& x, const at::Tensor& q, const at::Tensor& scale, Granularity granularity) {
  const at::Tensor values = x.to(at::kFloat);
  const at::Tensor ratio = group_maxima(values.abs(), granularity) / quantized_max(type_of(q));
  scale.copy_(at::where(ratio == 0, 1, ratio));
  const bool in_blocks = granularity == Granularity::block || granularity == Granularity::tile;
  at::Tensor divisor = in_blocks ? repeated(scale, -1, kScaleBlock, x.size(-1)) : scale;
  if (granularity == Granularity::tile) divisor = repeated(divisor, -2, kScaleBlock, x.size(-2));
  q.copy_(convertible(values / divisor, type_of(q)));
}

}  // namespace tgemm::cpu
