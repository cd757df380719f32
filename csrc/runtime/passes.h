// Launching the memory-bound kernels.
#pragma once

#include "core/call.h"
#include "runtime/stream.h"

namespace tgemm {

// Slot kA holds the first of `whole.k` partials, which lie `part_stride` elements apart.
void run_reduce(Stream& stream, const Call& whole, int64_t split_stride);

// Points the slot at a float32 copy of its block scales, and returns the copy.
c10::DataPtr widen_block_scales(Stream& stream, Call& call, Slot slot);

// `rows` rows of `length` elements, in matrices of `matrix_rows`. By tensor it has one row.
struct QuantizeCall {
  Matrix x;
  Matrix q;
  float* scale;
  int64_t rows;
  int64_t matrix_rows;
  int64_t length;
  Granularity granularity;
};

void run_quantize(Stream& stream, const QuantizeCall& call);

}  // namespace tgemm
