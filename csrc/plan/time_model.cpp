#include "plan/time_model.h"

namespace tgemm {

double modelled_time(const Problem& problem, const Plan& plan, const DeviceFacts& device) {
  const Tile& tile = plan.kernel.tile;
  const TileCounts tiles = count_tiles(plan.kernel, problem.matrices, problem.m, problem.n, problem.k);
  const int cluster = plan.kernel.split == SplitMode::cluster ? plan.parts : plan.patch.blocks();
  const int64_t blocks = tiles.units(plan.patch, plan.parts) * plan.patch.blocks();
  const auto waves = static_cast<double>(ceil_div(blocks, device.resident_clusters[cluster] * cluster));
  const double step = std::max(tile.m * tile.n / 32.0, (lesser<int64_t>(tile.m, problem.m) + tile.n) * 2.8) / 1500 *
                      (plan.patch.blocks() == 1 ? 1.02 : 1);
  return waves * (ceil_div(tiles.steps, plan.parts) * step + 1) + (plan.parts > 1 ? 2 + plan.parts * 0.02 : 0);
}

}  // namespace tgemm
