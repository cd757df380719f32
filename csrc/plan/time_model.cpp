// A product is bound by its busiest SM, device memory, L2 or the power limit (docs/architecture.md).
#include "plan/time_model.h"

#include <cmath>
#include <initializer_list>
#include <numeric>

#include "abi/sm90.h"
#include "plan/reuse.h"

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
    blocks_ = real(tiles.units(plan.patch, plan.parts)) * plan.patch.blocks();
    steps_ = real(ceil_div(tiles.steps, plan.parts));
  }

  double time() const {
    const double busiest_sm = on_hopper() ? sm90_cycles() : multistage_cycles();
    return soft_max(3, {busiest_sm / kCyclesPerMicrosecond, device_memory(), l2(), power()}) + costs_.launch +
           costs_.first_stage_per_row * loaded_rows() + (plan_.patch.blocks() > 1 ? costs_.patch_sync : 0) +
           meeting_of_parts();
  }

 private:
  bool on_hopper() const { return kernel_.family == Family::sm90; }
  bool in_cluster() const { return kernel_.split == SplitMode::cluster; }
  double rows() const { return real(lesser<int64_t>(tile_.m, problem_.m)); }
  double columns() const { return real(lesser<int64_t>(tile_.n, problem_.n)); }
  double loaded_rows() const { return rows() + columns(); }

  double row_cost(int alignment) const {
    return 1 + (alignment < kCacheLine ? costs_.across_lines : 0) + (alignment < kSector ? costs_.across_sectors : 0);
  }

  // What a block takes from L2 in a step, weighed.
  double l2_rows() const {
    return rows() / plan_.patch.n * row_cost(problem_.a_alignment) +
           columns() / plan_.patch.m * row_cost(problem_.b_alignment);
  }
  double l2_bytes() const { return blocks_ * steps_ * kStepBytes * l2_rows(); }
  double l2() const {
    return l2_bytes() * (on_hopper() ? 1 : costs_.multistage_l2_factor) / costs_.l2_bytes_per_microsecond;
  }

  double math_cycles() const {
    return tile_.m * tile_.n / 32.0 * (bits_of(kernel_.a.type) == 8 ? costs_.byte_math : 1);
  }

  // Idle SMs lend their power to the others.
  double power() const {
    if (!on_hopper()) return 0;
    const double useful = products() / (blocks_ / plan_.parts * tile_.m * tile_.n);
    const double step = costs_.power_per_math * math_cycles() * useful + costs_.power_per_l2_row * l2_rows();
    return step * steps_ * blocks_ / device_.multiprocessors() / kCyclesPerMicrosecond;
  }

  double products() const { return real(problem_.matrices) * real(problem_.m) * real(problem_.n); }
  double out_bytes_per_product() const { return bits_of(problem_.epilogue.out) / 8.0 / problem_.epilogue.halves(); }

  double sm90_step_cycles() const {
    // Each wgmma reads its 64 rows of a and all of its b, a row a cycle.
    const int width = wgmma_columns(kernel_);
    const double pieces = 1.0 * tile_.n / width;
    const double shared_reads = 1.0 * tile_.m / kWgmmaRows * pieces * (kWgmmaRows + width);
    const double promoted_piece = std::max(2 * width, kWgmmaRows + width) + costs_.promotion +
                                  costs_.promotion_per_column * width +
                                  (kernel_.block_scales.any() ? costs_.block_scaling_per_row * tile_.m : 0);
    const double warpgroup = kernel_.promote ? row_blocks(tile_) * pieces * promoted_piece
                                             : costs_.issue + costs_.issue_per_column * tile_.n;
    const bool multicast = plan_.patch.blocks() > 1;
    const double latency = (costs_.load_latency + (multicast ? costs_.multicast_latency : 0)) / (kernel_.stages - 1);
    const auto misaligned = [&](double rows, int alignment, uint32_t sharers) {
      return rows * (row_cost(alignment) - 1) *
             (sharers > 1 ? costs_.per_misaligned_multicast : costs_.per_misaligned_load);
    };
    const double loads = costs_.load_per_row * loaded_rows() + (multicast ? costs_.per_multicast : 0) +
                         misaligned(rows(), problem_.a_alignment, plan_.patch.n) +
                         misaligned(columns(), problem_.b_alignment, plan_.patch.m);
    const double l2_row = costs_.per_l2_row + (tile_.teams - 1) * costs_.two_team_cost +
                          costs_.per_l2_row_over_waves * saturating(real(reuse_.waves - 1), 2);
    return (soft_max(3, {std::max(math_cycles(), shared_reads), warpgroup, latency, loads}) +
            costs_.per_shared_read * shared_reads + l2_row * l2_rows()) *
           sharing_factor();
  }

  double sharing_factor() const {
    const double of_a = costs_.sharing_a_cost + costs_.misaligned_sharing_a_cost * (problem_.a_alignment < kCacheLine);
    const double of_b = costs_.misaligned_sharing_b_cost * (problem_.b_alignment < kCacheLine);
    return 1 + (plan_.patch.n > 1 ? of_a : 0) + (plan_.patch.m > 1 ? of_b : 0);
  }

  // Rows that leave in short or misaligned pieces touch more lines and sectors for the same bytes.
  double store_cost() const {
    if (!on_hopper()) return 1;
    if (!kernel_.tma_store) return costs_.without_tma_factor;
    const EpilogueSpec& epilogue = kernel_.epilogue;
    const int64_t pitch = problem_.n / epilogue.halves() * bits_of(epilogue.out) / 8;
    const double pieces = 1.0 * kCacheLine / panel_row_bytes(epilogue.out, kernel_.out_columns());
    return (1 + costs_.narrow_panel_cost * (pieces - 1)) *
           (1 + costs_.misaligned_out_cost * (row_cost(static_cast<int>(std::gcd(pitch, kCacheLine))) - 1));
  }

  double epilogue_cycles_per_element() const {
    if (in_cluster()) return 0;
    const EpilogueSpec& epilogue = kernel_.epilogue;
    const double out_bytes = bits_of(epilogue.out) / 8.0 / epilogue.halves();
    const double functions = (int{epilogue.activation > Activation::relu} + int{epilogue.quantize}) *
                             costs_.per_activation / epilogue.halves();
    const double arithmetic = functions + costs_.per_term * (epilogue.row_terms() + epilogue.column_terms());
    return costs_.per_out_byte * (out_bytes * store_cost() + bytes_of(epilogue.c)) +
           arithmetic * (tile_.team_warps() <= kWarpgroupWarps ? costs_.lone_warpgroup_factor : 1);
  }

  double sm90_cycles() const {
    const double mainloop = steps_ * sm90_step_cycles();
    const double whole =
        mainloop + costs_.epilogue + std::max<double>(rows(), kWgmmaRows) * tile_.n * epilogue_cycles_per_element();
    const double each_further = tile_.teams == 2 ? soft_max(3, {mainloop, whole / 2}) : whole;
    return whole + real(reuse_.waves - 1) * each_further;
  }

  // The blocks on an SM share its units and hide each other's waits.
  double multistage_cycles() const {
    const double blocks = real(reuse_.waves);
    const double together = real(lesser<int64_t>(reuse_.waves, device_.shared_bytes / MultistageMemory(kernel_).total));
    const double warps = together * tile_.team_warps() / kWarpgroupWarps;  // for each of the SM's four schedulers
    const bool scalar = is_scalar(kernel_.family);
    const double math = tile_.m * tile_.n * cycles_per_sum(kernel_.family, kernel_.a.type) *
                        (scalar ? costs_.multistage_scalar_math : costs_.multistage_mma_math) *
                        (scalar && kernel_.promote ? 1 + 2.0 / kernel_.step_units() : 1) *
                        (greater(1.0, 1 / warps) + costs_.lone_block_cost / (warps * warps));
    const double fragment_rows = tile_.warps_m * tile_.warps_n * (tile_.warp_rows() + tile_.warp_columns());
    const double loads =
        (scalar ? costs_.multistage_scalar_loads : costs_.multistage_mma_loads) * (fragment_rows + tile_.m + tile_.n);
    const double latency = costs_.multistage_latency * kStepBytes / tile_.k_bytes / (kernel_.stages - 1) / together;
    const double epilogue = costs_.multistage_epilogue / together + rows() * tile_.n * epilogue_cycles_per_element();
    const double empty_places = std::ceil(blocks / together) * together - blocks;
    return (blocks + costs_.last_round_cost * empty_places) *
           (steps_ * soft_max(2, {math, loads, latency}) * (1 + costs_.per_slice * (tile_.slices - 1)) + epilogue);
  }

  double device_memory() const {
    const auto cost = [&](int64_t rows, const OperandReuse& reuse, int alignment, bool crossed) {
      const double rereading = (reuse.streamed ? 0 : costs_.shared_cost) + (crossed ? costs_.crossed_cost : 0);
      return real(rows) *
             (1 + costs_.straddling_cost * (row_cost(alignment) - 1) + rereading * (1 - 1 / real(reuse.readers)));
    };
    const double rows_read = cost(problem_.m, reuse_.a, problem_.a_alignment, plan_.patch.m > plan_.patch.n) +
                             cost(problem_.n, reuse_.b, problem_.b_alignment, plan_.patch.n > plan_.patch.m);
    const double drift = (on_hopper() ? costs_.drift_cost : costs_.multistage_drift_cost) *
                         saturating(real(reuse_.waves - 1), costs_.drift_waves) *
                         saturating(steps_ * kStepBytes, costs_.drift_bytes);
    const double row_bytes = real(problem_.matrices) * real(problem_.k_bytes);
    const double reread = greater(0.0, l2_bytes() - row_bytes * real(problem_.m + problem_.n));
    const double read = row_bytes * rows_read + drift * reread;
    // SMs reach memory in twos.
    const double twos = device_.multiprocessors() / 2.0;
    const double uneven = std::ceil(blocks_ / twos) * twos / blocks_ - 1;
    const double written = (costs_.out_byte_weight + costs_.scattered_out_cost * (store_cost() - 1)) * products() *
                           out_bytes_per_product();
    return (read + written) / costs_.bytes_per_microsecond *
           (1 + costs_.uneven_cost * uneven + costs_.few_stages_cost / kernel_.stages +
            (plan_.patch.n == 1 && reuse_.waves > 1 ? costs_.unpaired_cost : 0));
  }

  double meeting_of_parts() const {
    if (plan_.parts == 1) return 0;
    if (in_cluster())
      return costs_.cluster_meeting + costs_.cluster_meeting_per_element * rows() * tile_.n * real(reuse_.waves);
    const double part_bytes = products() * bytes_of(problem_.epilogue.accumulator);
    return costs_.reduce_launch +
           plan_.parts * (costs_.reduce_per_part + part_bytes / costs_.workspace_bytes_per_microsecond);
  }

  const Problem& problem_;
  const Plan& plan_;
  const GemmSpec& kernel_;
  const Tile& tile_;
  const DeviceFacts& device_;
  const Costs& costs_;
  Reuse reuse_{};
  double blocks_ = 0;  // one for each part of each tile
  double steps_ = 0;   // of each
};

}  // namespace

double modelled_time(const Problem& problem, const Plan& plan, const DeviceFacts& device, const Costs& costs) {
  return Model(problem, plan, device, costs).time();
}

}  // namespace tgemm
