// A product is bound by its busiest SM, device memory, L2 or the power limit (docs/architecture.md).
#include "core/time_model.h"

#include <cmath>
#include <initializer_list>

#include "core/reuse.h"
#include "kernels/sm90/spec.h"

namespace tgemm {
namespace {

constexpr double kCyclesPerMicrosecond = 1590;
constexpr int kSector = 32;  // bytes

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

// Rises from 0 towards 1.
double saturating(double value, double half_way) { return value / (value + half_way); }

double real(int64_t count) { return static_cast<double>(count); }

// Roughly what an SM of the family's own generation takes for one sum over one step.
double cycles_per_sum(Family family, Type operand) {
  if (family == Family::simt) return bits_of(operand) >= 32 ? 1.0 / 4 : 16.0 / bits_of(operand);
  if (family == Family::dp4a) return 1.0 / 2;
  return family == Family::sm80 && operand != Type::f64 ? 1.0 / 16 : 1.0 / 8;
}

class Model {
 public:
  Model(const Problem& problem, const Plan& plan, const DeviceFacts& device, const Costs& costs)
      : problem_(problem), plan_(plan), kernel_(plan.kernel), tile_(kernel_.tile), device_(device), costs_(costs) {
    const TileCounts tiles = count_tiles(tile_, problem);
    reuse_ = reuse_of(plan, tiles, device);
    ctas_ = real(tiles.units(plan.cluster, plan.splits)) * plan.cluster.ctas();
    k_tiles_ = real(ceil_div(tiles.k_tiles, plan.splits));
  }

  double time() const {
    const double waves = time_of_waves();
    const double in_step = costs_.patch_sync * saturating(waves, costs_.patch_sync_time);
    const double of_patch = plan_.cluster.ctas() > 1 ? in_step - costs_.patch_saving * waves : 0;
    return costs_.launch + costs_.first_stage_per_row * loaded_rows() + waves + of_patch + meeting_of_parts();
  }

 private:
  // A last wave of few blocks leaves memory idle, so it has a bound of its own.
  double time_of_waves() const {
    const double waves = real(reuse_.waves);
    const double sm_wave = (on_hopper() ? sm90_cycles() : multistage_cycles()) / kCyclesPerMicrosecond / waves;
    const double whole_gpu = soft_max(3, {device_memory(), l2(), power()});
    const double in_full_waves = min(1.0, (waves - 1) * device_.multiprocessors() / ctas_);
    return soft_max(3, {sm_wave * (waves - 1), whole_gpu * in_full_waves}) +
           soft_max(3, {sm_wave, whole_gpu * (1 - in_full_waves)});
  }

  bool on_hopper() const { return kernel_.family == Family::sm90; }
  bool in_cluster() const { return kernel_.split_mode == SplitMode::cluster; }
  bool plain_stores() const { return on_hopper() && kernel_.split_mode == SplitMode::none && !kernel_.tma_store; }
  double rows() const { return real(min<int64_t>(tile_.m, problem_.m)); }
  double columns() const { return real(min<int64_t>(tile_.n, problem_.n)); }
  double loaded_rows() const { return rows() + columns(); }

  double row_cost(int alignment) const {
    return 1 + (alignment < kCacheLine ? costs_.across_lines : 0) + (alignment < kSector ? costs_.across_sectors : 0);
  }

  // What a block takes from L2 in a step, weighed. Even without a patch, neighbours get a tile that both want for
  // less. The last block of an odd band or row has no such neighbour.
  double l2_rows() const {
    const bool share_a = reuse_.raster_tiles == 1;
    const double line = real(share_a ? reuse_.a.readers : min(reuse_.b.readers, reuse_.raster_tiles));
    const double in_pairs = plan_.cluster.ctas() > 1 || in_cluster() ? 0 : 1 - std::fmod(line, 2) / line;
    const double by_pairs = 1 + costs_.pair_sharing * in_pairs;
    return rows() * row_cost(problem_.a_alignment) / plan_.cluster.n / (share_a ? by_pairs : 1) +
           columns() * row_cost(problem_.b_alignment) / plan_.cluster.m / (share_a ? 1 : by_pairs);
  }
  double l2_bytes() const { return ctas_ * k_tiles_ * kKTileBytes * l2_rows(); }
  double l2() const {
    const double on_sm90 = plain_stores() ? costs_.plain_stores_l2_factor : 1;
    return l2_bytes() * (on_hopper() ? on_sm90 : costs_.multistage_l2_factor) / costs_.l2_bytes_per_microsecond;
  }

  double math_cycles() const {
    return tile_.m * tile_.n / 32.0 * (bits_of(kernel_.a.type) == 8 ? costs_.byte_math : 1);
  }

