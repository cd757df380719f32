#include "core/reuse.h"

namespace tgemm {
namespace {

// Rows of the output in one raster group: what the blocks of a wave cover is then about square.
constexpr int kRasterRows = 2048;

// More readers than this, or readers in later waves, drift too far apart to find a streamed byte still in L2.
constexpr int kFewReaders = 6;

}  // namespace

Reuse reuse_of(const Plan& plan, const TileCounts& tiles, const DeviceFacts& device) {
  const int64_t units = tiles.units(plan.cluster, plan.splits);
  const int64_t waves = plan.kernel.split_mode == SplitMode::cluster
                            ? ceil_div(units / plan.splits, device.resident_clusters.at(plan.splits))
                            : ceil_div(units, device.resident_clusters.at(plan.cluster.ctas()));
  const auto read_by = [&](int64_t readers) {
    return OperandReuse{readers, readers <= (waves == 1 ? kFewReaders : 1)};
  };
  const OperandReuse a = read_by(tiles.unit_columns(plan.cluster));
  const OperandReuse b = read_by(tiles.unit_rows(plan.cluster));

  // Neighbours in a raster group read the same tile of b, and memory serves neighbours best. Where a is the larger
  // operand and a row of tiles is short, raster groups of one row make its readers the neighbours. A cluster has its
  // own neighbours.
  const Tile& tile = plan.kernel.tile;
  const int64_t width = tiles.columns * tile.n;
  const bool short_rows = a.readers <= kFewReaders || (plan.cluster.ctas() == 1 && width <= kRasterRows);
  const bool tall = short_rows && tiles.rows * tile.m > width;
  return {a, b, tall ? 1 : kRasterRows / tile.m, waves};
}

}  // namespace tgemm
