// Sums partials in global memory and runs the epilogue: the second kernel of batched split-K, and the op `reduce`.
#pragma once

#include "abi/passes.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/split_k/sum_parts.cuh"

namespace tgemm {

template <ReduceSpec kSpec>
TGEMM_DEVICE void reduce(const ReduceParams& params) {
  constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  constexpr int kHalves = kEpilogue.halves();
  using Sums = Quad<kEpilogue>;
  const Partials& partials = params.partials;
  const EpilogueParams& epilogue = params.epilogue;

  const uint32_t index = blockIdx.x * kReduceThreads + threadIdx.x;
  const auto [line, quad] = params.quads_per_row.divide(index);
  const auto [matrix, row] = params.rows.divide(line);
  const Place place{epilogue.batch.index(matrix), row, quad * kQuad};
  // To quantise, a row is padded to whole warps, whose last lanes can lie past its end.
  const uint32_t first_column = min(place.column, epilogue.n - 1);
  const auto* const source = Place{place.batch, row, first_column}.in<const Sum<kEpilogue>>(partials.view);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= params.quads) return;

  Sums sums[kHalves];
  if (partials.in_quads && place.column + kQuad <= epilogue.n) {
    // A deep K leaves many parts and few threads, so each thread keeps 256 bytes in flight.
    sum_parts<256 / sizeof(sums)>(sums, partials.parts, [&](uint32_t part, int half) {
      return *reinterpret_cast<const Sums*>(source + part * partials.part_stride + half * partials.half_stride);
    });
  } else {
    sum_parts<2>(sums, partials.parts, [&](uint32_t part, int half) {
      Sums loaded;
#pragma unroll
      for (uint32_t i = 0; i < kQuad; ++i) {
        const int64_t column = min(i, epilogue.n - 1 - first_column);
        loaded.at[i] =
            source[part * partials.part_stride + half * partials.half_stride + column * partials.view.column_stride];
      }
      return loaded;
    });
  }
  finish_quad<kEpilogue>(epilogue, place, sums, RowTerms<kEpilogue>::load(epilogue, place.batch, place.row),
                         [&](int i, int half) {
                           return ColumnTerms<kSpec.epilogue>::load(epilogue, place.batch, place.column + i, half);
                         });
}

}  // namespace tgemm
