#include "plan/reuse.h"

namespace tgemm {
namespace {

// Rows of the output in one band: what the blocks of a wave cover is then about square.
constexpr int kBandRows = 2048;

// More readers than this, or readers in later waves, drift too far apart to find a streamed byte still in L2.
constexpr int kFewReaders = 6;

}  // namespace

Reuse reuse_of(const Plan& plan, const TileCounts& tiles, const DeviceFacts& device) {
  const int64_t units = tiles.units(plan.patch, plan.parts);
  const int64_t waves = plan.kernel.split == SplitMode::cluster
                            ? ceil_div(units / plan.parts, device.resident_clusters.at(plan.parts))
                            : ceil_div(units, device.resident_clusters.at(plan.patch.blocks()));
  const auto read_by = [&](int64_t readers) {
    return OperandReuse{readers, readers <= (waves == 1 ? kFewReaders : 1)};
  };
  const OperandReuse a = read_by(tiles.unit_columns(plan.patch));
  const OperandReuse b = read_by(tiles.unit_rows(plan.patch));

  // Neighbours in a band read the same tile of b, and memory serves neighbours best. Where a is the larger operand
  // and a row of tiles is short, bands of one row make its readers the neighbours. A patch has its own neighbours.
  const Tile& tile = plan.kernel.tile;
  const int64_t width = tiles.columns * tile.n;
  const bool short_rows = a.readers <= kFewReaders || (plan.patch.blocks() == 1 && width <= kBandRows);
  const bool tall = short_rows && tiles.rows * tile.m > width;
  return {a, b, tall ? 1 : kBandRows / tile.m, waves};
}

}  // namespace tgemm
