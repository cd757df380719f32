// How long float32 takes as terms, with the pass that splits a. Memory and split-K cost what they do in the swapped
// kernel, whose pipeline this is.
#include "core/cost_model.h"

#include "kernels/sm90/host.h"
#include "kernels/sm90/swapped/costs.h"
#include "kernels/sm90/terms/costs.h"

namespace tgemm::sm90 {
namespace {

class Model : CostModel<SwappedCosts> {
 public:
  Model(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs)
      : CostModel(problem, plan, device, {}), own_(costs_from<TermCosts>(costs)) {}

  double microseconds() const {
    const double whole_gpu = soft_max(3, {own_.memory * device_memory(), own_.l2 * l2(), power()});
    const double running = in_waves(k_tiles_ * stage_cycles() + epilogue_cycles(),
                                    tail_k_tiles_ * stage_cycles() + epilogue_cycles(), whole_gpu);
    return pass() + own_.overheads * overheads() + running + (multicasts() ? own_.multicast : 0);
  }

 private:
  static constexpr int kRoundMmas = 14;  // seven products, on the two halves of a run

  double pass() const {
    const double bytes = real(problem_.matrices) * real(problem_.m) * real(4 * problem_.k + term_bytes(problem_.k));
    return own_.pass_launch + bytes / (own_.pass_bandwidth_share * device_.bytes_per_microsecond);
  }

  double warpgroups() const { return 1.0 * tile_.n / kWgmmaRows; }
  double rounds() const { return std::ceil(rows() / wgmma_columns(kernel_)); }

  // Of one warpgroup, in a stage.
  double math_cycles() const {
    return rounds() * kRoundMmas * soft_max(2, {wgmma_columns(kernel_) / 2.0, own_.shortest_wgmma});
  }

  double stage_cycles() const {
    const double instructions = own_.splitting + (kernel_.b.major == Major::mn ? own_.word_reads : 0) +
                                own_.per_token * rounds() * wgmma_columns(kernel_);
    // A warpgroup overlaps none of its own work.
    const double in_turn = own_.own_math * math_cycles() + instructions + own_.per_round * rounds() + own_.per_stage;
    return soft_max(3, {own_.math * warpgroups() * math_cycles(), warpgroups() * instructions, in_turn / tile_.slices,
                        own_.load_latency / (kernel_.stages - tile_.slices)});
  }

  double epilogue_cycles() const {
    const EpilogueNeeds& needs = kernel_.epilogue.needs;
    const double per_element = own_.per_element + own_.per_heavy_step * (needs.heavy_steps + needs.tile_inputs);
    return own_.epilogue + own_.per_staged_round * std::ceil(rows() / Sm90Memory(kernel_).round_rows) +
           per_element * rows() * tile_.n;
  }

  // Idle SMs lend their power to the others.
  double power() const {
    const double stage =
        own_.power_per_math * warpgroups() * kRoundMmas * rows() / 2 + own_.power_per_l2_row * l2_rows();
    return microseconds_of(stage * k_tiles_ * ctas_ / device_.multiprocessors());
  }

  TermCosts own_;
};

}  // namespace

double terms_microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                          std::span<const double> costs) {
  return Model(problem, plan, device, costs).microseconds();
}

}  // namespace tgemm::sm90
