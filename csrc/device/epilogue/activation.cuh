// Activations. Each keeps NaN.
#pragma once

#include "device/ptx/number.cuh"

namespace tgemm {

constexpr double kLog2E = 1.4426950408889634;
constexpr double kSqrtHalf = 0.7071067811865476;
// gelu_tanh(x) = x (1 + tanh(u)) / 2 = x sigmoid(2u), where u = x (kGeluLinear + kGeluCubic x^2).
constexpr double kGeluLinear = 0.7978845608028654;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

// 1 / (1 + 2^power): a sigmoid whose caller has folded -log2(e) into its own constants.
TGEMM_DEVICE float logistic(float power) { return ptx::reciprocal(1.0F + ptx::exp2(power)); }
TGEMM_DEVICE double logistic(double power) { return 1.0 / (1.0 + exp2(power)); }

template <class Real>
TGEMM_DEVICE Real sigmoid(Real x) {
  return logistic(x * static_cast<Real>(-kLog2E));
}

// Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7, in half the instructions of erff.
TGEMM_DEVICE float normal_cdf(float x) {
  const float t = ptx::reciprocal(fma(fabs(x), static_cast<float>(0.3275911 * kSqrtHalf), 1.0F));
  float series = 0.5F * 1.061405429F;
  series = fma(series, t, 0.5F * -1.453152027F);
  series = fma(series, t, 0.5F * 1.421413741F);
  series = fma(series, t, 0.5F * -0.284496736F);
  series = fma(series, t, 0.5F * 0.254829592F);
  const float tail = series * t * ptx::exp2(x * x * static_cast<float>(-0.5 * kLog2E));
  return x < 0 ? tail : 1.0F - tail;
}

TGEMM_DEVICE double normal_cdf(double x) { return 0.5 * erfc(-x * kSqrtHalf); }

template <class Real>
TGEMM_DEVICE Real gelu_tanh(Real x) {
  constexpr double kToPower = -2 * kLog2E;
  return x *
         logistic(x * fma(x * x, static_cast<Real>(kToPower * kGeluCubic), static_cast<Real>(kToPower * kGeluLinear)));
}

// One special-function instruction instead of two, for outputs too narrow to show the difference.
TGEMM_DEVICE float coarse_gelu_tanh(float x) {
  const float half = 0.5F * x;
  const float u = x * fma(x * x, static_cast<float>(kGeluCubic), static_cast<float>(kGeluLinear));
  return fma(half, ptx::coarse_tanh(u), half);
}

template <Activation kActivation, bool kCoarse, class Value>
TGEMM_DEVICE Value activate(Value x) {
  if constexpr (kActivation == Activation::relu) return x < 0 ? 0 : x;
  else if constexpr (kActivation == Activation::gelu) return x * normal_cdf(x);
  else if constexpr (kActivation == Activation::gelu_tanh && kCoarse) return coarse_gelu_tanh(x);
  else if constexpr (kActivation == Activation::gelu_tanh) return gelu_tanh(x);
  else if constexpr (kActivation == Activation::silu) return x * sigmoid(x);
  else if constexpr (kActivation == Activation::sigmoid) return sigmoid(x);
  else if constexpr (kActivation == Activation::tanh) return tanh(x);
  else return x;
}

}  // namespace tgemm
