// How a kernel sees a tensor, as a batch of strided matrices, and the division that finds a matrix in the batch.
#pragma once

#include "core/types.h"

namespace tgemm {

struct Division {
  uint32_t quotient;
  uint32_t remainder;
};

// Divides numbers below 2^31 with one multiplication. A GPU has no integer divider, and a tile's coordinates take
// several divisions between one tile's math and the next.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  static constexpr Divisor of(int64_t divisor) {
    const auto value = static_cast<uint64_t>(divisor);
    uint32_t shift = 0;
    while ((1UL << shift) < value) ++shift;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>((((1UL << shift) - value) << 32) / value + 1), shift};
  }

  constexpr Division divide(uint32_t number) const {
    const auto high = static_cast<uint32_t>((static_cast<uint64_t>(number) * multiplier) >> 32);
    const uint32_t quotient = (high + number) >> shift;
    return {quotient, number - quotient * value};
  }
};

// A tensor map has five dimensions, and a matrix takes two. The host loops over any further ones.
constexpr int kBatchDims = 3;

struct BatchIndex {
  uint32_t at[kBatchDims];  // innermost first
};

struct BatchShape {
  Divisor inner;
  Divisor middle;

  constexpr BatchIndex index(uint32_t matrix) const {
    const Division first = inner.divide(matrix);
    const Division second = middle.divide(first.quotient);
    return {{first.remainder, second.remainder, second.quotient}};
  }
};

// Strides count elements, and are 0 along a broadcast dimension.
struct View {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
  int64_t batch_stride[kBatchDims];
  int64_t to_up;  // from a gate's tensor to the up layer's, where those lie apart

  constexpr int64_t offset(const BatchIndex& batch, int64_t row, int64_t column) const {
    return batch.at[0] * batch_stride[0] + batch.at[1] * batch_stride[1] + batch.at[2] * batch_stride[2] +
           row * row_stride + column * column_stride;
  }
};

// A vector of int32 or int64 on the device.
struct Indices {
  const void* data = nullptr;
  int64_t stride = 0;
  bool wide = false;

  constexpr int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride] : static_cast<const int32_t*>(data)[i * stride];
  }
};

// Which row of a each row of a grouped product takes: the one that `indices` names, or else each `repeats` times.
struct RowMap {
  static constexpr uint32_t kNone = ~0U;

  Indices indices;
  Divisor repeats;
  uint32_t a_rows = 0;

  constexpr uint32_t source(uint32_t row) const {
    if (indices.data == nullptr) return repeats.divide(row).quotient;
    const auto index = static_cast<uint64_t>(indices[row]);
    return index < a_rows ? static_cast<uint32_t>(index) : kNone;
  }
};

}  // namespace tgemm
