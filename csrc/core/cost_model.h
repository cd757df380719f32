// What the kernels' models of time share. A product is bound by its busiest SM, device memory or L2
// (docs/architecture.md). Each kind of kernel says how long its SMs take, and has its own value of every constant.
#pragma once

#include <cmath>
#include <cstring>
#include <span>

#include "core/messages.h"
#include "core/waves.h"

namespace tgemm {

// A maximum that grows as the others come near it: the norm of order 2^doublings.
inline double soft_max(int doublings, std::initializer_list<double> values) {
  double sum = 0;
  for (double value : values) {
    for (int i = 0; i < doublings; ++i) value *= value;
    sum += value;
  }
  for (int i = 0; i < doublings; ++i) sum = std::sqrt(sum);
  return sum;
}

// Rises from 0 towards 1.
inline double saturating(double value, double half_way) { return value / (value + half_way); }

inline double real(int64_t count) { return static_cast<double>(count); }

// Under load an H100 holds four fifths of its highest clock.
inline double loaded_microseconds(double cycles, const DeviceFacts& device) {
  return cycles / (0.803 * device.cycles_per_microsecond);
}

// A kind's own constants, unless `values` has others.
template <class Costs>
Costs costs_from(std::span<const double> values, Costs costs = {}) {
  constexpr size_t kCount = sizeof(Costs) / sizeof(double);
  if (values.empty()) return costs;
  if (values.size() != kCount) fail("costs has ", values.size(), " values, expected ", kCount);
  std::memcpy(static_cast<void*>(&costs), values.data(), sizeof(Costs));
  return costs;
}

template <class Costs>
class CostModel {
 public:
  CostModel(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs,
            const Costs& own = {})
      : problem_(problem),
        plan_(plan),
        kernel_(plan.kernel),
        tile_(plan.tile()),
        device_(device),
        costs_(costs_from(costs, own)) {
    const TileCounts tiles = count_tiles(plan, problem);
    waves_ = waves_of(plan, tiles, device);
    ctas_ = real(tiles.units(plan.cluster, plan.splits)) * plan.cluster.ctas();
    k_tiles_ = real(ceil_div(tiles.k_tiles, plan.splits));
    tail_k_tiles_ = real(ceil_div(tiles.k_tiles, plan.tail_splits));
    // A ragged last tile loads only the rows that exist, but a group's tiles load whole boxes.
    l2_rows_ = weighed_l2_rows(kernel_.grouped ? rows() : real(problem.m) / real(tiles.rows));
  }

 protected:
  // `wave` and `tail_round` are an SM's cycles for a wave of whole units and for one split of a leftover tile, and
  // `whole_gpu` the microseconds that the shared limits allow. A last wave of few CTAs leaves memory idle, so it has
  // a bound of its own.
  double in_waves(double wave, double tail_round, double whole_gpu) const {
    const double earlier = real(waves_.count - 1);
    const double in_earlier = min(1.0, earlier * device_.multiprocessors() / ctas_);
    const double last = has_tail() ? tail_round * real(waves_.tail_rounds) : wave;
    const double of_last = whole_gpu * (1 - in_earlier) * (has_tail() ? costs_.tail_sharing_factor : 1);
    return soft_max(3, {microseconds_of(wave * earlier), whole_gpu * in_earlier}) +
           soft_max(3, {microseconds_of(last), of_last});
  }

  // What nothing overlaps.
  double overheads() const { return costs_.launch + costs_.first_stage_per_row * loaded_rows() + reduction(); }

  double microseconds_of(double cycles) const { return loaded_microseconds(cycles, device_); }

  bool has_tail() const { return waves_.tail_units > 0; }
  bool in_cluster() const { return kernel_.split_mode == SplitMode::cluster; }
  bool multicasts() const { return plan_.cluster.ctas() > 1; }
  double rows() const { return real(min<int64_t>(tile_.m, problem_.m)); }
  double columns() const { return real(min<int64_t>(tile_.n, problem_.n)); }
  double products() const { return real(problem_.matrices) * real(problem_.m) * real(problem_.n); }

  // A k-tile of the operand, in cache lines a row.
  double lines_of(const OperandSpec& operand) const { return 1.0 * operand.bytes(kernel_.k_tile()) / kCacheLine; }
  double loaded_rows() const { return rows() * lines_of(kernel_.a) + columns() * lines_of(kernel_.b); }

  double row_cost(int alignment) const {
    constexpr int kSector = 32;
    return 1 + (alignment < kCacheLine ? costs_.across_lines : 0) + (alignment < kSector ? costs_.across_sectors : 0);
  }

  double l2_rows() const { return l2_rows_; }
  double l2_bytes() const { return ctas_ * k_tiles_ * kCacheLine * l2_rows_; }
  double l2() const { return microseconds_of(l2_bytes() / device_.multiprocessors() / costs_.l2_bytes_per_sm_cycle); }

