#pragma once

#include "abi/divisor.h"

namespace tgemm {

// The blocks of a cluster can take a patch of m x n neighbouring tiles. Each operand tile is then read from L2 once,
// and multicast to the row or column of blocks that needs it.
struct Patch {
  uint32_t m = 1;
  uint32_t n = 1;

  constexpr bool operator==(const Patch&) const = default;
  constexpr uint32_t blocks() const { return m * n; }
};

// A unit of work is one part of K of one patch. Units are numbered down a band of a few tile rows, then across, then
// through the matrices and parts, so that the blocks running at one time share operands in L2.
struct Schedule {
  uint32_t units;
  uint32_t clusters;  // in the grid, which take the units in turn
  Patch patch;
  Divisor patch_blocks;
  Divisor patch_rows;
  uint32_t parts;
  bool parts_adjoin;     // the part is numbered fastest instead, for parts that meet in a cluster
  Divisor part_divisor;  // separates the part from the patch
  Divisor per_matrix;
  Divisor per_band;
  Divisor band_rows;
  Divisor last_band_rows;
  uint32_t full_bands;
  uint32_t columns;
  uint32_t steps_per_part;
  uint32_t longer_parts;  // the first parts take one more step each
};

struct TileCounts {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t steps;  // along K

  constexpr int64_t unit_rows(Patch patch) const { return ceil_div(rows, patch.m); }
  constexpr int64_t unit_columns(Patch patch) const { return ceil_div(columns, patch.n); }
  constexpr int64_t units(Patch patch, int parts) const {
    return matrices * unit_rows(patch) * unit_columns(patch) * parts;
  }
};

constexpr Schedule make_schedule(const TileCounts& tiles, Patch patch, int parts, bool parts_adjoin, int64_t band_tiles,
                                 int64_t most_clusters) {
  const int64_t rows = tiles.unit_rows(patch);
  const int64_t columns = tiles.unit_columns(patch);
  const int64_t band = lesser(rows, ceil_div(band_tiles, patch.m));
  return {.units = static_cast<uint32_t>(tiles.units(patch, parts)),
          .clusters = static_cast<uint32_t>(lesser(tiles.units(patch, parts), most_clusters)),
          .patch = patch,
          .patch_blocks = Divisor::of(patch.blocks()),
          .patch_rows = Divisor::of(patch.m),
          .parts = static_cast<uint32_t>(parts),
          .parts_adjoin = parts_adjoin,
          .part_divisor = Divisor::of(parts_adjoin ? parts : tiles.units(patch, 1)),
          .per_matrix = Divisor::of(rows * columns),
          .per_band = Divisor::of(band * columns),
          .band_rows = Divisor::of(band),
          .last_band_rows = Divisor::of(rows % band == 0 ? band : rows % band),
          .full_bands = static_cast<uint32_t>(rows / band),
          .columns = static_cast<uint32_t>(columns),
          .steps_per_part = static_cast<uint32_t>(tiles.steps / parts),
          .longer_parts = static_cast<uint32_t>(tiles.steps % parts)};
}

}  // namespace tgemm
