// The kernel for products that are bound by memory, and too thin to fill a tile. README.md maps its folder.
#pragma once

#include "device/reduction/quads.cuh"
#include "kernels/thin/mainloop.cuh"

namespace tgemm {

template <GemmSpec kSpec>
class ThinGemm {
 public:
  TGEMM_DEVICE static void run(const StridedParams& operands) {
    const GemmParams& params = operands.gemm;
    const int thread = static_cast<int>(threadIdx.x);
    constexpr Teams kLayout(kSpec);
    const int team = kLayout.team_of(thread);
    const int slice = kLayout.slice_of(thread);
    // A team that the last CTA has no work for repeats another's, as all must reach the shuffles and the barrier.
    const WorkTile work = work_of(params, min(unit_of(team), params.schedule.units - 1));
    Mainloop mainloop(operands, work, slice);
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();

    typename Mainloop::Accumulator accumulator;
    mainloop.multiply(accumulator);
    add_lanes(accumulator);
    if (slice % kTeamLanes == 0) hand_over(accumulator, team, slice / kTeamLanes);
    __syncthreads();
    // Now neighbouring threads take neighbouring tiles, whatever they read, so that their stores adjoin.
    finish(params, thread % kTeams, thread / kTeams);
  }

 private:
  using Mainloop = ThinMainloop<kSpec>;
  using Sums = Quad<kSpec.epilogue>;
  static constexpr int kRows = Mainloop::kRows;
  static constexpr int kHalves = Mainloop::kHalves;
  static constexpr int kSlices = kSpec.tile.slices;
  static constexpr int kTeams = Teams(kSpec).count;
  static constexpr int kTeamLanes = Teams(kSpec).lanes();
  static constexpr int kTeamWarps = Teams(kSpec).warps();

  TGEMM_DEVICE static uint32_t unit_of(int team) { return blockIdx.x * kTeams + team; }

  TGEMM_DEVICE static WorkTile work_of(const GemmParams& params, uint32_t unit) {
    constexpr TileShape kShape = kSpec.out_shape();
    return locate(params.schedule, kShape, unit, {});
  }

  TGEMM_DEVICE static Sums& staged(int warp, int row, int half, int team) {
    return reinterpret_cast<Sums*>(shared_memory)[((warp * kRows + row) * kHalves + half) * kTeams + team];
  }

  TGEMM_DEVICE static void add_lanes(typename Mainloop::Accumulator& accumulator) {
    constexpr int kDistance = Teams(kSpec).lane_distance();
#pragma unroll
    for (int lanes = 1; lanes < kTeamLanes; lanes *= 2) {
#pragma unroll
      for (auto& row : accumulator) {
#pragma unroll
        for (auto& sum : row) sum = add(sum, __shfl_xor_sync(~0U, sum, lanes * kDistance));
      }
    }
  }

  TGEMM_DEVICE static void hand_over(const typename Mainloop::Accumulator& accumulator, int team, int warp) {
#pragma unroll
    for (int i = 0; i < kRows * kHalves; ++i) {
      const auto* const sums = accumulator[i / kHalves] + i % kHalves * kQuad;
      staged(warp, i / kHalves, i % kHalves, team) = {{sums[0], sums[1], sums[2], sums[3]}};
    }
  }

  // Adds the warps of a team in their order. A split's sums go to the workspace, for the reduce kernel.
  TGEMM_DEVICE static void finish(const GemmParams& params, int team, int first_row) {
    if (unit_of(team) >= params.schedule.units) return;
    const EpilogueParams& epilogue = params.epilogue;
    const WorkTile work = work_of(params, unit_of(team));
#pragma unroll 1
    for (int row = first_row; row < kRows; row += kSlices) {
      const OutCoord coord = origin_of(epilogue, work).moved(row, 0);
      if (!coord.has_row()) return;
      Sums sums[kHalves];
      sum_splits<1>(sums, kTeamWarps, [&](int warp, int half) { return staged(warp, row, half, team); });
      if constexpr (kSpec.split_mode == SplitMode::batched) {
        auto* const first_split = coord.in<typename Mainloop::Value>(params.partials.view);
        *reinterpret_cast<Sums*>(first_split + work.split * params.partials.split_stride) = sums[0];
      } else {
        finish_quad<kSpec.epilogue>(epilogue, coord, sums, load_row<kSpec.epilogue>(epilogue, coord), [&](int i) {
          return load_column<kSpec.epilogue>(epilogue, coord.batch, coord.column + i);
        });
      }
    }
  }
};

}  // namespace tgemm
