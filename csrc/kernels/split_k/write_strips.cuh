#pragma once

#include "abi/sm90.h"
#include "kernels/epilogue/terms.cuh"
#include "kernels/tile/panel_layout.h"

namespace tgemm {

// The row of its tile at which a warp's strip of `block` starts.
template <Tile kTile>
TGEMM_DEVICE int strip_row(int team_warp, int block) {
  constexpr int kBlocks = row_blocks(kTile);
  return (team_warp / kWarpgroupWarps * kBlocks + block) * kWgmmaRows + team_warp % kWarpgroupWarps * kStripRows;
}

// Writes those of a Hopper warp's partial sums whose quad starts inside the output, as they are read in whole quads.
// Element (row, column) of a half goes to target[row * row_stride + half * half_stride + column].
template <GemmSpec kSpec, class Accumulator, class Stride>
TGEMM_DEVICE void write_strips(const Accumulator& sums, const EpilogueParams& params, const Place& tile, int team_warp,
                               Sum<kSpec.epilogue>* target, Stride row_stride, Stride half_stride) {
  using Pair = Vector<Sum<kSpec.epilogue>, 2>;
  constexpr int kHalves = kSpec.epilogue.halves();
  constexpr int kGroups = kSpec.out_columns() / kGroupColumns;
  constexpr int kBlocks = row_blocks(kSpec.tile);
#pragma unroll
  for (int i = 0; i < 2 * kBlocks; ++i) {
    const int row = strip_row<kSpec.tile>(team_warp, i / 2) + fragment_row(lane_index(), i % 2);
    if (tile.row + row >= params.m) continue;
#pragma unroll
    for (int group = 0; group < kHalves * kGroups; ++group) {
      const int column = fragment_column(lane_index(), group % kGroups);
      const Pair pair{
          {sums[i / 2][fragment_register(group, i % 2, 0)], sums[i / 2][fragment_register(group, i % 2, 1)]}};
      if (tile.column + column / kQuad * kQuad < params.n) {
        *reinterpret_cast<Pair*>(target + row * row_stride + group / kGroups * half_stride + column) = pair;
      }
    }
  }
}

}  // namespace tgemm
