// The operations of an epilogue program, as core/program.h names them. Each keeps NaN as PyTorch's does.
#pragma once

#include "device/epilogue/convert.cuh"

namespace tgemm::op {

using ::fma;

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
  if constexpr (kArchitecture < 75) return gelu_tanh(x);
  const float half = 0.5F * x;
  const float u = x * fma(x * x, static_cast<float>(kGeluCubic), static_cast<float>(kGeluLinear));
  return fma(half, ptx::coarse_tanh(u), half);
}

// A comparison gives 0 or 1 in its operands' type, so every value of a program has that type.
// clang-format off
template <class T, class U> TGEMM_DEVICE T add(T a, U b) { return a + b; }
template <class T> TGEMM_DEVICE T sub(T a, T b) { return a - b; }
template <class T, class U> TGEMM_DEVICE T mul(T a, U b) { return a * b; }
template <class T> TGEMM_DEVICE T neg(T x) { return -x; }
template <class T> TGEMM_DEVICE T abs(T x) { return ::fabs(x); }
template <class T> TGEMM_DEVICE T reciprocal(T x) { return 1 / x; }
template <class T> TGEMM_DEVICE T lt(T a, T b) { return a < b ? 1 : 0; }
template <class T> TGEMM_DEVICE T le(T a, T b) { return a <= b ? 1 : 0; }
template <class T> TGEMM_DEVICE T eq(T a, T b) { return a == b ? 1 : 0; }
template <class T> TGEMM_DEVICE T ne(T a, T b) { return a != b ? 1 : 0; }
template <class T> TGEMM_DEVICE T where(T condition, T a, T b) { return condition != 0 ? a : b; }
template <class T> TGEMM_DEVICE T round(T x) { return ::rint(x); }
template <class T> TGEMM_DEVICE T pow(T a, T b) { return ::pow(a, b); }
template <class T> TGEMM_DEVICE T expm1(T x) { return ::expm1(x); }
template <class T> TGEMM_DEVICE T log(T x) { return ::log(x); }
template <class T> TGEMM_DEVICE T log1p(T x) { return ::log1p(x); }
template <class T> TGEMM_DEVICE T sqrt(T x) { return ::sqrt(x); }
template <class T> TGEMM_DEVICE T rsqrt(T x) { return ::rsqrt(x); }
template <class T> TGEMM_DEVICE T erf(T x) { return ::erf(x); }
template <class T> TGEMM_DEVICE T tanh(T x) { return ::tanh(x); }
template <class T> TGEMM_DEVICE T relu(T x) { return x < 0 ? 0 : x; }
template <class T> TGEMM_DEVICE T silu(T x) { return x * sigmoid(x); }
template <class T> TGEMM_DEVICE T gelu(T x) { return x * normal_cdf(x); }
template <class To, class From> TGEMM_DEVICE To widen(From sum) { return static_cast<To>(sum); }
// clang-format on

TGEMM_DEVICE float div(float a, float b) { return ptx::divide(a, b); }
TGEMM_DEVICE double div(double a, double b) { return a / b; }

TGEMM_DEVICE float exp(float x) { return ptx::exp2(x * static_cast<float>(kLog2E)); }
TGEMM_DEVICE double exp(double x) { return ::exp(x); }

template <class T>
TGEMM_DEVICE T minimum(T a, T b) {
  if constexpr (sizeof(T) == 4 && kArchitecture >= 80) return ptx::min_or_nan(a, b);
  else return a < b || isnan(a) ? a : b;
}

template <class T>
TGEMM_DEVICE T maximum(T a, T b) {
  return -minimum(-a, -b);
}

// The angle in half turns, less whole turns. The library's own reduction of a large angle needs a stack.
TGEMM_DEVICE double half_turns(double angle) {
  constexpr double kOverTwoPi = 0x1.45f306dc9c883p-3;
  constexpr double kItsError = -0x1.6b01ec5417056p-57;
  const double turns = angle * kOverTwoPi;
  const double rest = (turns - ::rint(turns)) + fma(angle, kItsError, fma(angle, kOverTwoPi, -turns));
  return 2 * (rest - ::rint(rest));
}

template <class T>
TGEMM_DEVICE T sin(T x) {
  return ::sinpi(static_cast<T>(half_turns(x)));
}

template <class T>
TGEMM_DEVICE T cos(T x) {
  return ::cospi(static_cast<T>(half_turns(x)));
}

template <Type kType, class T>
TGEMM_DEVICE T rounded_to(T x) {
  // A bfloat16 above a zero is the float itself.
  if constexpr (kType == Type::bf16 && sizeof(T) == 4) return bit_cast<float>(convert_pair<kType>(0.0F, x));
  else return decode<kType, T>(static_cast<Bits<kType>>(convert_pair<kType>(x, x)));
}

// clang-format off
template <class T> TGEMM_DEVICE T to_f32(T x) { return static_cast<float>(x); }
template <class T> TGEMM_DEVICE T to_f16(T x) { return rounded_to<Type::f16>(x); }
template <class T> TGEMM_DEVICE T to_bf16(T x) { return rounded_to<Type::bf16>(x); }
template <class T> TGEMM_DEVICE T to_e4m3(T x) { return rounded_to<Type::e4m3>(x); }
template <class T> TGEMM_DEVICE T to_e5m2(T x) { return rounded_to<Type::e5m2>(x); }
// clang-format on

// It wraps, as the accumulator does.
TGEMM_DEVICE int32_t minus_product(int32_t sum, int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(sum) - static_cast<uint32_t>(a) * static_cast<uint32_t>(b));
}

// Two products near 2^62 can overflow int64 together. Anything this large saturates all the same.
TGEMM_DEVICE int64_t saturating_fma(int32_t a, int32_t b, int64_t y) {
  const int64_t addend = static_cast<int64_t>(a) * b;
  return (y ^ addend) < 0 ? y + addend : clamp<int64_t>(y, -(1L << 61), 1L << 61) + addend;
}

}  // namespace tgemm::op
