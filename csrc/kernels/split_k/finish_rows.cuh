// What the split modes share: a tile's sums come back from memory as quads, to be added up and finished.
#pragma once

#include "abi/gemm.h"
#include "kernels/scheduler/work.h"
#include "kernels/split_k/sum_parts.cuh"

namespace tgemm {

// The named barrier of the threads that hold sums. Barrier 0 is __syncthreads.
constexpr int kTeamBarrier = 1;

template <GemmSpec kSpec>
TGEMM_DEVICE Place place_of(const GemmParams& params, const Work& work) {
  constexpr uint32_t kRows = kSpec.tile.m;
  constexpr uint32_t kColumns = kSpec.out_columns();
  return {params.epilogue.batch.index(work.matrix), work.tile_row * kRows, work.tile_column * kColumns};
}

// How many parts there are to add, and which of how many equal shares of the work is this block's.
struct Meeting {
  uint32_t parts = 1;
  uint32_t share = 0;
  uint32_t shares = 1;
};

// Finishes kRows of the tile from `first_row` on. `load(part, row, half, column)` gives a quad of those rows.
template <GemmSpec kSpec, int kRows, class Table, class Load>
TGEMM_DEVICE void finish_rows(const EpilogueParams& params, const Place& tile, uint32_t first_row, const Table& terms,
                              const Meeting& meeting, Load load) {
  constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  constexpr int kHalves = kEpilogue.halves();
  constexpr int kThreads = kSpec.tile.team_threads();
  constexpr uint32_t kRowQuads = kSpec.out_columns() / kQuad;
  constexpr int kVectors = kHalves * sizeof(Quad<kEpilogue>) / kVectorBytes;  // for each quad of the output
  constexpr int kMostVectors = kSpec.split == SplitMode::none ? 2 : 4;  // shared memory needs fewer loads in flight
  constexpr int kAtOnce = lesser(ceil_div(kMostVectors, kVectors), ceil_div<int>(kRows * kRowQuads, 4 * kThreads));
  constexpr int kPartsAtOnce = kSpec.split == SplitMode::none ? 1 : lesser(4, 8 / (kAtOnce * kVectors));
  const Place corner = tile.moved(first_row, 0);
  if (corner.row >= params.m || corner.column >= params.n) return;
  const uint32_t quads = min(static_cast<uint32_t>(kRows), params.m - corner.row) * kRowQuads;
  const uint32_t last_column = (params.n - 1 - corner.column) / kQuad * kQuad;
  const uint32_t stride = meeting.shares * kThreads;
  // Warps take turns among the shares, so that a few rows still spread over all of the blocks.
  const uint32_t start = (threadIdx.x / kWarpThreads * meeting.shares + meeting.share) * kWarpThreads + lane_index();
#pragma unroll 1
  for (uint32_t first = start; first < quads; first += kAtOnce * stride) {
    Quad<kEpilogue> sums[kAtOnce * kHalves];
    sum_parts<kPartsAtOnce>(sums, meeting.parts, [&](uint32_t part, int i) {
      const uint32_t quad = min(first + i / kHalves * stride, quads - 1);
      return load(part, quad / kRowQuads, i % kHalves, min(quad % kRowQuads * kQuad, last_column));
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t quad = first + i * stride;
      const uint32_t row = quad / kRowQuads;
      const uint32_t column = quad % kRowQuads * kQuad;
      if (quad >= quads || (!kEpilogue.quantize && column > last_column)) continue;
      finish_quad<kEpilogue>(params, corner.moved(row, column), sums + i * kHalves, terms.row(first_row + row),
                             [&](int offset, int half) { return terms.column(column + offset, half); });
    }
  }
}

}  // namespace tgemm
