// How long a plan takes, by its kernel's model. A dense product may first repack an operand. A grouped one is the mean
// of dense products, each with groups of one likely size.
#include <cmath>

#include "core/cost_model.h"
#include "core/kernel_kinds.h"

namespace tgemm {
namespace {

// The mean of each fifth of a normal distribution.
constexpr std::array kDeviations{-1.4, -0.53, 0.0, 0.53, 1.4};

// How unevenly a trained router loads its experts, beside chance: the deviation of the logarithm of their rows.
constexpr double kSkew = 0.45;

// What an SM's warps gather, as measured on Hopper.
constexpr double kGatheredBytesPerCycle = 15;

// All groups have `tiles` tiles, in each of which the kernel multiplies `rows` rows.
double with_tiles_of(Problem dense, Plan plan, int64_t tiles, int rows, const DeviceFacts& device,
                     std::span<const double> costs) {
  Tile& tile = plan.kernel.tile;
  if (!plan.kernel.swapped)
    tile.warps_m = static_cast<uint8_t>(max(min<int>(tile.warps_m, kWarpgroupWarps), tile.warps_m * rows / tile.m));
  tile.m = static_cast<int16_t>(rows);
  dense.m = min(dense.m, tiles * rows);
  if (ceil_div(dense.m, rows) < tiles) dense.m = (tiles - 1) * rows + 1;
  return plan.kind->microseconds(dense, plan, device, costs);
}

// Only of the bytes that some other plan would read where they lie.
double repacking(const Problem& problem, const Plan& plan, const DeviceFacts& device) {
  constexpr double kLaunch = 1.5;
  constexpr double kBandwidthShare = 0.45;
  const auto spared_by = [&](Family family) {
    const std::optional<Contender>& contender = problem.contender(family);
    return contender ? real(contender->spared_bytes) : 0;
  };
  const bool is_own = plan.kernel.family == problem.family;
  double bytes =
      std::max({0.0, spared_by(Family::thin), spared_by(Family::sm90)}) - (is_own ? 0 : spared_by(plan.kernel.family));
  if (is_own && plan.kernel.b.major != problem.b.major)
    bytes += real(problem.matrices) * real(problem.n) * real(problem.k) * bytes_of(problem.b.type);
  return bytes > 0 ? kLaunch + 2 * bytes / (kBandwidthShare * device.bytes_per_microsecond) : 0;
}

}  // namespace

double microseconds_of(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                       std::span<const double> costs) {
  if (!problem.grouped) return plan.kind->microseconds(problem, plan, device, costs) + repacking(problem, plan, device);
  const auto all_rows = static_cast<double>(problem.m);
  const auto matrices = static_cast<double>(problem.matrices);
  const double groups = problem.by_row ? all_rows : std::round(matrices * (1 - std::pow(1 - 1 / matrices, all_rows)));
  const double mean = all_rows / groups;
  const double spread = std::sqrt((1 - 1 / groups) * (1 - 1 / mean) * (kSkew * kSkew + 1 / mean));
  const int step = plan.kernel.row_step;
  Problem dense = problem;
  dense.matrices = static_cast<int64_t>(groups);
  double total = 0;
  for (const double deviation : kDeviations) {
    dense.m = max<int64_t>(1, std::llround(mean * std::exp(spread * (deviation - spread / 2))));
    // As GroupWindow shares the rows.
    const int64_t tiles = ceil_div(dense.m, plan.kernel.tile.m);
    const auto rows = static_cast<int>(round_up(ceil_div(dense.m, tiles), step));
    const auto last_rows = static_cast<int>(round_up(dense.m - (tiles - 1) * rows, step));
    const double full = with_tiles_of(dense, plan, tiles, rows, device, costs);
    const double last = last_rows == rows ? full : with_tiles_of(dense, plan, tiles, last_rows, device, costs);
    total += full + (last - full) / static_cast<double>(tiles);
  }
  const double gathered =
      all_rows * real(problem.k) * bytes_of(problem.a.type) * real(ceil_div(problem.n, plan.kernel.tile.n));
  const double gathering = gathered / kGatheredBytesPerCycle / device.multiprocessors() / device.cycles_per_microsecond;
  return soft_max(
      2, {total / kDeviations.size(), plan.kernel.a.gathered && plan.kernel.family == Family::sm90 ? gathering : 0});
}

}  // namespace tgemm