  // `scattering` is how much more the output's stores cost than whole lines would.
  double device_memory(double scattering = 0) const {
    const double a_bytes = real(problem_.matrices) * real(problem_.m) * real(problem_.k) * bits_of(kernel_.a.type) / 8;
    const double b_bytes = real(problem_.matrices) * real(problem_.n) * real(problem_.k) * bits_of(kernel_.b.type) / 8;
    const auto cost = [&](const OperandReuse& reuse, int alignment, bool crossed) {
      const double rereading = (reuse.streamed ? 0 : costs_.shared_cost) + (crossed ? costs_.crossed_cost : 0);
      return 1 + costs_.straddling_cost * (row_cost(alignment) - 1) + rereading * (1 - 1 / real(reuse.readers));
    };
    // Over many waves CTAs drift apart along K, and miss what their neighbours loaded unless L2 is large.
    const double drift = costs_.drift_cost * saturating(real(waves_.count - 1), costs_.drift_waves) *
                         saturating(k_tiles_ * kCacheLine, costs_.drift_share_of_l2 * device_.l2_bytes);
    const double read = a_bytes * cost(waves_.a, problem_.a_alignment, plan_.cluster.m > plan_.cluster.n) +
                        b_bytes * cost(waves_.b, problem_.b_alignment, plan_.cluster.n > plan_.cluster.m) +
                        drift * max(0.0, l2_bytes() - a_bytes - b_bytes);
    const double out_bytes =
        products() * problem_.epilogue.stores * bits_of(problem_.epilogue.out) / 8 / problem_.epilogue.halves();
    const double written = (costs_.out_byte_weight + scattering) * out_bytes;
    // SMs reach memory in twos.
    const double twos = device_.multiprocessors() / 2.0;
    const double running = ctas_ + real(waves_.tail_units * plan_.cluster.ctas() * (plan_.tail_splits - 1));
    const double uneven = std::ceil(running / twos) * twos / running - 1;
    const double of_tile = costs_.tall_tile_cost * max(0.0, rows() / 64 - 2) + costs_.few_stages_cost / kernel_.stages;
    const double of_grid = costs_.uneven_cost * uneven + (multicasts() ? 0 : costs_.no_cluster_cost);
    return (read + written) / (costs_.bandwidth_share * device_.bytes_per_microsecond) * (1 + of_tile + of_grid);
  }

  const Problem& problem_;
  const Plan& plan_;
  const GemmSpec& kernel_;
  Tile tile_;
  const DeviceFacts& device_;
  Costs costs_;
  Waves waves_{};
  double ctas_ = 0;     // one for each split of each tile, but for those of a split last wave
  double k_tiles_ = 0;  // of each
  double tail_k_tiles_ = 0;

 private:
  // What a CTA takes from L2 for a k-tile. Even without multicast, neighbours get a tile that both want for less. The
  // last CTA of an odd raster group or row has no such neighbour.
  double weighed_l2_rows(double a_rows) const {
    const bool share_a = waves_.raster_tiles == 1;
    const double line = real(share_a ? waves_.a.readers : min(waves_.b.readers, waves_.raster_tiles));
    const double in_pairs = multicasts() || in_cluster() ? 0 : 1 - std::fmod(line, 2) / line;
    const double by_pairs = 1 + costs_.pair_sharing * in_pairs;
    return a_rows * lines_of(kernel_.a) * row_cost(problem_.a_alignment) / plan_.cluster.n / (share_a ? by_pairs : 1) +
           columns() * lines_of(kernel_.b) * row_cost(problem_.b_alignment) / plan_.cluster.m /
               (share_a ? 1 : by_pairs);
  }

  double reduction() const {
    if (in_cluster()) {
      return costs_.cluster_reduction + costs_.cluster_reduction_per_split * plan_.splits +
             costs_.cluster_reduction_per_element * rows() * tile_.n * real(waves_.count);
    }
    const auto by_second_kernel = [&](double launch, int splits, double elements, double bandwidth_share) {
      const double bytes = elements * bytes_of(problem_.epilogue.accumulator);
      return launch + splits * (costs_.reduce_per_split + bytes / (bandwidth_share * device_.bytes_per_microsecond));
    };
    if (has_tail()) {
      const double elements = real(waves_.tail_units) * plan_.cluster.ctas() * rows() * columns();
      return by_second_kernel(costs_.tail_launch, plan_.tail_splits, elements, costs_.tail_bandwidth_share);
    }
    if (plan_.splits == 1) return 0;
    return by_second_kernel(costs_.reduce_launch, plan_.splits, products(), costs_.workspace_bandwidth_share);
  }

  double l2_rows_ = 0;
};

}  // namespace tgemm
