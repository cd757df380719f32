// Elements in memory: where they lie, and what their bits are worth.
#pragma once

#include "core/view.h"
#include "device/prelude.cuh"
#include "device/ptx/number.cuh"

namespace tgemm {

// An element of a batch of matrices.
struct Coord {
  BatchIndex batch;
  uint32_t row;
  uint32_t column;

  template <class T>
  TGEMM_DEVICE T* in(const View& view) const {
    return static_cast<T*>(view.data) + view.offset(batch, row, column);
  }
};

// An element of the output, or past its edge. It carries the end of its work tile's rows.
struct OutCoord : Coord {
  uint32_t row_end;

  TGEMM_DEVICE OutCoord moved(uint32_t rows, uint32_t columns) const {
    return {{batch, row + rows, column + columns}, row_end};
  }

  TGEMM_DEVICE bool has_row() const { return row < row_end; }
  TGEMM_DEVICE uint32_t rows_left() const { return row_end - row; }
  TGEMM_DEVICE Coord scale_block() const { return {batch, row, column / kScaleBlock}; }
};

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

// What a kernel holds accumulators of this type in.
template <Type kType>
using Number = Select<kType == Type::i32, int32_t, Select<kType == Type::f64, double, float>>;

template <class Accum>
TGEMM_DEVICE Accum add(Accum a, Accum b) {
  return a + b;
}

// Integer accumulators wrap.
template <>
TGEMM_DEVICE int32_t add(int32_t a, int32_t b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) + static_cast<uint32_t>(b));
}

TGEMM_DEVICE float e4m3_to_float(uint8_t bits) {
  if constexpr (kArchitecture >= 89) return ptx::f16_to_float(ptx::e4m3_to_f16(bits));
  // Moved into a float16's fields, it is too small by the difference of the exponent biases.
  const uint32_t magnitude = bits & 0x7FU;
  return 256 * ptx::f16_to_float((bits & 0x80U) << 8 | (magnitude == 0x7F ? 0x7FFF : magnitude << 7));
}

// Code 0 is a subnormal float, and code 255 NaN.
TGEMM_DEVICE float e8m0_to_float(uint32_t bits) {
  return bit_cast<float>(bits << 23 | (bits == 0 || bits == 255 ? 1U << 22 : 0));
}

// Moved into a float16's fields, it is too small by the difference of the exponent biases.
TGEMM_DEVICE float e2m1_to_float(uint32_t bits) {
  return 0x1p14F * ptx::f16_to_float((bits & 8) << 12 | (bits & 7) << 9);
}

template <Type kType, class Value>
TGEMM_DEVICE Value decode(Bits<kType> bits) {
  if constexpr (kType == Type::f64) return static_cast<Value>(bit_cast<double>(bits));
  else if constexpr (kType == Type::f32) return bit_cast<float>(bits);
  else if constexpr (kType == Type::f16) return ptx::f16_to_float(bits);
  else if constexpr (kType == Type::bf16) return bit_cast<float>(static_cast<uint32_t>(bits) << 16);
  else if constexpr (kType == Type::e4m3) return e4m3_to_float(bits);
  else if constexpr (kType == Type::e5m2) return ptx::f16_to_float(static_cast<uint16_t>(bits << 8));
  else if constexpr (kType == Type::e8m0) return e8m0_to_float(bits);
  else if constexpr (kType == Type::i32) return static_cast<Value>(static_cast<int32_t>(bits));
  else if constexpr (kType == Type::i8) return static_cast<Value>(static_cast<int8_t>(bits));
  else return static_cast<Value>(bits);
}

// Value `i` of those that are packed into a word.
template <Type kType, class Value, class Word>
TGEMM_DEVICE Value unpack(Word word, int i) {
  if constexpr (kType == Type::i4) return static_cast<int32_t>(word << (28 - 4 * i)) >> 28;
  else if constexpr (kType == Type::u4) return static_cast<Value>(word >> 4 * i & 15);
  else if constexpr (kType == Type::e2m1) return e2m1_to_float(word >> 4 * i);
  else return decode<kType, Value>(static_cast<Bits<kType>>(word >> bits_of(kType) * i));
}

}  // namespace tgemm
