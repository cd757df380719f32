#include "core/waves.h"

#include "core/call.h"
#include "core/messages.h"

namespace tgemm {
namespace {

// Rows of the output in one raster group: what the CTAs of a wave cover is then about square.
constexpr int kRasterRows = 2048;

// Up to this K the output's stores weigh more than the operands, and groups of half the height are quicker.
constexpr int kShortK = 1024;

// More readers than this, or readers after more waves, drift too far apart to find a streamed byte still in L2.
constexpr int kFewReaders = 6;
constexpr int kFewWaves = 3;

}  // namespace

Waves waves_of(const Plan& plan, const TileCounts& tiles, const DeviceFacts& device) {
  const bool in_cluster = plan.kernel.split_mode == SplitMode::cluster;
  const int64_t units = tiles.units(plan.cluster, in_cluster ? 1 : plan.splits);
  const int64_t resident = device.resident_clusters.at(in_cluster ? plan.splits : plan.cluster.ctas());
  const int64_t count = ceil_div(units, resident);
  const int64_t tail_units = plan.tail_splits > 1 ? units % resident : 0;
  const auto read_by = [&](int64_t readers) {
    return OperandReuse{readers, readers <= (count <= kFewWaves ? kFewReaders : 1)};
  };
  const OperandReuse a = read_by(tiles.unit_columns(plan.cluster));
  const OperandReuse b = read_by(tiles.unit_rows(plan.cluster));

  // Neighbours in a raster group read the same tile of b, and memory serves neighbours best. Where a is the larger
  // operand and a row of tiles is short, groups of one row make the readers of a the neighbours instead.
  const Tile tile = plan.tile();
  const int64_t width = tiles.columns * tile.n;
  const bool short_rows = a.readers <= kFewReaders || (plan.cluster.ctas() == 1 && width <= kRasterRows);
  const bool tall = short_rows && tiles.rows * tile.m > width;
  const bool short_k = count > 1 && tiles.k_tiles * plan.kernel.k_tile() <= kShortK;
  const int raster_tiles = short_k ? round_up(kRasterRows / 2 / tile.m, 2) : kRasterRows / tile.m;
  return {count, tail_units, ceil_div(tail_units * plan.tail_splits, resident), a, b, tall ? 1 : raster_tiles};
}

Schedule grouped_schedule_of(const Plan& plan, const TileCounts& tiles, int64_t rows) {
  const int64_t raster_tiles = kRasterRows / plan.kernel.tile.m;
  Schedule schedule =
      make_schedule({1, raster_tiles, tiles.columns, tiles.k_tiles}, rows, plan.cluster, {}, raster_tiles);
  // Each group, and the rows past the last, can end in a tile that is not full.
  const int64_t units = min(rows, tiles.rows + tiles.matrices) * tiles.columns;
  if (units > kMaxIndex / kMaxCluster)
    fail("the groups can make ", units, " tiles, expected at most ", kMaxIndex / kMaxCluster);
  schedule.units = schedule.whole_units = schedule.clusters = static_cast<uint32_t>(units);
  return schedule;
}

Schedule schedule_of(const Plan& plan, const TileCounts& tiles, int64_t rows, const DeviceFacts& device) {
  const Waves waves = waves_of(plan, tiles, device);
  const Splitting splitting =
      plan.splits > 1
          ? Splitting{tiles.units(plan.cluster, 1), plan.splits, plan.kernel.split_mode == SplitMode::cluster}
          : Splitting{waves.tail_units, waves.tail_units > 0 ? plan.tail_splits : 1};
  Schedule schedule = make_schedule(tiles, rows, plan.cluster, splitting, waves.raster_tiles);
  schedule.tile_rows = plan.tile().m;
  return schedule;
}

}  // namespace tgemm
