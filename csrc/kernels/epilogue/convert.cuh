// The one rounding to the output type, two neighbouring columns at a time.
#pragma once

#include "kernels/tile/element.cuh"

namespace tgemm {

template <class T>
TGEMM_DEVICE T clamp(T value, T low, T high) {
  return min(max(value, low), high);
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
  else if constexpr (kOut == Type::i8) return ptx::pack_saturated_i8(low, high);
  else if constexpr (kOut == Type::u8) return ptx::pack_saturated_u8(low, high);
  else {
    constexpr int32_t kLowest = kOut == Type::i4 ? -8 : 0;
    return static_cast<uint8_t>((clamp(low, kLowest, kLowest + 15) & 15) | clamp(high, kLowest, kLowest + 15) << 4);
  }
}

template <Type kOut, bool kHasZero = false, class Value>
TGEMM_DEVICE PairBits<kOut> convert_pair(Value low, Value high, int32_t zero = 0) {
  if constexpr (is_integer(kOut)) {
    return pack_integers<kOut>(round_to_int32<kHasZero>(low, zero), round_to_int32<kHasZero>(high, zero));
  } else if constexpr (bits_of(kOut) >= 32) {
    using Real = Select<kOut == Type::f64, double, float>;
    return bit_cast<PairBits<kOut>>(Vector<Real, 2>{{static_cast<Real>(low), static_cast<Real>(high)}});
  } else if constexpr (kOut == Type::f16) return ptx::pack_f16(narrowable(low), narrowable(high));
  else if constexpr (kOut == Type::bf16) return ptx::pack_bf16(narrowable(low), narrowable(high));
  else if constexpr (kOut == Type::e4m3) return ptx::pack_e4m3(narrowable(low), narrowable(high));
  else return ptx::pack_e5m2(narrowable(low), narrowable(high));
}

}  // namespace tgemm
