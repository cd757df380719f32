// How long the Hopper kernel takes on dense operands, swapped or not.
#include "core/cost_model.h"

#include <numeric>

#include "kernels/sm90/host.h"
#include "kernels/sm90/plain/costs.h"

namespace tgemm::sm90 {
namespace {

class Model : CostModel<Sm90Costs> {
 public:
  using CostModel::CostModel;

  double microseconds() const {
    const double k_tile = k_tile_cycles();
    const double memory = device_memory(costs_.scattered_out_cost * (store_cost() - 1));
    const double whole_gpu = soft_max(3, {memory, l2() * l2_factor(), power()});
    const double tail_round =
        tail_k_tiles_ * k_tile + costs_.epilogue + costs_.per_tail_element * rows() * tile_.n + rounds_cycles();
    const double running = in_waves(wave_cycles(k_tiles_ * k_tile), tail_round, whole_gpu);
    const double sync = costs_.cluster_sync * (plan_.splits > 1 ? costs_.split_sync_factor : 1);
    const double syncing = sync * saturating(running, costs_.cluster_sync_time);
    return overheads() + running + (multicasts() ? syncing - costs_.cluster_saving * running : 0);
  }

 private:
  bool plain_stores() const {
    return kernel_.split_mode == SplitMode::none && !kernel_.tma_store && !kernel_.swapped &&
           kernel_.epilogue.stores > 0;
  }

  double l2_factor() const {
    if (plain_stores()) return costs_.plain_stores_l2_factor;
    if (in_cluster()) return costs_.cluster_split_l2_factor;
    return tile_.consumers == 2 && waves_.count > 1 ? costs_.pingpong_l2_factor : 1;
  }

  // Swapped accumulators are staged a round of rows at a time.
  double rounds_cycles() const {
    return kernel_.swapped ? costs_.per_staged_round * std::ceil(rows() / Sm90Memory(kernel_).round_rows) : 0;
  }

  double math_cycles() const {
    const double of_type = bits_of(kernel_.a.type) == 8 ? costs_.byte_math : 1;
    const double tokens = kernel_.swapped ? costs_.swapped_math * tile_.m + costs_.tokens_per_wgmma : tile_.m;
    return tokens * tile_.n / 32 * of_type / device_.tensor_rate;
  }

  // Idle SMs lend their power to the others.
  double power() const {
    const double useful = products() / (ctas_ / plan_.splits * tile_.m * tile_.n);
    const double per_math = costs_.power_per_math * useful + costs_.power_per_padding * (1 - useful);
    const double k_tile = per_math * math_cycles() + costs_.power_per_l2_row * l2_rows();
    return microseconds_of(k_tile * k_tiles_ * ctas_ / device_.multiprocessors());
  }

  double k_tile_cycles() const {
    // Each wgmma reads its 64 rows of the first operand and all of its second, a row a cycle.
    const auto [first, second] = kernel_.swapped ? std::pair(tile_.n, tile_.m) : std::pair(tile_.m, tile_.n);
    const int width = wgmma_columns(kernel_);
    const double across = 1.0 * second / width;
    const bool by_words = kernel_.swapped && kernel_.b.major == Major::mn;
    const double reads_of_first = by_words ? costs_.word_reads : kernel_.swapped ? 1 : across;
    const double shared_reads = 1.0 * first / kWgmmaRows * (reads_of_first * kWgmmaRows + second);
    const double promoted = std::max(2 * width, kWgmmaRows + width) + costs_.promotion +
                            costs_.promotion_per_column * width + block_scaling_cycles();
    const double to_registers = kernel_.swapped ? costs_.weights_to_registers * swapped_mmas(tile_) : 0;
    const double in_place = costs_.issue + costs_.issue_per_column * second;
    const double of_values = kernel_.promote ? (kernel_.swapped ? 1 : mma_rows(tile_)) * across * promoted : in_place;
    const double warpgroup = to_registers + of_values;
    const double latency = (costs_.load_latency + (multicasts() ? costs_.multicast_latency : 0)) / (kernel_.stages - 1);
    const auto misaligned = [&](double rows, int alignment, uint32_t receivers) {
      return receivers > 1 ? 0 : rows * (row_cost(alignment) - 1) * costs_.per_misaligned_load;
    };
    const double loads = costs_.load_per_row * loaded_rows() + (multicasts() ? costs_.per_multicast : 0) +
                         misaligned(rows(), problem_.a_alignment, plan_.cluster.n) +
                         misaligned(columns(), problem_.b_alignment, plan_.cluster.m);
    return soft_max(3, {std::max(math_cycles(), shared_reads), warpgroup, latency, loads}) * sharing_factor();
  }

