// A product is bound by its busiest SM or by device memory. The constants are a least-squares fit
// to timings on an H100 SXM (docs/performance.md).
#include "plan/time_model.h"

#include <cmath>
#include <initializer_list>

#include "plan/reuse.h"

namespace tgemm {
namespace {

constexpr double kCyclesPerMicrosecond = 1590;

// Cycles of one step.
constexpr double kIssue = 111;
constexpr double kIssuePerColumn = 0.993;
constexpr double kPromotion = 84.4;
constexpr double kPromotionPerColumn = 1.19;
constexpr double kLoadLatency = 847;
constexpr double kLoadPerRow = 1.93;
constexpr double kSharedReadPower = 0.01;  // not fitted: of two equal tiles, the one that reads less runs cooler

// Cycles of one tile's epilogue, then of each of its elements.
constexpr double kEpilogue = 680;
constexpr double kPerOutByte = 0.0246;
constexpr double kPerActivation = 0.0767;
constexpr double kLoneWarpgroupFactor = 2.96;
constexpr double kWithoutTmaFactor = 3;  // an estimate, not fitted

// Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
constexpr double kBytesPerMicrosecond = 2.97e6;
constexpr double kSharedCost = 0.457;
constexpr double kOutByteWeight = 0.966;
constexpr double kUnevenCost = 0.0304;

// Microseconds that nothing overlaps.
constexpr double kLaunch = 3;
constexpr double kFirstStagePerRow = 0.00336;
constexpr double kPatchSync = 0.812;
constexpr double kClusterMeeting = 0.557;
constexpr double kClusterMeetingPerElement = 0.000373;
constexpr double kReduceLaunch = 1.29;
constexpr double kReducePerPart = 0.0164;
constexpr double kWorkspaceBytesPerMicrosecond = 2.58e6;

// A maximum that grows as the others come near it: the norm of order 2^doublings.
double soft_max(int doublings, std::initializer_list<double> values) {
  double sum = 0;
  for (double value : values) {
    for (int i = 0; i < doublings; ++i) value *= value;
    sum += value;
  }
  for (int i = 0; i < doublings; ++i) sum = std::sqrt(sum);
  return sum;
}

double real(int64_t count) { return static_cast<double>(count); }

class Model {
 public:
  Model(const Problem& problem, const Plan& plan, const DeviceFacts& device)
      : problem_(problem), plan_(plan), tile_(plan.kernel.tile), multiprocessors_(device.resident_clusters[1]) {
    const TileCounts tiles = count_tiles(plan.kernel, problem.matrices, problem.m, problem.n, problem.k);
    reuse_ = reuse_of(plan, tiles, device);
    blocks_ = real(tiles.units(plan.patch, plan.parts)) * plan.patch.blocks();
    steps_ = real(ceil_div(tiles.steps, plan.parts));
  }

  double time() const {
    return soft_max(2, {busiest_sm(), device_memory()}) + kLaunch + kFirstStagePerRow * loaded_rows() +
           (plan_.patch.blocks() > 1 ? kPatchSync : 0) + meeting_of_parts();
  }

 private:
  bool in_cluster() const { return plan_.kernel.split == SplitMode::cluster; }
  double rows() const { return real(lesser<int64_t>(tile_.m, problem_.m)); }
  double columns() const { return real(lesser<int64_t>(tile_.n, problem_.n)); }
  double loaded_rows() const { return rows() + columns(); }

  double products() const { return real(problem_.matrices) * real(problem_.m) * real(problem_.n); }
  double out_bytes_per_product() const { return bits_of(problem_.epilogue.out) / 8.0 / problem_.epilogue.halves(); }

  double step_cycles() const {
    const double math = tile_.m * tile_.n / 32.0;
    // Each wgmma reads its 64 rows of a and all of b, a row a cycle.
    const double shared_reads = 1.0 * tile_.m / kWgmmaRows * (kWgmmaRows + tile_.n);
    const double one_block = std::max(2 * tile_.n, kWgmmaRows + tile_.n);
    const double warpgroup = plan_.kernel.promote
                                 ? tile_.blocks() * (one_block + kPromotion + kPromotionPerColumn * tile_.n)
                                 : kIssue + kIssuePerColumn * tile_.n;
    const double latency = kLoadLatency / (Sm90Memory(plan_.kernel).stages - 1);

    return soft_max(3, {std::max(math, shared_reads), warpgroup, latency, kLoadPerRow * loaded_rows()}) +
           kSharedReadPower * shared_reads;
  }

  double epilogue_cycles_per_element() const {
    if (in_cluster()) return 0;
    if (plan_.parts > 1) return kPerOutByte * bytes_of(problem_.epilogue.accumulator);
    const EpilogueSpec& epilogue = problem_.epilogue;
    const double activation = epilogue.activation > Activation::relu ? kPerActivation / epilogue.halves() : 0;

    return kPerOutByte *
               (out_bytes_per_product() * (plan_.kernel.tma_store ? 1 : kWithoutTmaFactor) + bytes_of(epilogue.c)) +
           activation * (tile_.warpgroups == 1 ? kLoneWarpgroupFactor : 1);
  }

  double busiest_sm() const {
    const double mainloop = steps_ * step_cycles();
    const double whole =
        mainloop + kEpilogue + std::max<double>(rows(), kWgmmaRows) * tile_.n * epilogue_cycles_per_element();
    const double each_further = tile_.teams == 2 ? soft_max(3, {mainloop, whole / 2}) : whole;
    return (whole + real(reuse_.waves - 1) * each_further) / kCyclesPerMicrosecond;
  }

  double device_memory() const {
    const auto cost = [](int64_t rows, const OperandReuse& reuse) {
      return real(rows) * (1 + (reuse.streamed ? 0 : kSharedCost * (1 - 1 / real(reuse.readers))));
    };
    const double read = real(problem_.matrices) * (cost(problem_.m, reuse_.a) + cost(problem_.n, reuse_.b)) *
                        real(problem_.k) * bytes_of(problem_.a);
    // SMs reach memory in twos.
    const double twos = multiprocessors_ / 2;
    const double uneven = std::ceil(blocks_ / twos) * twos / blocks_ - 1;
    return (read + kOutByteWeight * products() * out_bytes_per_product()) / kBytesPerMicrosecond *
           (1 + kUnevenCost * uneven);
  }

  double meeting_of_parts() const {
    if (plan_.parts == 1) return 0;
    if (in_cluster()) return kClusterMeeting + kClusterMeetingPerElement * rows() * tile_.n * real(reuse_.waves);
    const double part_bytes = products() * bytes_of(problem_.epilogue.accumulator);
    return kReduceLaunch + plan_.parts * (kReducePerPart + part_bytes / kWorkspaceBytesPerMicrosecond);
  }

  const Problem& problem_;
  const Plan& plan_;
  Tile tile_;
  double multiprocessors_;
  Reuse reuse_{};
  double blocks_ = 0;  // one for each part of each tile
  double steps_ = 0;   // of each
};

}  // namespace

double modelled_time(const Problem& problem, const Plan& plan, const DeviceFacts& device) {
  return Model(problem, plan, device).time();
}

}  // namespace tgemm
