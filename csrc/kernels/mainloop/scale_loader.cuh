// The warp of the Hopper kernel that adds each step's block scales to its stage.
#pragma once

#include "kernels/mainloop/pipeline.cuh"
#include "kernels/scheduler/persistent.cuh"
#include "kernels/split_k/finish_rows.cuh"

namespace tgemm {

template <GemmSpec kSpec>
TGEMM_DEVICE void load_block_scales(const GemmParams& params) {
  Pipeline<kSpec> pipeline;
  ptx::wait_for_previous_kernel();
  for (const Work work : BlockWork(params.schedule)) {
    ScaleSource<kSpec, kWarpThreads> source(params, place_of<kSpec>(params, work), work.first_step, lane_index());
#pragma unroll 1
    for (uint32_t step = 0; step < work.steps; ++step) {
      const uint32_t barrier = pipeline.claim();
      source.template copy_to<true>(pipeline.scales());
      ptx::mbarrier_arrive_after_copies(barrier);
      source.next_block();
      pipeline.advance();
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace tgemm
