// Which tile, and which steps of K, a unit of a Schedule stands for.
#pragma once

#include "abi/schedule.h"

namespace tgemm {

// A block's place in the grid. Ranks in a cluster run down the rows of its patch first.
struct Seat {
  uint32_t cluster;
  uint32_t row;
  uint32_t column;
};

constexpr Seat seat_of(const Schedule& schedule, uint32_t block) {
  const auto [cluster, rank] = schedule.patch_blocks.divide(block);
  const auto [column, row] = schedule.patch_rows.divide(rank);
  return {cluster, row, column};
}

struct Work {
  uint32_t matrix;
  uint32_t tile_row;  // past the last one where a patch overhangs the edge, as tile_column can be
  uint32_t tile_column;
  uint32_t tile;  // a number that only the parts of this tile share
  uint32_t part;
  uint32_t first_step;
  uint32_t steps;
};

constexpr Work locate(const Schedule& schedule, uint32_t unit, const Seat& seat) {
  const auto [slow, fast] = schedule.part_divisor.divide(unit);
  const uint32_t part = schedule.parts_adjoin ? fast : slow;
  const uint32_t patch = schedule.parts_adjoin ? slow : fast;
  const auto [matrix, in_matrix] = schedule.per_matrix.divide(patch);
  const auto [band, in_band] = schedule.per_band.divide(in_matrix);
  const auto [across, down] =
      band < schedule.full_bands ? schedule.band_rows.divide(in_band) : schedule.last_band_rows.divide(in_band);
  const uint32_t row = band * schedule.band_rows.value + down;
  // Every other band runs backwards, starting on the columns of b that L2 still holds.
  const uint32_t column = band % 2 == 0 ? across : schedule.columns - 1 - across;
  return {.matrix = matrix,
          .tile_row = row * schedule.patch.m + seat.row,
          .tile_column = column * schedule.patch.n + seat.column,
          .tile = (patch * schedule.patch.n + seat.column) * schedule.patch.m + seat.row,
          .part = part,
          .first_step = part * schedule.steps_per_part + lesser(part, schedule.longer_parts),
          .steps = schedule.steps_per_part + (part < schedule.longer_parts ? 1 : 0)};
}

}  // namespace tgemm
