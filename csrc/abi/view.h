// How a kernel sees a tensor: a batch of strided matrices.
#pragma once

#include "abi/divisor.h"

namespace tgemm {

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

  constexpr int64_t offset(const BatchIndex& batch, int64_t row, int64_t column) const {
    return batch.at[0] * batch_stride[0] + batch.at[1] * batch_stride[1] + batch.at[2] * batch_stride[2] +
           row * row_stride + column * column_stride;
  }
};

}  // namespace tgemm
