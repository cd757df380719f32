// Proves that a schedule gives every k-tile of every tile to exactly one CTA, and that its divisions are exact.
#include "device/scheduler/schedule.h"

#include <map>
#include <tuple>
#include <vector>

#include "expect.h"

namespace {

using namespace tgemm;

void check_divisor(uint32_t value) {
  constexpr uint32_t kLargest = (1U << 31) - 1;
  const uint32_t last_multiple = kLargest / value * value;
  for (const uint32_t number : {0U, 1U, value - 1, value, last_multiple - 1, last_multiple, kLargest}) {
    const auto [quotient, remainder] = Divisor::of(value).divide(number);
    expect(quotient == number / value && remainder == number % value, "wrong division", number, value);
  }
}

void check_schedule(const TileCounts& tiles, ClusterShape cluster, const Splitting& splitting, int raster_tiles,
                    uint32_t most_clusters) {
  using TileName = std::tuple<uint32_t, uint32_t, uint32_t>;
  constexpr TileShape kShape{1, 1};
  Schedule schedule = make_schedule(tiles, tiles.rows, cluster, splitting, raster_tiles);
  schedule.clusters = min(schedule.clusters, most_clusters);
  std::map<TileName, std::vector<int>> visits;
  std::map<uint32_t, TileName> split_tiles;
  for (uint32_t cta = 0; cta < schedule.clusters * cluster.ctas(); ++cta) {
    const CtaRank rank = rank_of(schedule, cta);
    for (uint32_t unit = rank.cluster; unit < schedule.units; unit += schedule.clusters) {
      const WorkTile work = locate(schedule, kShape, unit, rank);
      const WorkTile corner = locate(schedule, kShape, unit, {rank.cluster, 0, 0});
      expect(work.row == corner.row + rank.row && work.column == corner.column + rank.column &&
                 work.first_k_tile == corner.first_k_tile && work.k_tiles == corner.k_tiles && work.k_tiles > 0,
             "the CTAs of a cluster do not share operands");
      const TileName name{work.matrix, work.row, work.column};
      if (work.splits > 1) {
        expect(split_tiles.try_emplace(work.split_tile, name).first->second == name, "two tiles share a workspace");
        expect(work.split_tile < schedule.split_tiles() && work.split < work.splits, "outside the workspace");
        const WorkTile found = locate_split_tile(schedule, kShape, work.split_tile);
        expect(splitting.adjoin ? work.split == unit % work.splits
                                : TileName{found.matrix, found.row, found.column} == name,
               "a split is not where its reduction looks");
      }
      if (work.row >= work.row_end || work.column >= tiles.columns) continue;
      std::vector<int>& k_tiles = visits.try_emplace(name, tiles.k_tiles).first->second;
      for (uint32_t i = 0; i < work.k_tiles; ++i) ++k_tiles.at(work.first_k_tile + i);
    }
  }
  expect(splitting.splits == 1 || std::ssize(split_tiles) == schedule.split_tiles(), "split tiles missing");
  expect(std::ssize(visits) == tiles.matrices * tiles.rows * tiles.columns, "tiles missing", tiles.rows, tiles.columns);
  for (const auto& [name, k_tiles] : visits)
    expect(k_tiles == std::vector(tiles.k_tiles, 1), "a k-tile is not taken once");
}

}  // namespace

int main() {
  for (uint32_t value = 1; value < 5000; ++value) check_divisor(value);
  for (const uint32_t value : {65535U, 65537U, (1U << 30) + 1, (1U << 31) - 1}) check_divisor(value);
  for (const int rows : {1, 2, 7, 16, 17, 35}) {
    for (const int columns : {1, 3, 10}) {
      for (const ClusterShape cluster :
           {ClusterShape{1, 1}, ClusterShape{2, 1}, ClusterShape{1, 2}, ClusterShape{3, 2}, ClusterShape{1, 8}}) {
        for (const int splits : {1, 3, 7}) {
          const TileCounts tiles{2, rows, columns, 9};
          const int64_t all = tiles.units(cluster, 1);
          check_schedule(tiles, cluster, {all, splits}, 16, 66);
          check_schedule(tiles, cluster, {all, splits, true}, 5, 7);
          check_schedule(tiles, cluster, {all % 30, splits}, 1, 30);
        }
      }
    }
  }
}