  // Idle SMs lend their power to the others.
  double power() const {
    if (!on_hopper()) return 0;
    const double useful = products() / (ctas_ / plan_.splits * tile_.m * tile_.n);
    const double k_tile = costs_.power_per_math * math_cycles() * useful + costs_.power_per_l2_row * l2_rows();
    return k_tile * k_tiles_ * ctas_ / device_.multiprocessors() / kCyclesPerMicrosecond;
  }

  double products() const { return real(problem_.matrices) * real(problem_.m) * real(problem_.n); }
  double out_bytes_per_product() const { return bits_of(problem_.epilogue.out) / 8.0 / problem_.epilogue.halves(); }

  double sm90_step_cycles() const {
    // Each wgmma reads its 64 rows of a and all of its b, a row a cycle.
    const int width = wgmma_columns(kernel_);
    const double chunks = 1.0 * tile_.n / width;
    const double shared_reads = 1.0 * tile_.m / kWgmmaRows * chunks * (kWgmmaRows + width);
    const double promoted_piece = std::max(2 * width, kWgmmaRows + width) + costs_.promotion +
                                  costs_.promotion_per_column * width +
                                  (kernel_.block_scales.any() ? costs_.block_scaling_per_row * tile_.m : 0);
    const double warpgroup =
        kernel_.promote ? mma_rows(tile_) * chunks * promoted_piece : costs_.issue + costs_.issue_per_column * tile_.n;
    const bool multicast = plan_.cluster.ctas() > 1;
    const double latency = (costs_.load_latency + (multicast ? costs_.multicast_latency : 0)) / (kernel_.stages - 1);
    const auto misaligned = [&](double rows, int alignment, uint32_t multicast) {
      return multicast > 1 ? 0 : rows * (row_cost(alignment) - 1) * costs_.per_misaligned_load;
    };
    const double loads = costs_.load_per_row * loaded_rows() + (multicast ? costs_.per_multicast : 0) +
                         misaligned(rows(), problem_.a_alignment, plan_.cluster.n) +
                         misaligned(columns(), problem_.b_alignment, plan_.cluster.m);
    return soft_max(3, {std::max(math_cycles(), shared_reads), warpgroup, latency, loads}) * sharing_factor();
  }

  double sharing_factor() const {
    const double of_a = costs_.misaligned_sharing_a_cost * (problem_.a_alignment < kCacheLine);
    const double of_b = costs_.misaligned_sharing_b_cost * (problem_.b_alignment < kCacheLine);
    return 1 + (plan_.cluster.n > 1 ? of_a : 0) + (plan_.cluster.m > 1 ? of_b : 0);
  }

  // Rows that leave in short pieces touch more lines and sectors for the same bytes.
  double store_cost() const {
    if (!on_hopper() || in_cluster()) return 1;
    const double chunks = 1.0 * kCacheLine / staging_row_bytes(kernel_.epilogue.out, kernel_.out_columns());
    return 1 + costs_.narrow_panel_cost * (chunks - 1);
  }

  double epilogue_cycles_per_element() const {
    if (in_cluster()) return 0;
    const EpilogueSpec& epilogue = kernel_.epilogue;
    const double out_bytes = bits_of(epilogue.out) / 8.0 / epilogue.halves();
    const double functions = (int{epilogue.activation > Activation::relu} + int{epilogue.quantize}) *
                             costs_.per_activation / epilogue.halves();
    const double instructions =
        functions + (plain_stores() ? costs_.per_plain_store * store_cost() / epilogue.halves() : 0);
    return costs_.per_out_byte * (out_bytes * store_cost() + bytes_of(epilogue.c)) +
           instructions * (tile_.warps() <= kWarpgroupWarps ? costs_.lone_warpgroup_factor : 1);
  }

  double sm90_cycles() const {
    const double mainloop = k_tiles_ * sm90_step_cycles();
    const double whole =
        mainloop + costs_.epilogue + std::max<double>(rows(), kWgmmaRows) * tile_.n * epilogue_cycles_per_element();
    const double each_further =
        tile_.consumers == 2 ? soft_max(3, {mainloop, whole / 2}) + costs_.change_of_teams : whole;
    return whole + real(reuse_.waves - 1) * each_further;
  }

  // As many as shared memory and registers have room for.
  int64_t resident_ctas() const {
    constexpr int kRegisters = 64 * 1024;
    constexpr int kBesideAccumulators = 64;
    const bool twice = kernel_.promote || kernel_.a.type == Type::f64;
    const int of_block = (tile_.thread_accumulators() * (twice ? 2 : 1) + kBesideAccumulators) * tile_.threads();
    return max(1, min(kRegisters / of_block, device_.shared_bytes / MultistageMemory(kernel_).total));
  }

  double by_unit(double scalar, double f64_mma, double mma) const {
    return is_scalar(kernel_.family) ? scalar : kernel_.a.type == Type::f64 ? f64_mma : mma;
  }

