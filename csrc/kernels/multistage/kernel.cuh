// The kernel of every family but sm90 and thin. README.md maps its folder.
#pragma once

#include "device/epilogue/staged.cuh"
#include "device/reduction/reductions.cuh"
#include "device/scheduler/grouped.cuh"
#include "kernels/multistage/atoms.cuh"
#include "kernels/multistage/mainloop.cuh"

namespace tgemm {

template <GemmSpec kSpec>
class MultistageGemm {
 public:
  TGEMM_DEVICE static void run(const StridedParams& operands) {
    const GemmParams& params = operands.gemm;
    for (const WorkTile work : scheduler(params)) {
      const OutTile<kSpec> tile(params, work, typename OutTile<kSpec>::Table(shared_memory + kTableOffset));
      Warp warp;
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();

      Mainloop mainloop(operands, work, tile.origin);
      tile.broadcasts.template fill<kThreads>(params.epilogue, tile.origin, threadIdx.x);
      typename Mainloop::Accumulator accumulator;
      mainloop.multiply(accumulator, warp);

      const auto store = [&](uint32_t first_row, Accum<kSpec.epilogue>* rows) {
        warp.template store<kRoundRows, kPitch>(accumulator, first_row, rows + warp.slice() * kRoundRows * kPitch);
      };
      StagedEpilogue<kSpec, kRoundRows, kPitch, decltype(store)> epilogue(shared_memory, store);
      static_assert(Reduction<ReductionOf<kSpec>, decltype(epilogue), kSpec>);
      ReductionOf<kSpec>::complete(epilogue, tile);
    }
  }

 private:
  TGEMM_DEVICE static Scheduler auto scheduler(const GemmParams& params) {
    if constexpr (kSpec.grouped) return GroupTileScheduler<kSpec>(params);
    else return SingleTileScheduler<kSpec>(params.schedule);
  }

  using Mainloop = MultistageMainloop<kSpec, decltype(atom_of<kSpec.family, kSpec.a.mma_type, kSpec.b.mma_type>())>;
  using Warp = typename Mainloop::Warp;
  static constexpr int kThreads = kSpec.tile.threads();
  static constexpr int kRoundRows = MultistageMemory(kSpec).round_rows;
  static constexpr int kPitch = MultistageMemory(kSpec).staging_pitch;
  static constexpr int kTableOffset = MultistageMemory(kSpec).table;
};

}  // namespace tgemm
