// The work list of a launch: which tile, and which range of K, each unit of work stands for.
#pragma once

#include "core/view.h"

namespace tgemm {

// The CTAs of a cluster can take m x n neighbouring tiles. Each operand tile is then read from L2 once, and multicast
// to the row or column of CTAs that needs it.
struct ClusterShape {
  uint32_t m = 1;
  uint32_t n = 1;

  constexpr bool operator==(const ClusterShape&) const = default;
  constexpr uint32_t ctas() const { return m * n; }
};

// A unit of work is one split of K of one cluster's tiles. Tiles are numbered down a raster group of a few rows, then
// across, then through the matrices, so that the CTAs running at one time share operands in L2. The units that sum all
// of K come first, and then the splits of the other tiles: of none, of all, or of those in the last wave.
struct Schedule {
  uint32_t units;
  uint32_t whole_units;
  uint32_t clusters;  // in the grid, which take the units in turn
  uint32_t rows;      // of the output
  uint32_t tile_rows;
  ClusterShape cluster;
  Divisor cluster_ctas;
  Divisor cluster_rows;
  uint32_t splits;
  bool splits_adjoin;     // the split is numbered fastest, for a reduction in a cluster
  Divisor split_divisor;  // takes a unit's index apart, into its split and its tiles
  Divisor per_matrix;
  Divisor per_raster_group;
  Divisor raster_rows;
  Divisor last_raster_rows;
  uint32_t full_raster_groups;
  uint32_t columns;
  uint32_t k_tiles;
  uint32_t k_tiles_per_split;
  uint32_t longer_splits;  // the first splits take one more k-tile each
  uint32_t first_cta;      // in the grid of a joined launch

  constexpr int64_t split_tiles() const { return int64_t{(units - whole_units) / splits} * cluster.ctas(); }
};

struct TileCounts {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t k_tiles;

  constexpr int64_t unit_rows(ClusterShape cluster) const { return ceil_div(rows, cluster.m); }
  constexpr int64_t unit_columns(ClusterShape cluster) const { return ceil_div(columns, cluster.n); }
  constexpr int64_t units(ClusterShape cluster, int splits) const {
    return matrices * unit_rows(cluster) * unit_columns(cluster) * splits;
  }
};

// Which tiles are split: those of the last `units` units, each into `splits` ranges of K.
struct Splitting {
  int64_t units = 0;
  int splits = 1;
  bool adjoin = false;
};

constexpr Schedule make_schedule(const TileCounts& tiles, int64_t out_rows, ClusterShape cluster,
                                 const Splitting& splitting, int64_t raster_tiles) {
  const int64_t rows = tiles.unit_rows(cluster);
  const int64_t columns = tiles.unit_columns(cluster);
  const int64_t raster_rows = min(rows, ceil_div(raster_tiles, cluster.m));
  const auto whole_units = static_cast<uint32_t>(tiles.units(cluster, 1) - splitting.units);
  const auto units = static_cast<uint32_t>(whole_units + splitting.units * splitting.splits);
  return {.units = units,
          .whole_units = whole_units,
          .clusters = units,
          .rows = static_cast<uint32_t>(out_rows),
          .cluster = cluster,
          .cluster_ctas = Divisor::of(cluster.ctas()),
          .cluster_rows = Divisor::of(cluster.m),
          .splits = static_cast<uint32_t>(splitting.splits),
          .splits_adjoin = splitting.adjoin,
          .split_divisor = Divisor::of(splitting.adjoin ? splitting.splits : max<int64_t>(splitting.units, 1)),
          .per_matrix = Divisor::of(rows * columns),
          .per_raster_group = Divisor::of(raster_rows * columns),
          .raster_rows = Divisor::of(raster_rows),
          .last_raster_rows = Divisor::of(rows % raster_rows == 0 ? raster_rows : rows % raster_rows),
          .full_raster_groups = static_cast<uint32_t>(rows / raster_rows),
          .columns = static_cast<uint32_t>(columns),
          .k_tiles = static_cast<uint32_t>(tiles.k_tiles),
          .k_tiles_per_split = static_cast<uint32_t>(tiles.k_tiles / splitting.splits),
          .longer_splits = static_cast<uint32_t>(tiles.k_tiles % splitting.splits)};
}

// Where a CTA is in the grid. Ranks in a cluster run down its rows first.
struct CtaRank {
  uint32_t cluster;
  uint32_t row;
  uint32_t column;
};

constexpr CtaRank rank_of(const Schedule& schedule, uint32_t cta) {
  const auto [cluster, in_cluster] = schedule.cluster_ctas.divide(cta);
  const auto [column, row] = schedule.cluster_rows.divide(in_cluster);
  return {cluster, row, column};
}

// A tile's size in the output.
struct TileShape {
  uint32_t rows;
  uint32_t columns;
};

// All that a CTA needs to know of one unit of work.
struct WorkTile {
  uint32_t matrix;
  uint32_t row;  // the tile's corner, which lies outside the output where a cluster overhangs its edge
  uint32_t column;
  uint32_t row_end;  // no row from here on may be read or written
  uint32_t first_k_tile;
  uint32_t k_tiles;
  uint32_t split;
  uint32_t splits;
  uint32_t split_tile;  // its index among the tiles that are split
};

constexpr WorkTile locate(const Schedule& schedule, TileShape shape, uint32_t unit, const CtaRank& rank) {
  const bool whole = unit < schedule.whole_units;
  const auto [slow, fast] = schedule.split_divisor.divide(unit - schedule.whole_units);
  const uint32_t split = whole ? 0 : schedule.splits_adjoin ? fast : slow;
  const uint32_t among_split = schedule.splits_adjoin ? slow : fast;
  const auto [matrix, in_matrix] = schedule.per_matrix.divide(whole ? unit : schedule.whole_units + among_split);
  const auto [group, in_group] = schedule.per_raster_group.divide(in_matrix);
  const auto [across, down] = group < schedule.full_raster_groups ? schedule.raster_rows.divide(in_group)
                                                                  : schedule.last_raster_rows.divide(in_group);
  const uint32_t row = group * schedule.raster_rows.value + down;
  // Every other raster group runs backwards, starting on the columns of b that L2 still holds.
  const uint32_t column = group % 2 == 0 ? across : schedule.columns - 1 - across;
  return {.matrix = matrix,
          .row = (row * schedule.cluster.m + rank.row) * shape.rows,
          .column = (column * schedule.cluster.n + rank.column) * shape.columns,
          .row_end = schedule.rows,
          .first_k_tile = split * schedule.k_tiles_per_split + min(split, schedule.longer_splits),
          .k_tiles = whole ? schedule.k_tiles : schedule.k_tiles_per_split + (split < schedule.longer_splits ? 1 : 0),
          .split = split,
          .splits = whole ? 1 : schedule.splits,
          .split_tile = (among_split * schedule.cluster.n + rank.column) * schedule.cluster.m + rank.row};
}

// The inverse, for a kernel that finishes split tiles. Their splits must not adjoin.
constexpr WorkTile locate_split_tile(const Schedule& schedule, TileShape shape, uint32_t split_tile) {
  const CtaRank rank = rank_of(schedule, split_tile);
  return locate(schedule, shape, schedule.whole_units + rank.cluster, rank);
}

}  // namespace tgemm