  // `together` blocks on an SM share its units and hide each other's waits.
  double multistage_step_cycles(double together) const {
    const double warps = together * tile_.warps() / kWarpgroupWarps;  // for each of the SM's four schedulers
    const bool scalar = is_scalar(kernel_.family);
    const double math = tile_.m * tile_.n * cycles_per_sum(kernel_.family, kernel_.a.type) *
                        by_unit(costs_.scalar_math, costs_.f64_mma_math, costs_.mma_math) *
                        (scalar && kernel_.promote ? 1 + 2.0 / kernel_.k_tile_units() : 1) * max(1.0, 1 / warps);
    const double fragment_rows = tile_.warps_m * tile_.warps_n * (tile_.warp_rows() + tile_.warp_columns());
    const double loads =
        by_unit(costs_.scalar_loads, costs_.f64_mma_loads, costs_.mma_loads) * (fragment_rows + tile_.m + tile_.n);
    const double latency = costs_.multistage_latency * kKTileBytes / tile_.k_bytes / (kernel_.stages - 1) / together;
    const double few_warps = (scalar ? costs_.scalar_few_warps_cost : costs_.mma_few_warps_cost) / warps;
    return soft_max(2, {math, loads, latency}) * (1 + few_warps + costs_.per_slice * (tile_.slices - 1));
  }

  double multistage_cycles() const {
    const double blocks = real(reuse_.waves);
    const double together = real(min(reuse_.waves, resident_ctas()));
    const double factor = bits_of(kernel_.a.type) >= 32 ? costs_.wide_epilogue_per_sum * tile_.thread_accumulators()
                                                        : costs_.narrow_epilogue_factor;
    const double epilogue = factor * rows() * tile_.n * epilogue_cycles_per_element() / together;
    const double empty_places = std::ceil(blocks / together) * together - blocks;
    const double last_round = costs_.last_round_cost * (1 - saturating(k_tiles_, costs_.last_round_steps));
    return (blocks + last_round * empty_places) * (k_tiles_ * multistage_step_cycles(together) + epilogue);
  }

  double device_memory() const {
    const auto cost = [&](int64_t rows, const OperandReuse& reuse, int alignment, bool crossed) {
      const double rereading = (reuse.streamed ? 0 : costs_.shared_cost) + (crossed ? costs_.crossed_cost : 0);
      return real(rows) *
             (1 + costs_.straddling_cost * (row_cost(alignment) - 1) + rereading * (1 - 1 / real(reuse.readers)));
    };
    const double rows_read = cost(problem_.m, reuse_.a, problem_.a_alignment, plan_.cluster.m > plan_.cluster.n) +
                             cost(problem_.n, reuse_.b, problem_.b_alignment, plan_.cluster.n > plan_.cluster.m);
    const double drift = (on_hopper() ? costs_.drift_cost : 0) *
                         saturating(real(reuse_.waves - 1), costs_.drift_waves) *
                         saturating(k_tiles_ * kKTileBytes, costs_.drift_bytes);
    const double row_bytes = real(problem_.matrices) * real(problem_.k_bytes);
    const double reread = max(0.0, l2_bytes() - row_bytes * real(problem_.m + problem_.n));
    const double read = row_bytes * rows_read + drift * reread;
    // SMs reach memory in twos.
    const double twos = device_.multiprocessors() / 2.0;
    const double uneven = std::ceil(ctas_ / twos) * twos / ctas_ - 1;
    const double written = (costs_.out_byte_weight + costs_.scattered_out_cost * (store_cost() - 1)) * products() *
                           out_bytes_per_product();
    const double of_tile =
        costs_.tall_tile_cost * max(0.0, rows() / kWgmmaRows - 2) + costs_.few_stages_cost / kernel_.stages;
    const double of_grid = costs_.uneven_cost * uneven + (plan_.cluster.ctas() == 1 ? costs_.no_patch_cost : 0);
    return (read + written) / costs_.bytes_per_microsecond * (1 + of_tile + of_grid);
  }

  double meeting_of_parts() const {
    if (plan_.splits == 1) return 0;
    if (in_cluster()) {
      return costs_.cluster_meeting + costs_.cluster_meeting_per_part * plan_.splits +
             costs_.cluster_meeting_per_element * rows() * tile_.n * real(reuse_.waves);
    }
    const double part_bytes = products() * bytes_of(problem_.epilogue.accumulator);
    return costs_.reduce_launch +
           plan_.splits * (costs_.reduce_per_part + part_bytes / costs_.workspace_bytes_per_microsecond);
  }

  const Problem& problem_;
  const Plan& plan_;
  const GemmSpec& kernel_;
  const Tile& tile_;
  const DeviceFacts& device_;
  const Costs& costs_;
  Reuse reuse_{};
  double ctas_ = 0;     // one for each part of each tile
  double k_tiles_ = 0;  // of each
};

}  // namespace

double modelled_time(const Problem& problem, const Plan& plan, const DeviceFacts& device, const Costs& costs) {
  return Model(problem, plan, device, costs).time();
}

}  // namespace tgemm
