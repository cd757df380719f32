// Sums partials in global memory and runs the epilogue: the second kernel of batched split-K and of a split last wave,
// and the op `reduce`.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/reduction/quads.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <ReduceSpec kSpec>
TGEMM_DEVICE void reduce(const ReduceParams& params) {
  constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  constexpr int kHalves = kEpilogue.halves();
  constexpr bool kInBlocks = kEpilogue.needs_whole_blocks();
  using Sums = Quad<kEpilogue>;
  const Partials& partials = params.partials;
  const EpilogueParams& epilogue = params.epilogue;

  const uint32_t index = blockIdx.x * kReduceThreads + threadIdx.x;
  const auto [line, quad] = params.quads_per_row.divide(index);
  const auto [matrix, row] = params.rows.divide(line);
  const bool of_tail = params.tail.units > 0;
  const OutCoord origin = of_tail ? origin_of(epilogue, locate_split_tile(params.tail, params.tail_tile, matrix))
                                  : OutCoord{{epilogue.batch.index(matrix), 0, 0}, params.rows.value};
  const OutCoord coord = origin.moved(row, quad * kQuad);
  // Where a warp takes a whole block of a row, its last lanes can lie past the end.
  const uint32_t first_column = min(coord.column, epilogue.n - 1);
  const Coord in_partials{of_tail ? BatchIndex{{matrix, 0, 0}} : coord.batch, row, first_column - origin.column};
  const auto* const source = in_partials.in<const Accum<kEpilogue>>(partials.view);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= params.quads || !coord.has_row() || (kInBlocks ? origin : coord).column >= epilogue.n) return;

  Sums sums[kHalves];
  // A deep K leaves many splits and few threads, so each thread keeps 256 bytes in flight.
  constexpr int kAtOnce = 256 / sizeof(sums);
  if (partials.in_quads && coord.column + kQuad <= epilogue.n) {
    sum_splits<kAtOnce>(sums, partials.splits, [&](uint32_t split, int half) {
      return *reinterpret_cast<const Sums*>(source + split * partials.split_stride + half * partials.half_stride);
    });
  } else {
    sum_splits<kAtOnce>(sums, partials.splits, [&](uint32_t split, int half) {
      Sums loaded;
#pragma unroll
      for (uint32_t i = 0; i < kQuad; ++i) {
        const int64_t column = min(i, epilogue.n - 1 - first_column);
        loaded.at[i] =
            source[split * partials.split_stride + half * partials.half_stride + column * partials.view.column_stride];
      }
      return loaded;
    });
  }
  finish_quad<kEpilogue>(epilogue, coord, sums, load_row<kEpilogue>(epilogue, coord),
                         [&](int i) { return load_column<kSpec.epilogue>(epilogue, coord.batch, coord.column + i); });
}

}  // namespace tgemm
