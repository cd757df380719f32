// How long the thin kernel takes. Its tiles run in no waves and share no stage, so it has no use for CostModel.
#include "core/cost_model.h"

#include "kernels/thin/costs.h"
#include "kernels/thin/host.h"

namespace tgemm::thin {
namespace {

class Model {
 public:
  Model(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs)
      : problem_(problem),
        kernel_(plan.kernel),
        tile_(kernel_.tile),
        teams_(kernel_),
        device_(device),
        costs_(costs_from<ThinCosts>(costs)),
        tiles_(count_tiles(plan, problem)),
        raster_tiles_(waves_of(plan, tiles_, device).raster_tiles),
        splits_(plan.splits),
        ctas_per_sm_(real(ceil_div(ceil_div(tiles_.units({}, splits_), teams_.count), device.multiprocessors()))),
        steps_(ceil_div(ceil_div(problem.k, splits_), tile_.slices * tile_.k)) {}

  double microseconds() const {
    const double on_an_sm = soft_max(2, {issue_cycles(), l1_cycles(), l2_cycles(), latency_cycles()});
    const double reduction = splits_ > 1 ? costs_.reduce_launch + costs_.reduce_per_split * splits_ : 0;
    return costs_.launch + soft_max(2, {loaded_microseconds(on_an_sm, device_), device_memory()}) + reduction;
  }

 private:
  static constexpr double kWarps = kThinThreads / kWarpThreads;  // NOLINT(bugprone-integer-division): it is exact

  double loads_of(const OperandSpec& operand, int rows) const {
    return 1.0 * rows * operand.bytes(tile_.k) / operand.copy_bytes;
  }

  double issue_cycles() const {
    const double widened = bits_of(kernel_.a.type) < 32 ? (tile_.m + tile_.n) * tile_.k : 0;
    const double loads = loads_of(kernel_.a, tile_.m) + loads_of(kernel_.b, tile_.n);
    const double step = tile_.m * tile_.n * tile_.k + widened + costs_.per_load * loads;
    const double ending = costs_.per_thread + costs_.per_shuffle * std::log2(teams_.lanes()) * tile_.m * tile_.n +
                          costs_.per_quad * ceil_div(tile_.m, tile_.slices);
    return ctas_per_sm_ * kWarps / kWarpgroupWarps * (real(steps_) * step + ending);
  }

  // The bytes of b that neighbouring lanes read in one piece.
  double run_bytes() const {
    return teams_.slices_adjoin ? teams_.lanes() * kernel_.b.bytes(tile_.k)
                                : columns_of_warp() * kernel_.b.bytes(kQuad);
  }

  // A warp's teams take tiles down a raster group first, and then across.
  double teams_of_warp() const { return 1.0 * kWarpThreads / teams_.lanes(); }
  double rows_of_warp() const { return min(teams_of_warp(), real(min(tiles_.rows, raster_tiles_))); }
  double columns_of_warp() const { return min(teams_of_warp() / rows_of_warp(), real(tiles_.columns)); }

  // The cache lines that one warp's loads meet in a step. Teams in a row of tiles share a, and those in a column b.
  double lines_of_step() const {
    const auto lines = [](double bytes) { return max(1.0, bytes / kCacheLine); };
    const double b_bytes = kWarpThreads / rows_of_warp() * kernel_.b.bytes(teams_.slices_adjoin ? tile_.k : kQuad);
    const double b_lines = b_bytes / run_bytes() * lines(run_bytes());
    const double a_pitch = kernel_.a.bytes(tile_.k) * (kernel_.a.major == Major::k ? 1 : real(problem_.m));
    const double a_lines = teams_of_warp() / columns_of_warp() * lines(teams_.lanes() * min(a_pitch, 1.0 * kCacheLine));
    const auto inside = [](int own, int64_t size) { return static_cast<int>(min<int64_t>(own, size)); };
    return loads_of(kernel_.a, inside(tile_.m, problem_.m)) * a_lines +
           loads_of(kernel_.b, inside(tile_.n, problem_.n)) * b_lines;
  }

  double l1_cycles() const {
    const double stores = costs_.per_stored_line * tile_.m * teams_of_warp() / columns_of_warp();
    return ctas_per_sm_ * kWarps * (real(steps_) * lines_of_step() * costs_.per_line + stores);
  }

  double bytes_of_rows(int64_t rows) const {
    return real(problem_.matrices) * real(rows) * real(problem_.k) * bytes_of(kernel_.a.type);
  }

  // Each row of tiles reads b again. The teams of a CTA share a.
  double l2_cycles() const {
    constexpr double kSector = 32;
    const double b = bytes_of_rows(problem_.n) * real(tiles_.rows) * max(1.0, kSector / run_bytes()) / rows_of_warp();
    const double a = bytes_of_rows(problem_.m) * real(ceil_div(tiles_.columns, teams_.count));
    return (a + b) / device_.multiprocessors() / costs_.l2_bytes_per_sm_cycle;
  }

  // A thread waits once for each group of steps, once for each step that is left over, and for each quad it finishes.
  double latency_cycles() const {
    const int at_once = thin_steps_at_once(kernel_);
    const int64_t waits = steps_ / at_once + steps_ % at_once;
    const double of_loads = costs_.latency_per_load * loads_of(kernel_.a, tile_.m) * real(steps_);
    const double ending = costs_.latency_per_quad * ceil_div(min<int64_t>(tile_.m, problem_.m), tile_.slices);
    return std::ceil(ctas_per_sm_ / resident_ctas(kernel_)) * (real(waits) * costs_.latency + of_loads + ending);
  }

  double device_memory() const {
    const double out = real(problem_.matrices) * real(problem_.m) * real(problem_.n) * bytes_of(problem_.epilogue.out);
    const double in_runs = bytes_of_rows(problem_.n) * (1 + costs_.lost_bytes_per_run / run_bytes());
    return (bytes_of_rows(problem_.m) + in_runs + out) / (costs_.bandwidth_share * device_.bytes_per_microsecond);
  }

  const Problem& problem_;
  const GemmSpec& kernel_;
  const Tile& tile_;
  Teams teams_;
  const DeviceFacts& device_;
  ThinCosts costs_;
  TileCounts tiles_;
  int64_t raster_tiles_;
  int splits_;
  double ctas_per_sm_;
  int64_t steps_;  // of one thread
};

}  // namespace

double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                    std::span<const double> costs) {
  return Model(problem, plan, device, costs).microseconds();
}

}  // namespace tgemm::thin
