
#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/scheduler/work.h"
#include "kernels/split_k/partial_tile.cuh"

namespace tgemm {

// Serial split-K. Every part leaves its sums in a workspace, and the one that arrives last adds all of them up, in
// order. No block ever waits for another, so this cannot deadlock, whatever order blocks run in.
template <Sm90Spec kSpec, class Accumulator, class Table>
TGEMM_DEVICE void meet_in_workspace(const Accumulator& sums, const Sm90Params& params, const Work& work,
                                    const Place& tile, int team_warp, const Table& terms) {
  constexpr int kThreads = kSpec.tile.team_threads();
  const Partials& partials = params.partials;
  auto* const first_part = tile.in<Sum<kSpec.epilogue>>(partials.view);
  PartialTile<kSpec>::write(sums, params.epilogue, tile, team_warp, first_part + work.part * partials.part_stride,
                            partials.view.row_stride, partials.half_stride);
  ptx::sync_threads<kTeamBarrier, kThreads>();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // releases the whole team's writes, which the barrier ordered before it
    last = atomicAdd(params.counters + work.tile, 1) == partials.parts - 1;
    __threadfence();  // acquires the other parts'
  }
  if (!ptx::sync_threads_any<kTeamBarrier, kThreads>(last)) return;

  PartialTile<kSpec>::finish(
      params.epilogue, tile, terms, partials.parts, 0, 1, [&](uint32_t part, uint32_t row, int half, uint32_t column) {
        const int64_t offset =
            part * partials.part_stride + row * partials.view.row_stride + half * partials.half_stride + column;
        return *reinterpret_cast<const Quad<kSpec.epilogue>*>(first_part + offset);
      });
}

}  // namespace tgemm
