#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/split_k/finish_rows.cuh"

namespace tgemm {

// Serial split-K. Every part has left its sums in the workspace, and the one that arrives last adds all of them up, in
// order. No block ever waits for another, so this cannot deadlock, whatever order blocks run in.
template <GemmSpec kSpec, class Table>
TGEMM_DEVICE void finish_if_last(const GemmParams& params, const Work& work, const Place& tile, const Table& terms) {
  constexpr int kThreads = kSpec.tile.team_threads();
  const Partials& partials = params.partials;
  ptx::sync_threads<kTeamBarrier, kThreads>();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // releases the whole team's writes, which the barrier ordered before it
    last = atomicAdd(params.counters + work.tile, 1) == partials.parts - 1;
    __threadfence();  // acquires the other parts'
  }
  if (!ptx::sync_threads_any<kTeamBarrier, kThreads>(last)) return;

  const auto* const first_part = tile.in<Sum<kSpec.epilogue>>(partials.view);
  const auto load = [&](uint32_t part, uint32_t row, int half, uint32_t column) {
    const int64_t offset =
        part * partials.part_stride + row * partials.view.row_stride + half * partials.half_stride + column;
    return *reinterpret_cast<const Quad<kSpec.epilogue>*>(first_part + offset);
  };
  finish_rows<kSpec, kSpec.tile.m>(params.epilogue, tile, 0, terms, {.parts = partials.parts}, load);
}

}  // namespace tgemm
