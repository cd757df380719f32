// The mainloop of every family before Hopper. All threads both copy and multiply: tiles move through a ring of stages
// in shared memory, and fragments through two sets of registers, so that each load has math to hide behind.
#pragma once

#include "kernels/mainloop/tile_copier.cuh"
#include "kernels/mainloop/warp_tile.cuh"
#include "kernels/scheduler/work.h"

namespace tgemm {

template <GemmSpec kSpec, class Atom>
class Multistage {
 public:
  using Warp = WarpTile<kSpec, Atom>;
  using Accumulator = typename Warp::template Sums<Number<kSpec.epilogue.accumulator>>;

  // Starts to fill all stages but one.
  TGEMM_DEVICE Multistage(const MultistageParams& params, const Work& work, const Place& tile)
      : params_(params.gemm),
        tile_(tile),
        first_step_(work.first_step),
        k_units_(min(work.steps * kStepUnits, params.k_units - work.first_step * kStepUnits)),
        a_(params, tile, work.first_step * kStepUnits, k_units_),
        b_(params, tile, work.first_step * kStepUnits, k_units_) {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages - 1; ++stage) {
      start_copies(stage * kStageBytes, stage, 0, 1);
      finish_copies(stage * kStageBytes);
    }
  }

  // When it returns, the stages are free for other use.
  TGEMM_DEVICE void multiply(Accumulator& sums, const Warp& warp) {
    typename Warp::template Sums<Number<sum_type(kSpec.a.type)>> step_sums{};
    typename Warp::Fragments fragments[2];
    int reading = 0;
    int writing = (kStages - 1) * kStageBytes;
    sums = {};
    wait_for_stages<kStages - 2>();
    warp.load(fragments[0], reading, 0);

    const uint32_t stages = ceil_div(k_units_, kStageUnits);
#pragma unroll 1
    for (uint32_t stage = 0; stage < stages; ++stage) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        // The last fragments are in registers by now, so the stage can be handed back before they are multiplied.
        if (i == kFragments - 1) {
          finish_copies(writing);
          wait_for_stages<kStages - 2>();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        warp.load(fragments[(i + 1) % 2], reading, (i + 1) % kFragments);
        if (i < kFragments - 1) start_copies(writing, stage + kStages - 1, i, kFragments - 1);
        if constexpr (kSpec.promote) Warp::multiply(step_sums, fragments[i % 2]);
        else Warp::multiply(sums, fragments[i % 2]);
      }
      if constexpr (kSpec.promote) {
        if ((stage + 1) * kStageUnits % kStepUnits == 0 || stage + 1 == stages)
          warp.promote(sums, step_sums, scales_of(stage));
      }
    }
    wait_for_stages<0>();
  }

 private:
  static constexpr bool kAsync = copies_asynchronously(kSpec.family, kArchitecture);
  static constexpr int kStages = kSpec.stages;
  static constexpr int kFragments = Warp::kFragments;
  static constexpr int kStageBytes = MultistageMemory(kSpec).stage_bytes;
  static constexpr int kABytes = MultistageMemory(kSpec).a.bytes();
  static constexpr uint32_t kStepUnits = kSpec.step_units();
  static constexpr uint32_t kStageUnits = kSpec.tile.k_bytes / bytes_of(kSpec.a.type);
  static_assert(kFragments % 2 == 0 && (kAsync || kStages == 2));
  static_assert(!kSpec.block_scales.any() || kStageUnits <= kStepUnits);

  TGEMM_DEVICE static ScaleTable<kSpec> scales_of(uint32_t stage) {
    constexpr int kFirst = MultistageMemory(kSpec).scales;
    constexpr int kBytes = kSpec.scale_bytes();
    return ScaleTable<kSpec>(kFirst + stage % (kStages + 1) * kBytes);
  }

  TGEMM_DEVICE void start_copies(int offset, uint32_t stage, int share, int shares) {
    a_.start(offset, share, shares);
    b_.start(offset + kABytes, share, shares);
    if constexpr (kSpec.block_scales.any()) {
      if (share > 0 || stage * kStageUnits >= k_units_) return;
      const uint32_t block = first_step_ + stage * kStageUnits / kStepUnits;
      const ScaleSource<kSpec, kSpec.tile.team_threads()> source(params_, tile_, block, threadIdx.x);
      source.template copy_to<kAsync>(scales_of(stage));
    }
  }

  TGEMM_DEVICE void finish_copies(int offset) {
    a_.finish(offset);
    b_.finish(offset + kABytes);
    if constexpr (kAsync) ptx::commit_copies();
  }

  template <int kInFlight>
  TGEMM_DEVICE static void wait_for_stages() {
    if constexpr (kAsync) ptx::wait_for_copies<kInFlight>();
    __syncthreads();
  }

  const GemmParams& params_;
  Place tile_;
  uint32_t first_step_;
  uint32_t k_units_;
  TileCopier<kSpec, false, kAsync> a_;
  TileCopier<kSpec, true, kAsync> b_;
};

}  // namespace tgemm
