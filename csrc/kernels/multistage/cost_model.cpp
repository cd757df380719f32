// How long the multistage kernel takes.
#include "core/cost_model.h"

#include "kernels/multistage/costs.h"
#include "kernels/multistage/host.h"

namespace tgemm::multistage {
namespace {

// Roughly what an SM of the family's own generation takes for one accumulator over 128 bytes of K.
double cycles_per_accumulator(Family family, Type operand) {
  if (family == Family::simt) return bits_of(operand) >= 32 ? 1.0 / 4 : 16.0 / bits_of(operand);
  if (family == Family::dp4a) return 1.0 / 2;
  return family == Family::sm80 && operand != Type::f64 ? 1.0 / 16 : 1.0 / 8;
}

class Model : CostModel<MultistageCosts> {
 public:
  using CostModel::CostModel;

  // A wave is one CTA on each SM, though several waves may run at once.
  double microseconds() const {
    // The splits of a last wave are too short to hide a whole tile's waits.
    const double count = real(waves_.count - (has_tail() && waves_.count > 1 ? 1 : 0));
    const double together = min(count, real(resident_ctas()));
    const double k_tile = k_tile_cycles(together);
    const double empty_places = std::ceil(count / together) * together - count;
    const double last_round = costs_.last_round_cost * (1 - saturating(k_tiles_, costs_.last_round_k_tiles));
    const double set_up =
        (costs_.cta_latency + costs_.cta_latency_per_slice * tile_.slices) / together + costs_.per_warp * tile_.warps();
    const double wave = (1 + last_round * empty_places / count) * (k_tiles_ * k_tile + epilogue_cycles() / together) +
                        set_up * (1 - 1 / count);
    const double tail_round = tail_k_tiles_ * k_tile + costs_.per_tail_element * rows() * tile_.n;
    // If the splits fill every SM, some SMs get two whole tiles at once.
    const bool is_crowded = resident_ctas() > 1 && waves_.tail_units * plan_.tail_splits == device_.multiprocessors();
    const double crowding = is_crowded ? costs_.crowded_tail_cost * microseconds_of(wave) : 0;
    return overheads() + crowding + in_waves(wave, tail_round, soft_max(3, {device_memory(), l2()}));
  }

 private:
  // As many as shared memory and registers have room for.
  int64_t resident_ctas() const {
    constexpr int kRegisters = 64 * 1024;
    constexpr int kBesideAccumulators = 64;
    const bool twice = kernel_.promote || kernel_.a.type == Type::f64;
    int ctas = kRegisters / ((tile_.thread_accumulators() * (twice ? 2 : 1) + kBesideAccumulators) * tile_.threads());
    const int shared_bytes = MultistageMemory(kernel_).total;
    while (ctas > 1 && shared_bytes > device_.shared_bytes_for(ctas)) --ctas;
    return max(1, ctas);
  }

  double by_unit(double scalar, double f64_mma, double mma) const {
    return is_scalar(kernel_.family) ? scalar : kernel_.a.type == Type::f64 ? f64_mma : mma;
  }

  // `together` CTAs on an SM share its units and hide each other's waits.
  double k_tile_cycles(double together) const {
    const double warps = together * tile_.warps() / kWarpgroupWarps;  // for each of the SM's four schedulers
    const bool scalar = is_scalar(kernel_.family);
    const double lines = kernel_.k_tile() * bits_of(kernel_.a.mma_type) / 8.0 / kCacheLine;
    const double widened =
        (kernel_.a.is_widened() ? tile_.m * tile_.warps_n : 0) + (kernel_.b.is_widened() ? tile_.n * tile_.warps_m : 0);
    const double math = (tile_.m * tile_.n * cycles_per_accumulator(kernel_.family, kernel_.a.mma_type) +
                         costs_.per_widened_row * widened) *
                        lines * by_unit(costs_.scalar_math, costs_.f64_mma_math, costs_.mma_math) *
                        (scalar && kernel_.promote ? 1 + 2.0 / kernel_.k_tile() : 1) * max(1.0, 1 / warps);
    const double of_b = kernel_.b.is_widened() ? costs_.low_bit_loads : 1;
    const double fragment_rows = tile_.warps_m * tile_.warps_n * (tile_.warp_rows() + of_b * tile_.warp_columns());
    const double loads = by_unit(costs_.scalar_loads, costs_.f64_mma_loads, costs_.mma_loads) *
                         (fragment_rows + tile_.m + of_b * tile_.n) * lines;
    const double latency = costs_.latency * kernel_.k_tile() / tile_.k / (kernel_.stages - 1) / together;
    const double few_warps = (scalar ? costs_.scalar_few_warps_cost : costs_.mma_few_warps_cost) / warps;
    return soft_max(2, {math, loads, latency}) * (1 + few_warps + costs_.per_slice * (tile_.slices - 1));
  }

  double epilogue_cycles() const {
    if (in_cluster()) return 0;
    const EpilogueSpec& epilogue = kernel_.epilogue;
    const double bytes =
        bits_of(kernel_.stored_type()) / 8.0 / epilogue.halves() + 1.0 * epilogue.needs.tile_bytes / epilogue.halves();
    const double wide = bits_of(kernel_.a.type) >= 32 ? costs_.per_wide_accumulator * tile_.thread_accumulators() : 0;
    return rows() * tile_.n *
           (costs_.per_out_byte * bytes + costs_.per_activation * epilogue.needs.heavy_steps / epilogue.halves() +
            wide);
  }
};

}  // namespace

double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                    std::span<const double> costs) {
  return Model(problem, plan, device, costs).microseconds();
}

}  // namespace tgemm::multistage
