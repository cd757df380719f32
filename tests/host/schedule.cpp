// Proves that a schedule gives every k-tile of every tile to exactly one block, and that its divisions are exact.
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

void check_schedule(const TileCounts& tiles, ClusterShape cluster, int splits, bool adjoin, int raster_group,
                    int most_clusters) {
  using TileName = std::tuple<uint32_t, uint32_t, uint32_t>;
  const Schedule schedule = make_schedule(tiles, cluster, splits, adjoin, raster_group, most_clusters);
  std::map<TileName, std::vector<int>> visits;
  std::map<uint32_t, TileName> tile_of_counter;
  for (uint32_t block = 0; block < schedule.clusters * cluster.ctas(); ++block) {
    const CtaRank rank = rank_of(schedule, block);
    for (uint32_t unit = rank.cluster; unit < schedule.units; unit += schedule.clusters) {
      const WorkTile work = locate(schedule, unit, rank);
      const WorkTile corner = locate(schedule, unit, {rank.cluster, 0, 0});
      expect(work.tile_row == corner.tile_row + rank.row && work.tile_column == corner.tile_column + rank.column &&
                 work.first_k_tile == corner.first_k_tile && work.k_tiles == corner.k_tiles && work.k_tiles > 0,
             "the blocks of a patch do not share operands");
      const TileName name{work.matrix, work.tile_row, work.tile_column};
      expect(tile_of_counter.try_emplace(work.tile, name).first->second == name, "two tiles share a counter");
      expect(work.tile < tiles.units(cluster, 1) * cluster.ctas(), "a counter is out of range");
      expect(!adjoin || work.split == unit % splits, "a part is not its rank in the cluster");
      if (work.tile_row >= tiles.rows || work.tile_column >= tiles.columns) continue;
      std::vector<int>& k_tiles = visits.try_emplace(name, tiles.k_tiles).first->second;
      for (uint32_t i = 0; i < work.k_tiles; ++i) ++k_tiles.at(work.first_k_tile + i);
    }
  }
  expect(std::ssize(visits) == tiles.matrices * tiles.rows * tiles.columns, "tiles missing", tiles.rows, tiles.columns);
  for (const auto& [name, k_tiles] : visits)
    expect(k_tiles == std::vector(tiles.k_tiles, 1), "a step is not taken once");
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
          check_schedule({2, rows, columns, 7}, cluster, splits, false, 16, 66);
          check_schedule({1, rows, columns, 20}, cluster, splits, true, 5, 7);
          check_schedule({3, rows, columns, 9}, cluster, splits, false, 1, 30);
        }
      }
    }
  }
}
