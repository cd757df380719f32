// The one rounding to the output type, two neighbouring columns at a time, and scales found from the values themselves.
#pragma once

#include "device/layout/element.cuh"

namespace tgemm {

template <class T>
TGEMM_DEVICE T clamp(T value, T low, T high) {
  return ::min(::max(value, low), high);
}

// Rounds half to even, adds `zero` and saturates. NaN counts as 0.
template <bool kHasZero, class Value>
TGEMM_DEVICE int32_t round_to_int32(Value value, int32_t zero) {
  if constexpr (static_cast<Value>(0.5) == 0) {
    return ptx::saturate_to_int32(value + zero);
  } else if constexpr (sizeof(Value) == 4 && !kHasZero) {
    return __float2int_rn(value);  // the instruction saturates, and gives 0 for NaN
  } else {
    constexpr Value kFarOutside = 1L << 40;
    return ptx::saturate_to_int32(llrint(isnan(value) ? 0 : clamp(value, -kFarOutside, kFarOutside)) + zero);
  }
}

// Narrowing a double in two steps would round twice. Rounding the first step to odd makes the second the only one
// that counts.
TGEMM_DEVICE float narrowable(double value) {
  const float toward_zero = __double2float_rz(value);
  return bit_cast<float>(bit_cast<uint32_t>(toward_zero) | (toward_zero != value ? 1U : 0U));
}

TGEMM_DEVICE float narrowable(float value) { return value; }

template <Type kOut>
TGEMM_DEVICE PairBits<kOut> pack_integers(int32_t low, int32_t high) {
  if constexpr (kOut == Type::i32) return bit_cast<uint64_t>(Vector<int32_t, 2>{{low, high}});
  else if constexpr (kOut == Type::i8 && kArchitecture >= 72) return ptx::pack_saturated_i8(low, high);
  else if constexpr (kOut == Type::u8 && kArchitecture >= 72) return ptx::pack_saturated_u8(low, high);
  else {
    constexpr int32_t kMask = (1 << bits_of(kOut)) - 1;
    constexpr int32_t kLowest = is_signed_integer(kOut) ? ~kMask / 2 : 0;
    const auto field = [](int32_t value) { return clamp(value, kLowest, kLowest + kMask) & kMask; };
    return static_cast<PairBits<kOut>>(field(low) | field(high) << bits_of(kOut));
  }
}

// The bits of a positive float without the last kDropped, rounded to nearest even.
template <int kDropped>
TGEMM_DEVICE uint32_t drop_bits(float magnitude) {
  const auto bits = bit_cast<uint32_t>(magnitude);
  return (bits + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
}

// For GPUs that have no instruction to pack two floats into this type.
template <Type kOut>
TGEMM_DEVICE uint32_t narrow_float(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 31 << (bits_of(kOut) - 1);
  if constexpr (kOut == Type::f16) {
    return ptx::float_to_f16(value);
  } else if constexpr (kOut == Type::bf16) {
    return isnan(value) ? 0x7FFF : sign | drop_bits<16>(fabs(value));
  } else {
    constexpr int kFraction = kOut == Type::e4m3 ? 3 : 2;
    constexpr int kBias = kOut == Type::e4m3 ? 7 : 15;
    constexpr float kUnitsInOne = 1 << (kBias - 1 + kFraction);  // the unit is the least subnormal
    const float magnitude = ::min(fabs(value), quantized_max(kOut));
    const uint32_t subnormal = __float2int_rn(magnitude * kUnitsInOne);
    const uint32_t normal = drop_bits<23 - kFraction>(magnitude) - ((127 - kBias) << kFraction);
    return isnan(value) ? 0x7F : sign | (subnormal <= 1U << kFraction ? subnormal : normal);
  }
}

template <Type kOut>
TGEMM_DEVICE PairBits<kOut> pack_floats(float low, float high) {
  if constexpr (kArchitecture < (is_fp8(kOut) ? 89 : 80)) {
    return static_cast<PairBits<kOut>>(narrow_float<kOut>(low) | narrow_float<kOut>(high) << bits_of(kOut));
  } else if constexpr (kOut == Type::f16) return ptx::pack_f16(low, high);
  else if constexpr (kOut == Type::bf16) return ptx::pack_bf16(low, high);
  else if constexpr (kOut == Type::e4m3) return ptx::pack_e4m3(low, high);
  else return ptx::pack_e5m2(low, high);
}

template <Type kOut, bool kHasZero = false, class Value>
TGEMM_DEVICE PairBits<kOut> convert_pair(Value low, Value high, int32_t zero = 0) {
  if constexpr (is_integer(kOut)) {
    return pack_integers<kOut>(round_to_int32<kHasZero>(low, zero), round_to_int32<kHasZero>(high, zero));
  } else if constexpr (bits_of(kOut) >= 32) {
    using Real = Select<kOut == Type::f64, double, float>;
    return bit_cast<PairBits<kOut>>(Vector<Real, 2>{{static_cast<Real>(low), static_cast<Real>(high)}});
  } else {
    return pack_floats<kOut>(narrowable(low), narrowable(high));
  }
}

// Magnitudes compare as their bits do, which puts NaN above infinity and keeps both visible.
TGEMM_DEVICE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

// The maximum over each kLanes neighbouring lanes. The whole warp calls it.
template <int kLanes>
TGEMM_DEVICE uint32_t max_of_lanes(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value = max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

#if __CUDA_ARCH__ >= 800
template <>
TGEMM_DEVICE uint32_t max_of_lanes<kWarpThreads>(uint32_t value) {
  return __reduce_max_sync(~0U, value);
}
#endif

template <Type kQuantized>
class DynamicScale {
 public:
  // Both sides of the division move by a power of two, so that neither the reciprocal nor the remainder leaves the
  // normal range.
  TGEMM_DEVICE explicit DynamicScale(uint32_t largest_magnitude)
      : scale_(scale_for(bit_cast<float>(largest_magnitude))),
        shift_(scale_ < 0x1p-40F  ? 0x1p64F
               : scale_ > 0x1p40F ? 0x1p-64F
                                  : 1),
        divisor_(scale_ * shift_),
        inverse_(1 / divisor_) {}

  TGEMM_DEVICE float value() const { return scale_; }

  TGEMM_DEVICE PairBits<kQuantized> quantize(float low, float high) const {
    return convert_pair<kQuantized>(quotient(low), quotient(high));
  }

 private:
  TGEMM_DEVICE static float scale_for(float largest) {
    const float ratio = largest / quantized_max(kQuantized);
    return ratio == 0 ? 1 : ratio;
  }

  // x / scale, correctly rounded, from the one reciprocal and a correction by the remainder.
  TGEMM_DEVICE float quotient(float x) const {
    x *= shift_;
    const float estimate = x * inverse_;
    return isinf(divisor_) ? estimate : fma(-fma(estimate, divisor_, -x), inverse_, estimate);
  }

  float scale_;
  float shift_;
  float divisor_;
  float inverse_;
};

}  // namespace tgemm
