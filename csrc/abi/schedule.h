#pragma once

#include "abi/divisor.h"

namespace tgemm {

// Two blocks of a cluster can take neighbouring tiles and share the operand tile that both need.
enum class Pairing : uint8_t { none, along_m, along_n };

constexpr int pair_size(Pairing pairing) { return pairing == Pairing::none ? 1 : 2; }

// A unit of work is one part of K of one tile, or of one pair of tiles. Units are numbered with the part fastest,
// then down a band of a few tile rows, then across, so that the blocks running at one time share operands in L2.
struct Schedule {
  uint32_t units;
  Pairing pairing;
  Divisor parts;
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

  constexpr int64_t unit_rows(Pairing pairing) const { return pairing == Pairing::along_m ? ceil_div(rows, 2) : rows; }
  constexpr int64_t unit_columns(Pairing pairing) const {
    return pairing == Pairing::along_n ? ceil_div(columns, 2) : columns;
  }
  constexpr int64_t units(Pairing pairing, int parts) const {
    return matrices * unit_rows(pairing) * unit_columns(pairing) * parts;
  }
};

constexpr Schedule make_schedule(const TileCounts& tiles, Pairing pairing, int parts, int64_t band_tiles) {
  const int64_t rows = tiles.unit_rows(pairing);
  const int64_t columns = tiles.unit_columns(pairing);
  const int64_t band = lesser(rows, pairing == Pairing::along_m ? ceil_div(band_tiles, 2) : band_tiles);
  return {.units = static_cast<uint32_t>(tiles.units(pairing, parts)),
          .pairing = pairing,
          .parts = Divisor::of(parts),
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
