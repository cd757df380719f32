#pragma once

#include "kernels/mainloop/pipeline.cuh"
#include "kernels/scheduler/work.h"
#include "kernels/split_k/partial_tile.cuh"

namespace tgemm {

// The parts of a tile are the blocks of a cluster. Each leaves its sums in its own shared memory, then adds up and
// finishes an equal share of the tile. A block has one unit of work, so the pipeline's stages are free for this.
template <Sm90Spec kSpec, class Accumulator, class Table>
TGEMM_DEVICE void meet_in_cluster(const Accumulator& sums, const Sm90Params& params, const Work& work,
                                  const Place& tile, int team_warp, const Table& terms) {
  using Partial = PartialTile<kSpec>;
  constexpr int kRowStride = kSpec.tile.n + Sm90Memory::kClusterPadding;
  static_assert(kSpec.tile.m * kRowStride * 4 <= Sm90Memory(kSpec).panels);
  auto* const own = reinterpret_cast<typename Partial::Element*>(shared_memory);

  ptx::sync_threads<kTeamBarrier, Partial::kThreads>();  // the other warps may still be reading the stages
  Partial::write(sums, params.epilogue, tile, team_warp, own, kRowStride, Partial::kOutColumns);
  ptx::sync_cluster_shared_memory();
  const uint32_t parts = params.schedule.parts;
  Partial::finish(params.epilogue, tile, terms, parts, work.part, parts,
                  [&](uint32_t part, uint32_t row, int half, uint32_t column) {
                    const uint32_t address =
                        shared_address(own + row * kRowStride + half * Partial::kOutColumns + column);
                    return bit_cast<Quad<kSpec.epilogue>>(ptx::load_from_cluster(ptx::cluster_address(address, part)));
                  });
}

}  // namespace tgemm
