// Sums partials in global memory and runs the epilogue: the second kernel of batched split-K, and the op `reduce`.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/reduction/quads.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <ReduceSpec kSpec>
TGEMM_DEVICE void reduce(const ReduceParams& params) {
  constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  constexpr int kHalves = kEpilogue.halves();
  using Accums = Quad<kEpilogue>;
  const Partials& partials = params.partials;
  const EpilogueParams& epilogue = params.epilogue;

  const uint32_t index = blockIdx.x * kReduceThreads + threadIdx.x;
  const auto [line, quad] = params.quads_per_row.divide(index);
  const auto [matrix, row] = params.rows.divide(line);
  const Coord coord{epilogue.batch.index(matrix), row, quad * kQuad};
  // To quantise, a row is padded to whole warps, whose last lanes can lie past its end.
  const uint32_t first_column = min(coord.column, epilogue.n - 1);
  const auto* const source = Coord{coord.batch, row, first_column}.in<const Accum<kEpilogue>>(partials.view);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= params.quads) return;

  Accums accumulators[kHalves];
  if (partials.in_quads && coord.column + kQuad <= epilogue.n) {
    // A deep K leaves many splits and few threads, so each thread keeps 256 bytes in flight.
    sum_splits<256 / sizeof(accumulators)>(accumulators, partials.splits, [&](uint32_t split, int half) {
      return *reinterpret_cast<const Accums*>(source + split * partials.split_stride + half * partials.half_stride);
    });
  } else {
    sum_splits<2>(accumulators, partials.splits, [&](uint32_t split, int half) {
      Accums loaded;
#pragma unroll
      for (uint32_t i = 0; i < kQuad; ++i) {
        const int64_t column = min(i, epilogue.n - 1 - first_column);
        loaded.at[i] =
            source[split * partials.split_stride + half * partials.half_stride + column * partials.view.column_stride];
      }
      return loaded;
    });
  }
  finish_quad<kEpilogue>(epilogue, coord, accumulators,
                         RowBroadcasts<kEpilogue>::load(epilogue, coord.batch, coord.row), [&](int i, int half) {
                           return ColumnBroadcasts<kSpec.epilogue>::load(epilogue, coord.batch, coord.column + i, half);
                         });
}

}  // namespace tgemm
