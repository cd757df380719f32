#include "ops/cpu.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include "ops/dtypes.h"

namespace tgemm::cpu {
namespace {

// int32 sums come back as int32, wrapped.
at::Tensor multiply(const Matrices& matrices, Type accumulator) {
  if (accumulator != Type::i32)
    return matrices[kA].to(dtype_of(accumulator)).matmul(matrices[kB].to(dtype_of(accumulator)));
  // Sums of fewer than 2^31 products of bytes are exact in float64, which has a fast matmul.
  const at::Tensor b = matrices[kB].to(at::kDouble);
  at::Tensor sums = matrices[kA].to(at::kDouble).matmul(b).to(at::kLong);
  if (const at::Tensor zero = matrices[kZeroA]; zero.defined()) {
    const at::Tensor b_sums =
        matrices[kBSums].defined() ? matrices[kBSums] : b.sum(-2, true).to(at::kLong).to(at::kInt);
    sums = sums - zero.to(at::kLong) * b_sums;
  }
  return sums.to(at::kInt);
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
  const at::Tensor addend = matrices[kC].to(at::kLong) * static_cast<int64_t>(checked.beta);
  return at::where(y.bitwise_xor(addend) < 0, y, y.clamp(-(1L << 61), 1L << 61)) + addend;
}

at::Tensor real_affine(const at::Tensor& sums, const Matrices& matrices, const Checked& checked) {
  const at::ScalarType real = checked.epilogue.accumulator == Type::f64 ? at::kDouble : at::kFloat;
  at::Tensor y = sums.to(real);
  if (matrices[kScaleA].defined()) {
    y = y * (matrices[kScaleA].to(real) * checked.alpha);
  } else if (checked.epilogue.alpha) {
    y = y * checked.alpha;
  }
  if (matrices[kScaleB].defined()) y = y * matrices[kScaleB].to(real);
  if (matrices[kBias].defined()) y = y + matrices[kBias].to(real);
  if (matrices[kC].defined()) y = y + matrices[kC].to(real) * checked.beta;
  return y;
}

at::Tensor to_integers(const at::Tensor& y, Type out, const at::Tensor& zero) {
  const bool is_signed = out != Type::u8 && out != Type::u4;
  const int64_t lowest = is_signed ? -(1L << (bits_of(out) - 1)) : 0;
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

// Values that copy_ turns into `out` with no further rounding than the contract's.
at::Tensor convertible(const at::Tensor& y, Type out, const at::Tensor& zero = {}) {
  if (is_integer(out)) return to_integers(y, out, zero);
  const at::Tensor narrow = y.scalar_type() == at::kDouble && bits_of(out) < 32 ? to_float_rounding_to_odd(y) : y;
  return is_fp8(out) ? narrow.clamp(-quantized_max(out), quantized_max(out)) : narrow;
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
  if (matrices[kOutScale].defined()) y = y * matrices[kOutScale].to(y.scalar_type()).reciprocal();
  matrices[kOut].copy_(convertible(y, spec.out, matrices[kOutZero]));
}

}  // namespace

void gemm(const Matrices& matrices, const Checked& checked) {
  // gemm_out arrives with autocast still on, which would narrow the sums.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  finish(multiply(matrices, checked.epilogue.accumulator), matrices, checked);
}

void reduce(const at::Tensor& partials, const Matrices& matrices, const Checked& checked) {
  at::Tensor sums = at::zeros(partials.sizes().slice(1), partials.options());
  for (int64_t part = 0; part < partials.size(0); ++part) sums += partials[part];
  finish(sums, matrices, checked);
}

void quantize(const at::Tensor& x, at::Tensor& q, at::Tensor& scale, Granularity granularity) {
  const at::Tensor values = x.to(at::kFloat);
  const at::Tensor largest = granularity == Granularity::row ? values.abs().amax(-1, true) : values.abs().amax();
  const at::Tensor ratio = largest / quantized_max(type_of(q));
  scale.copy_(at::where(ratio == 0, 1, ratio));
  q.copy_(convertible(values / scale, type_of(q)));
}

}  // namespace tgemm::cpu
