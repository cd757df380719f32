// Proves that a schedule gives every step of every tile to exactly one block, and that its divisions are exact.
#include <map>
#include <tuple>
#include <vector>

#include "expect.h"
#include "kernels/scheduler/work.h"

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

void check_schedule(const TileCounts& tiles, Patch patch, int parts, bool adjoin, int band, int most_clusters) {
  using TileName = std::tuple<uint32_t, uint32_t, uint32_t>;
  const Schedule schedule = make_schedule(tiles, patch, parts, adjoin, band, most_clusters);
  std::map<TileName, std::vector<int>> visits;
  std::map<uint32_t, TileName> tile_of_counter;
  for (uint32_t block = 0; block < schedule.clusters * patch.blocks(); ++block) {
    const Seat seat = seat_of(schedule, block);
    for (uint32_t unit = seat.cluster; unit < schedule.units; unit += schedule.clusters) {
      const Work work = locate(schedule, unit, seat);
      const Work corner = locate(schedule, unit, {seat.cluster, 0, 0});
      expect(work.tile_row == corner.tile_row + seat.row && work.tile_column == corner.tile_column + seat.column &&
                 work.first_step == corner.first_step && work.steps == corner.steps && work.steps > 0,
             "the blocks of a patch do not share operands");
      const TileName name{work.matrix, work.tile_row, work.tile_column};
      expect(tile_of_counter.try_emplace(work.tile, name).first->second == name, "two tiles share a counter");
      expect(work.tile < tiles.units(patch, 1) * patch.blocks(), "a counter is out of range");
      expect(!adjoin || work.part == unit % parts, "a part is not its rank in the cluster");
      if (work.tile_row >= tiles.rows || work.tile_column >= tiles.columns) continue;
      std::vector<int>& steps = visits.try_emplace(name, tiles.steps).first->second;
      for (uint32_t i = 0; i < work.steps; ++i) ++steps.at(work.first_step + i);
    }
  }
  expect(std::ssize(visits) == tiles.matrices * tiles.rows * tiles.columns, "tiles missing", tiles.rows, tiles.columns);
  for (const auto& [name, steps] : visits) expect(steps == std::vector(tiles.steps, 1), "a step is not taken once");
}

}  // namespace

int main() {
  for (uint32_t value = 1; value < 5000; ++value) check_divisor(value);
  for (const uint32_t value : {65535U, 65537U, (1U << 30) + 1, (1U << 31) - 1}) check_divisor(value);
  for (const int rows : {1, 2, 7, 16, 17, 35}) {
    for (const int columns : {1, 3, 10}) {
      for (const Patch patch : {Patch{1, 1}, Patch{2, 1}, Patch{1, 2}, Patch{3, 2}, Patch{1, 8}}) {
        for (const int parts : {1, 3, 7}) {
          check_schedule({2, rows, columns, 7}, patch, parts, false, 16, 66);
          check_schedule({1, rows, columns, 20}, patch, parts, true, 5, 7);
          check_schedule({3, rows, columns, 9}, patch, parts, false, 1, 30);
        }
      }
    }
  }
}
