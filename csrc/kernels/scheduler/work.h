// Which tile, and which steps of K, a unit of a Schedule stands for.
#pragma once

#include "abi/schedule.h"

namespace tgemm {

struct Work {
  uint32_t matrix;
  uint32_t tile_row;  // past the last one for the second block of a pair at an odd edge, as tile_column can be
  uint32_t tile_column;
  uint32_t tile;  // a number that only the parts of this tile share
  uint32_t part;
  uint32_t first_step;
  uint32_t steps;
};

// `rank` is the block's place in its pair.
constexpr Work locate(const Schedule& schedule, uint32_t unit, uint32_t rank) {
  const auto [tile, part] = schedule.parts.divide(unit);
  const auto [matrix, in_matrix] = schedule.per_matrix.divide(tile);
  const auto [band, in_band] = schedule.per_band.divide(in_matrix);
  const auto [across, down] =
      band < schedule.full_bands ? schedule.band_rows.divide(in_band) : schedule.last_band_rows.divide(in_band);
  const uint32_t row = band * schedule.band_rows.value + down;
  // Every other band runs backwards, starting on the columns of b that L2 still holds.
  const uint32_t column = band % 2 == 0 ? across : schedule.columns - 1 - across;
  return {.matrix = matrix,
          .tile_row = schedule.pairing == Pairing::along_m ? 2 * row + rank : row,
          .tile_column = schedule.pairing == Pairing::along_n ? 2 * column + rank : column,
          .tile = tile * pair_size(schedule.pairing) + rank,
          .part = part,
          .first_step = part * schedule.steps_per_part + lesser(part, schedule.longer_parts),
          .steps = schedule.steps_per_part + (part < schedule.longer_parts ? 1 : 0)};
}

}  // namespace tgemm
