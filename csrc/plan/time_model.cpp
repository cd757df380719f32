// A product is bound by its busiest SM, by device memory or by the power limit. The constants are a least-squares fit
// to timings on an H100 SXM (docs/performance.md).
#include "plan/time_model.h"

#include <cmath>
#include <initializer_list>

#include "plan/reuse.h"

namespace tgemm {
namespace {

constexpr double kCyclesPerMicrosecond = 1690;  // fit:clock

// Cycles of one step.
constexpr double kIssue = 107;                // fit:step0
constexpr double kIssuePerColumn = 1.54;      // fit:stepn
constexpr double kPromotion = 18;             // fit:prom0
constexpr double kPromotionPerColumn = 1.82;  // fit:promn
constexpr double kLoadLatency = 1160;         // fit:lat
constexpr double kLoadPerRow = 1.92;          // fit:ingest

// Cycles of one tile's epilogue, then of each of its elements.
constexpr double kEpilogue = 888;              // fit:epi0
constexpr double kPerOutByte = 0.0433;         // fit:epib
constexpr double kPerActivation = 0.0727;      // fit:epia
constexpr double kPerTerm = 0.00178;           // fit:epit
constexpr double kLoneWarpgroupFactor = 3.37;  // fit:pp
constexpr double kWithoutTmaFactor = 3;

// Device memory. Bytes that several clusters read cost more, and so do SMs with unequal shares.
constexpr double kBytesPerMicrosecond = 2.85e6;  // fit:dram
constexpr double kSharedStreamCost = 0.3;        // fit:smulti
constexpr double kSharedCost = 0.556;            // fit:multi
constexpr double kOutByteWeight = 0.631;         // fit:outw
constexpr double kUnevenCost = 0.018;            // fit:uneven

// Energy, as the cycles of one SM that the power limit allows for it.
constexpr double kEnergyOfMath = 0.434;        // fit:e_math
constexpr double kEnergyOfSharedRead = 0.518;  // fit:e_smem
constexpr double kEnergyOfL2Read = 0.0168;     // fit:e_l2

// Microseconds that nothing overlaps.
constexpr double kLaunch = 3;
constexpr double kFirstStagePerRow = 0.00324;             // fit:fill
constexpr double kPatchSync = 0.544;                      // fit:clus
constexpr double kClusterMeeting = 0.663;                 // fit:c0
constexpr double kClusterMeetingPerElement = 0.000287;    // fit:c1
constexpr double kReduceLaunch = 0.945;                   // fit:b0
constexpr double kReducePerPart = 0.0287;                 // fit:bp
constexpr double kWorkspaceBytesPerMicrosecond = 2.72e6;  // fit:b1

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
    return soft_max(2, {busiest_sm(), device_memory(), power_limit()}) + kLaunch + kFirstStagePerRow * loaded_rows() +
           (plan_.patch.blocks() > 1 ? kPatchSync : 0) + meeting_of_parts();
  }

 private:
  bool in_cluster() const { return plan_.kernel.split == SplitMode::cluster; }
  double rows() const { return real(lesser<int64_t>(tile_.m, problem_.m)); }
  double loaded_rows() const { return rows() + real(lesser<int64_t>(tile_.n, problem_.n)); }
  double row_bytes() const { return real(problem_.k) * bytes_of(problem_.a); }
  double products() const { return real(problem_.matrices) * real(problem_.m) * real(problem_.n); }
  double out_bytes_per_product() const { return bits_of(problem_.epilogue.out) / 8.0 / problem_.epilogue.halves(); }

  // Of one step. Each wgmma reads its 64 rows of a and all of b, a row a cycle.
  double math_cycles() const { return tile_.m * tile_.n / 32.0; }
  double shared_read_cycles() const { return 1.0 * tile_.m / kWgmmaRows * (kWgmmaRows + tile_.n); }

  double step_cycles() const {
    const double one_block = std::max(2 * tile_.n, kWgmmaRows + tile_.n);
    const double warpgroup = plan_.kernel.promote
                                 ? tile_.blocks() * (one_block + kPromotion + kPromotionPerColumn * tile_.n)
                                 : kIssue + kIssuePerColumn * tile_.n;
    const double latency = kLoadLatency / (Sm90Memory(plan_.kernel).stages - 1);
    return soft_max(3,
                    {std::max(math_cycles(), shared_read_cycles()), warpgroup, latency, kLoadPerRow * loaded_rows()});
  }

  double epilogue_cycles_per_element() const {
    if (in_cluster()) return 0;
    if (plan_.parts > 1) return kPerOutByte * bytes_of(problem_.epilogue.accumulator);
    const EpilogueSpec& epilogue = problem_.epilogue;
    const double activation = epilogue.activation > Activation::relu ? kPerActivation / epilogue.halves() : 0;
    const double arithmetic = activation + kPerTerm * (epilogue.row_terms() + epilogue.column_terms());
    return kPerOutByte *
               (out_bytes_per_product() * (plan_.kernel.tma_store ? 1 : kWithoutTmaFactor) + bytes_of(epilogue.c)) +
           arithmetic * (tile_.warpgroups == 1 ? kLoneWarpgroupFactor : 1);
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
      const double others = 1 - 1 / real(reuse.readers);
      return real(rows) * (1 + others * (reuse.streamed ? kSharedStreamCost : kSharedCost));
    };
    const double read =
        real(problem_.matrices) * (cost(problem_.m, reuse_.a) + cost(problem_.n, reuse_.b)) * row_bytes();
    // SMs reach memory in twos.
    const double twos = multiprocessors_ / 2;
    const double uneven = std::ceil(blocks_ / twos) * twos / blocks_ - 1;
    return (read + kOutByteWeight * products() * out_bytes_per_product()) / kBytesPerMicrosecond *
           (1 + kUnevenCost * uneven);
  }

  double power_limit() const {
    const double step = kEnergyOfMath * math_cycles() * rows() / tile_.m + kEnergyOfSharedRead * shared_read_cycles();
    const double l2_rows =
        real(problem_.matrices) * (real(problem_.m * reuse_.a.readers) + real(problem_.n * reuse_.b.readers));
    const double energy = blocks_ * steps_ * step + kEnergyOfL2Read * l2_rows * row_bytes() / kStepBytes;
    return energy / multiprocessors_ / kCyclesPerMicrosecond;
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
