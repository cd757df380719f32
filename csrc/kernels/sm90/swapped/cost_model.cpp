// How long the Hopper kernel takes with swapped operands, on low-bit weights and on groups.
#include "core/cost_model.h"

#include "kernels/sm90/host.h"
#include "kernels/sm90/swapped/grouped_costs.h"

namespace tgemm::sm90 {
namespace {

class Model : CostModel<SwappedCosts> {
 public:
  using CostModel::CostModel;

  double microseconds() const {
    const double k_tile = k_tile_cycles();
    const double staging = epilogue_cycles();
    const double tail_staging = staged_cycles() + costs_.per_tail_round * rounds();
    const double running = in_waves(k_tiles_ * k_tile + staging, tail_k_tiles_ * k_tile + tail_staging,
                                    soft_max(3, {device_memory(), l2(), power()}));
    const double syncing = costs_.cluster_sync * saturating(running, costs_.cluster_sync_time);
    return overheads() + running + (multicasts() ? syncing - costs_.cluster_saving * running : 0);
  }

 private:
  double epilogue_cycles() const {
    if (!kernel_.tma_store) return staged_cycles();
    return costs_.epilogue_in_registers + costs_.per_element_in_registers * rows() * tile_.n;
  }

  double rounds() const { return std::ceil(rows() / Sm90Memory(kernel_).round_rows); }

  double staged_cycles() const {
    return costs_.epilogue + costs_.per_round * rounds() + costs_.per_slice * (tile_.slices - 1) +
           costs_.per_element * rows() * tile_.n;
  }

  double instructions() const { return 1.0 * tile_.n / kWgmmaRows * kernel_.a.bytes(kernel_.k_tile()) / kWgmmaKBytes; }

  double math_cycles() const {
    return instructions() * soft_max(2, {tile_.m / 2.0, costs_.shortest_wgmma}) / device_.tensor_rate;
  }

  double dequantize_cycles() const {
    const OperandSpec& b = kernel_.b;
    const double of_type = b.is_widened() && b.mma_type == Type::e5m2 ? costs_.to_scaled_fp8
                           : is_fp8(b.mma_type)                       ? costs_.to_fp8
                           : b.type == Type::e4m7                     ? costs_.from_fp12
                           : b.type == Type::e2m1                     ? costs_.from_fp4
                           : is_fp8(b.type)                           ? costs_.from_fp8
                                                                      : costs_.from_integer;
    const double groups = b.scale == Type::none ? 0 : costs_.per_group / b.group;
    const double promotion = kernel_.promote ? costs_.per_promoted_token * tile_.m : 0;
    return instructions() * (of_type + groups + promotion + (b.zero == Type::none ? 0 : costs_.zero_point));
  }

  double k_tile_cycles() const {
    const double stages = 1.0 * kernel_.k_tile() / tile_.k;
    // A warpgroup overlaps little of its own work, so the SM needs several.
    const double warpgroup =
        (costs_.own_math * math_cycles() + costs_.own_dequantizing * dequantize_cycles()) / consumer_warpgroups(tile_) +
        costs_.per_stage * stages / tile_.slices;
    const int row_bytes = kernel_.b.bytes(tile_.k);
    const double boxes = stages * row_bytes / box_bytes(row_bytes);
    const double per_box = box_bytes(row_bytes) < kCacheLine / 2 ? costs_.load_per_narrow_box : costs_.load_per_box;
    const double loads = costs_.load_per_row * rows() * lines_of(kernel_.a) + costs_.per_stage_load * stages +
                         per_box * boxes * columns() / plan_.cluster.m;
    const double latency = (costs_.load_latency + (multicasts() ? costs_.multicast_latency : 0)) * stages /
                           (kernel_.stages - tile_.slices);
    // Scales that cp.async cannot take go through the registers of one warp.
    const bool gathers = problem_.scale_alignment < min(kernel_.window_bytes(kernel_.b.scale), kVectorBytes);
    const double groups = 1.0 * kernel_.k_tile() / kernel_.b.group;
    const double per_column = costs_.per_gathered_window * stages + costs_.per_gathered_scale * groups;
    const double scales = gathers ? costs_.per_gathering * stages + per_column * columns() : 0;
    return soft_max(2, {costs_.math * math_cycles(), dequantize_cycles(), warpgroup, loads, latency, scales});
  }

  // Idle SMs lend their power to the others.
  double power() const {
    const double k_tile = costs_.power_per_math * instructions() * rows() / 2 +
                          costs_.power_per_dequantizing * dequantize_cycles() + costs_.power_per_l2_row * l2_rows();
    return microseconds_of(k_tile * k_tiles_ * ctas_ / device_.multiprocessors());
  }
};

}  // namespace

double swapped_microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                            std::span<const double> costs) {
  // Where each row is a group, the product is like a dense one of few rows.
  const bool in_runs = problem.grouped && !problem.by_row;
  return Model(problem, plan, device, costs, in_runs ? kGroupedCosts : SwappedCosts{}).microseconds();
}

}  // namespace tgemm::sm90