  double block_scaling_cycles() const {
    if (!kernel_.block_scales.any()) return 0;
    const bool straddles = kernel_.block_scales.b && held_segments(kernel_) > 1;
    return costs_.block_scaling_per_row * tile_.m + (straddles ? costs_.straddled_scales : 0);
  }

  double sharing_factor() const {
    const double of_a = costs_.misaligned_sharing_a_cost * (problem_.a_alignment < kCacheLine);
    const double of_b = costs_.misaligned_sharing_b_cost * (problem_.b_alignment < kCacheLine);
    return 1 + (plan_.cluster.n > 1 ? of_a : 0) + (plan_.cluster.m > 1 ? of_b : 0);
  }

  // Rows that leave through narrow staging buffers touch more lines and sectors for the same bytes.
  double store_cost() const {
    if (in_cluster() || kernel_.swapped) return 1;
    const double per_line = 1.0 * kCacheLine / staging_row_bytes(kernel_.stored_type(), kernel_.out_columns());
    return 1 + costs_.narrow_staging_cost * (per_line - 1);
  }

  double epilogue_cycles_per_element() const {
    if (in_cluster()) return 0;
    const EpilogueSpec& epilogue = kernel_.epilogue;
    const double out_bytes = epilogue.stores * bits_of(kernel_.stored_type()) / 8.0 / epilogue.halves();
    const double plain = plain_stores() ? costs_.per_plain_store * store_cost() : 0;
    const double stores = kernel_.swapped ? costs_.per_transposed_element : plain;
    const double instructions = (epilogue.needs.heavy_steps * costs_.per_activation + stores) / epilogue.halves();
    return costs_.per_out_byte * out_bytes * store_cost() +
           costs_.per_input_byte * epilogue.needs.tile_bytes / epilogue.halves() +
           instructions * (tile_.warps() <= kWarpgroupWarps ? costs_.lone_warpgroup_factor : 1);
  }

  // A warp waits for L2 each time that it fills a tile input's buffer, which is narrow unless the tile is whole lines.
  double fetch_cycles() const {
    const auto& needs = kernel_.epilogue.needs;
    if (needs.tile_inputs == 0 || in_cluster() || kernel_.swapped) return 0;
    const int row_bytes = kernel_.out_columns() * needs.tile_bytes / needs.tile_inputs;
    const int fetches = row_bytes / std::gcd(row_bytes, kCacheLine);
    return costs_.per_input_fetch * needs.tile_inputs * mma_rows(tile_) * fetches;
  }

  // On average. Under ping-pong, every epilogue but the last hides behind a mainloop.
  double wave_cycles(double mainloop) const {
    const double finished_rows = kernel_.swapped ? tile_.m : std::max<double>(rows(), kWgmmaRows);
    const double whole = mainloop + (kernel_.swapped ? costs_.swapped_epilogue : costs_.epilogue) +
                         finished_rows * tile_.n * epilogue_cycles_per_element() + fetch_cycles() +
                         (kernel_.tma_store ? 0 : rounds_cycles());
    const double each_further =
        tile_.consumers == 2 ? soft_max(3, {mainloop, whole / 2}) + costs_.change_of_consumers : whole;
    return (whole + real(waves_.count - 1) * each_further) / real(waves_.count);
  }
};

}  // namespace

double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                    std::span<const double> costs) {
  return Model(problem, plan, device, costs).microseconds();
}

}  // namespace tgemm::sm90
