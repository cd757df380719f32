// The work list of a launch: which tile, and which range of K, each unit of work stands for.
#pragma once

#include "core/view.h"

namespace tgemm {

// The blocks of a cluster can take a cluster of m x n neighbouring tiles. Each operand tile is then read from L2 once,
// and multicast to the row or column of blocks that needs it.
struct ClusterShape {
  uint32_t m = 1;
  uint32_t n = 1;

  constexpr bool operator==(const ClusterShape&) const = default;
  constexpr uint32_t ctas() const { return m * n; }
};

// A unit of work is one split of K of one cluster. Units are numbered down a raster group of a few tile rows, then
// across, then through the matrices and splits, so that the blocks running at one time share operands in L2.
struct Schedule {
  uint32_t units;
  uint32_t clusters;  // in the grid, which take the units in turn
  ClusterShape cluster;
  Divisor cluster_ctas;
  Divisor cluster_rows;
  uint32_t splits;
  bool splits_adjoin;     // the split is numbered fastest instead, for splits that meet in a cluster
  Divisor split_divisor;  // separates the split from the cluster
  Divisor per_matrix;
  Divisor per_raster_group;
  Divisor raster_rows;
  Divisor last_raster_rows;
  uint32_t full_raster_groups;
  uint32_t columns;
  uint32_t k_tiles_per_split;
  uint32_t longer_splits;  // the first splits take one more k-tile each
};

struct TileCounts {
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int64_t k_tiles;  // along K

  constexpr int64_t unit_rows(ClusterShape cluster) const { return ceil_div(rows, cluster.m); }
  constexpr int64_t unit_columns(ClusterShape cluster) const { return ceil_div(columns, cluster.n); }
  constexpr int64_t units(ClusterShape cluster, int splits) const {
    return matrices * unit_rows(cluster) * unit_columns(cluster) * splits;
  }
};

constexpr Schedule make_schedule(const TileCounts& tiles, ClusterShape cluster, int splits, bool splits_adjoin,
                                 int64_t raster_tiles, int64_t most_clusters) {
  const int64_t rows = tiles.unit_rows(cluster);
  const int64_t columns = tiles.unit_columns(cluster);
  const int64_t raster_group = min(rows, ceil_div(raster_tiles, cluster.m));
  return {.units = static_cast<uint32_t>(tiles.units(cluster, splits)),
          .clusters = static_cast<uint32_t>(min(tiles.units(cluster, splits), most_clusters)),
          .cluster = cluster,
          .cluster_ctas = Divisor::of(cluster.ctas()),
          .cluster_rows = Divisor::of(cluster.m),
          .splits = static_cast<uint32_t>(splits),
          .splits_adjoin = splits_adjoin,
          .split_divisor = Divisor::of(splits_adjoin ? splits : tiles.units(cluster, 1)),
          .per_matrix = Divisor::of(rows * columns),
          .per_raster_group = Divisor::of(raster_group * columns),
          .raster_rows = Divisor::of(raster_group),
          .last_raster_rows = Divisor::of(rows % raster_group == 0 ? raster_group : rows % raster_group),
          .full_raster_groups = static_cast<uint32_t>(rows / raster_group),
          .columns = static_cast<uint32_t>(columns),
          .k_tiles_per_split = static_cast<uint32_t>(tiles.k_tiles / splits),
          .longer_splits = static_cast<uint32_t>(tiles.k_tiles % splits)};
}

// A block's place in the grid. Ranks in a cluster run down the rows of its cluster first.
struct CtaRank {
  uint32_t cluster;
  uint32_t row;
  uint32_t column;
};

constexpr CtaRank rank_of(const Schedule& schedule, uint32_t block) {
  const auto [cluster, in_cluster] = schedule.cluster_ctas.divide(block);
  const auto [column, row] = schedule.cluster_rows.divide(in_cluster);
  return {cluster, row, column};
}

struct WorkTile {
  uint32_t matrix;
  uint32_t tile_row;  // past the last one where a cluster overhangs the edge, as tile_column can be
  uint32_t tile_column;
  uint32_t tile;  // a number that only the splits of this tile share
  uint32_t split;
  uint32_t first_k_tile;
  uint32_t k_tiles;
};

constexpr WorkTile locate(const Schedule& schedule, uint32_t unit, const CtaRank& rank) {
  const auto [slow, fast] = schedule.split_divisor.divide(unit);
  const uint32_t split = schedule.splits_adjoin ? fast : slow;
  const uint32_t cluster_tile = schedule.splits_adjoin ? slow : fast;
  const auto [matrix, in_matrix] = schedule.per_matrix.divide(cluster_tile);
  const auto [raster_group, in_raster_group] = schedule.per_raster_group.divide(in_matrix);
  const auto [across, down] = raster_group < schedule.full_raster_groups
                                  ? schedule.raster_rows.divide(in_raster_group)
                                  : schedule.last_raster_rows.divide(in_raster_group);
  const uint32_t row = raster_group * schedule.raster_rows.value + down;
  // Every other raster group runs backwards, starting on the columns of b that L2 still holds.
  const uint32_t column = raster_group % 2 == 0 ? across : schedule.columns - 1 - across;
  return {.matrix = matrix,
          .tile_row = row * schedule.cluster.m + rank.row,
          .tile_column = column * schedule.cluster.n + rank.column,
          .tile = (cluster_tile * schedule.cluster.n + rank.column) * schedule.cluster.m + rank.row,
          .split = split,
          .first_k_tile = split * schedule.k_tiles_per_split + min(split, schedule.longer_splits),
          .k_tiles = schedule.k_tiles_per_split + (split < schedule.longer_splits ? 1 : 0)};
}

}  // namespace tgemm
