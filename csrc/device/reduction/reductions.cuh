// Where the splits of a tile are added up.
#pragma once

#include "core/spec.h"
#include "device/ptx/barrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/reduction/quads.cuh"

namespace tgemm {

// Serial split-K. Every split has left its accumulators in the workspace, and the one that arrives last adds all of
// them up, in order. No block ever waits for another, so this cannot deadlock, whatever order blocks run in.
template <GemmSpec kSpec, class Table>
TGEMM_DEVICE void finish_if_last(const GemmParams& params, const WorkTile& work, const Coord& tile,
                                 const Table& broadcasts) {
  constexpr int kThreads = kSpec.tile.threads();
  const Partials& partials = params.partials;
  ptx::sync_threads<kConsumerBarrier, kThreads>();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // releases the whole consumer's writes, which the barrier ordered before it
    last = atomicAdd(params.counters + work.tile, 1) == partials.splits - 1;
    __threadfence();  // acquires the other splits'
  }
  if (!ptx::sync_threads_any<kConsumerBarrier, kThreads>(last)) return;

  const auto* const first_split = tile.in<Accum<kSpec.epilogue>>(partials.view);
  const auto load = [&](uint32_t split, uint32_t row, int half, uint32_t column) {
    const int64_t offset =
        split * partials.split_stride + row * partials.view.row_stride + half * partials.half_stride + column;
    return *reinterpret_cast<const Quad<kSpec.epilogue>*>(first_split + offset);
  };
  finish_rows<kSpec, kSpec.tile.m>(params.epilogue, tile, 0, broadcasts, {.splits = partials.splits}, load);
}

// The splits of a tile are the blocks of a cluster. Each has left kRows of its accumulators in its own shared memory,
// and now adds up and finishes an equal share of them.
template <GemmSpec kSpec, int kRows, int kPitch, class Table>
TGEMM_DEVICE void reduce_in_cluster(const GemmParams& params, const WorkTile& work, const Coord& tile,
                                    uint32_t first_row, const Table& broadcasts, const Accum<kSpec.epilogue>* own) {
  constexpr int kOutColumns = kSpec.out_columns();
  using Accums = Quad<kSpec.epilogue>;
  const auto load = [&](uint32_t split, uint32_t row, int half, uint32_t column) {
    const uint32_t address =
        ptx::cluster_address(shared_address(own + row * kPitch + half * kOutColumns + column), split);
    Vector<Bytes16, sizeof(Accums) / kVectorBytes> vectors;
#pragma unroll
    for (uint32_t byte = 0; byte < sizeof(Accums); byte += kVectorBytes)
      vectors.at[byte / kVectorBytes] = ptx::load_from_cluster(address + byte);
    return bit_cast<Accums>(vectors);
  };
  ptx::sync_cluster_shared_memory();
  const uint32_t splits = params.schedule.splits;
  finish_rows<kSpec, kRows>(params.epilogue, tile, first_row, broadcasts, {splits, work.split, splits}, load);
}

// Sliced-K: the warps of a block split each stage's K. `accumulators` holds kRows of each slice, one slice after
// another, and the first ends up with the total.
template <GemmSpec kSpec, int kRows, int kPitch>
TGEMM_DEVICE void add_slices(Accum<kSpec.epilogue>* accumulators) {
  constexpr int kSlices = kSpec.tile.slices;
  if constexpr (kSlices > 1) {
    constexpr uint32_t kQuads = kRows * kPitch / kQuad;
    constexpr uint32_t kRowQuads = kSpec.tile.n / kQuad;
    constexpr uint32_t kThreads = kSpec.tile.threads();
    auto* const quads = reinterpret_cast<Quad<kSpec.epilogue>*>(accumulators);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kRows * kRowQuads; i += kThreads) {
      const uint32_t quad = i / kRowQuads * (kPitch / kQuad) + i % kRowQuads;
      Quad<kSpec.epilogue> total[1];
      sum_splits<kSlices>(total, kSlices, [&](uint32_t slice, int /*i*/) { return quads[slice * kQuads + quad]; });
      quads[quad] = total[0];
    }
    __syncthreads();
  }
}

}  // namespace tgemm
