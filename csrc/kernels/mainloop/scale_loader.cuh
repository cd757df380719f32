// The warp of the Hopper kernel that adds each step's block scales to its stage.
#pragma once

#include "kernels/mainloop/pipeline.cuh"
#include "kernels/scheduler/persistent.cuh"
#include "kernels/split_k/finish_rows.cuh"

namespace tgemm {

template <GemmSpec kSpec>
class ScaleLoader {
 public:
  TGEMM_DEVICE static void run(const GemmParams& params) {
    Pipeline<kSpec> pipeline;
    ptx::wait_for_previous_kernel();
    for (const Work work : BlockWork(params.schedule)) {
      const Source source(params, place_of<kSpec>(params, work), lane_index());
      if constexpr (stages_scales_in_registers(kSpec)) {
        load_ahead(pipeline, source, work.first_step, work.first_step + work.steps);
      } else {
        copy(pipeline, source, work.first_step, work.first_step + work.steps);
      }
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  using Source = ScaleSource<kSpec, kWarpThreads>;

  // The math of this many steps takes as long as a load from L2.
  static constexpr int kAhead = kSpec.tile.m * kSpec.tile.n < 256 * 128 && Source::kLoads < 8 ? 2 : 1;

  TGEMM_DEVICE static void copy(Pipeline<kSpec>& pipeline, const Source& source, uint32_t step, uint32_t end) {
#pragma unroll 1
    for (; step < end; ++step) {
      const uint32_t barrier = pipeline.claim();
      pipeline.scales().template fill<true>(source, step);
      ptx::mbarrier_arrive_after_copies(barrier);
      pipeline.advance();
    }
  }

  TGEMM_DEVICE static void load_ahead(Pipeline<kSpec>& pipeline, const Source& source, uint32_t step, uint32_t end) {
#pragma unroll 1
    for (; step < end; step += kAhead) {
      float held[kAhead][Source::kLoads];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        source.for_each(min(step + i, end - 1), [&](int load, int /*entry*/, const float* scale, bool exists) {
          held[i][load] = exists ? *scale : 0;
        });
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (step + i == end) return;
        const uint32_t barrier = pipeline.claim();
        source.for_each(step, [&](int load, int entry, const float* /*scale*/, bool /*exists*/) {
          pipeline.scales().set(entry, held[i][load]);
        });
        __syncwarp();
        if (lane_index() == 0) ptx::mbarrier_arrive(barrier);
        pipeline.advance();
      }
    }
  }
};

}  // namespace tgemm
