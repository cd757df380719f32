// What the split modes share: a tile's partial sums leave the registers, and come back as quads to be finished.
#pragma once

#include "abi/sm90.h"
#include "kernels/split_k/sum_parts.cuh"
#include "kernels/tile/panel_layout.h"

namespace tgemm {

// The named barrier of a block's consumers. Barrier 0 is __syncthreads.
constexpr int kTeamBarrier = 1;

// The row of its tile at which a warp's strip of `block` starts.
template <Tile kTile>
TGEMM_DEVICE int strip_row(int team_warp, int block) {
  return (team_warp / kWarpgroupWarps * kTile.blocks() + block) * kWgmmaRows + team_warp % kWarpgroupWarps * kStripRows;
}

template <Sm90Spec kSpec>
struct PartialTile {
  static constexpr int kHalves = kSpec.epilogue.halves();
  static constexpr int kOutColumns = kSpec.out_columns();
  static constexpr int kThreads = kSpec.tile.team_threads();
  using Element = Sum<kSpec.epilogue>;
  using Pair = Vector<Element, 2>;

  // Writes the sums that lie inside the output. Element (row, column) of a half goes to
  // target[row * row_stride + half * half_stride + column].
  template <class Accumulator, class Stride>
  TGEMM_DEVICE static void write(const Accumulator& sums, const EpilogueParams& params, const Place& tile,
                                 int team_warp, Element* target, Stride row_stride, Stride half_stride) {
    constexpr int kGroups = kOutColumns / kGroupColumns;
    constexpr int kBlocks = kSpec.tile.blocks();
#pragma unroll
    for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = strip_row<kSpec.tile>(team_warp, i / 2) + fragment_row(lane_index(), i % 2);
      if (tile.row + row >= params.m) continue;
#pragma unroll
      for (int group = 0; group < kHalves * kGroups; ++group) {
        const int column = fragment_column(lane_index(), group % kGroups);
        const Pair pair{
            {sums[i / 2][fragment_register(group, i % 2, 0)], sums[i / 2][fragment_register(group, i % 2, 1)]}};
        if (tile.column + column < params.n) {
          *reinterpret_cast<Pair*>(target + row * row_stride + group / kGroups * half_stride + column) = pair;
        }
      }
    }
  }

  // Sums and finishes this block's share of the tile, one of `shares`. `load(part, row, half, column)` gives a quad.
  template <class Table, class Load>
  TGEMM_DEVICE static void finish(const EpilogueParams& params, const Place& tile, const Table& terms, uint32_t parts,
                                  uint32_t share, uint32_t shares, Load load) {
    if (tile.row >= params.m || tile.column >= params.n) return;
    constexpr uint32_t kRowQuads = kOutColumns / kQuad;
    constexpr int kAtOnce = lesser(4 / kHalves, ceil_div<int>(kSpec.tile.m * kRowQuads, 4 * kThreads));
    const uint32_t quads = min(static_cast<uint32_t>(kSpec.tile.m), params.m - tile.row) * kRowQuads;
    const uint32_t last_column = (params.n - 1 - tile.column) / kQuad * kQuad;
    const uint32_t stride = shares * kThreads;
    // Warps take turns among the shares, so that a few rows still spread over all of the blocks.
    const uint32_t start = (threadIdx.x / kWarpThreads * shares + share) * kWarpThreads + lane_index();
#pragma unroll 1
    for (uint32_t first = start; first < quads; first += kAtOnce * stride) {
      Quad<kSpec.epilogue> sums[kAtOnce * kHalves];
      sum_parts<lesser(4, 8 / (kAtOnce * kHalves))>(sums, parts, [&](uint32_t part, int i) {
        const uint32_t quad = min(first + i / kHalves * stride, quads - 1);
        return load(part, quad / kRowQuads, i % kHalves, min(quad % kRowQuads * kQuad, last_column));
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t quad = first + i * stride;
        const uint32_t row = quad / kRowQuads;
        const uint32_t column = quad % kRowQuads * kQuad;
        if (quad >= quads || column > last_column) continue;
        finish_quad<kSpec.epilogue>(params, tile.moved(row, column), sums + i * kHalves, terms.row(row),
                                    [&](int offset, int half) { return terms.column(column + offset, half); });
      }
    }
  }
};

}  // namespace tgemm
