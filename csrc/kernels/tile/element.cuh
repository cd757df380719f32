// Elements in memory, and their values.
#pragma once

#include "kernels/ptx/number.cuh"

namespace tgemm {

template <int kBytes>
using Unsigned =
    Select<kBytes == 1, uint8_t,
           Select<kBytes == 2, uint16_t, Select<kBytes == 4, uint32_t, Select<kBytes == 8, uint64_t, Bytes16>>>>;

// The bits of one element; of two, for a 4-bit type.
template <Type kType>
using Bits = Unsigned<bytes_of(kType)>;

// The bits of two neighbouring elements.
template <Type kType>
using PairBits = Unsigned<bits_of(kType) / 4>;

template <Type kType, class Value>
TGEMM_DEVICE Value decode(Bits<kType> bits) {
  if constexpr (kType == Type::f64) return static_cast<Value>(bit_cast<double>(bits));
  else if constexpr (kType == Type::f32) return bit_cast<float>(bits);
  else if constexpr (kType == Type::f16) return ptx::f16_to_float(bits);
  else if constexpr (kType == Type::bf16) return bit_cast<float>(static_cast<uint32_t>(bits) << 16);
  else if constexpr (kType == Type::e4m3) return ptx::f16_to_float(ptx::e4m3_to_f16(bits));
  else if constexpr (kType == Type::e5m2) return ptx::f16_to_float(static_cast<uint16_t>(bits << 8));
  else if constexpr (kType == Type::i32) return static_cast<Value>(static_cast<int32_t>(bits));
  else if constexpr (kType == Type::i8) return static_cast<Value>(static_cast<int8_t>(bits));
  else return static_cast<Value>(bits);
}

template <Type kType, class Value>
TGEMM_DEVICE Value load_element(const void* data, int64_t offset) {
  return decode<kType, Value>(static_cast<const Bits<kType>*>(data)[offset]);
}

}  // namespace tgemm
