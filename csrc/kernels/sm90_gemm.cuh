// The Hopper kernel. A block stays on its SM and works through tiles, with its warps in three roles:
//   the producers, one thread for each operand, keep the pipeline of operand tiles full;
//   the loaders, the other warps of their warpgroup, fetch the scales and bias of each tile, or of each step;
//   the consumers, one or two teams of warpgroups, multiply and run the epilogue.
#pragma once

#include "kernels/atom/wgmma.cuh"
#include "kernels/epilogue/strip.cuh"
#include "kernels/epilogue/term_table.cuh"
#include "kernels/mainloop/head_start.cuh"
#include "kernels/mainloop/scale_loader.cuh"
#include "kernels/mainloop/warp_specialised.cuh"
#include "kernels/split_k/cluster.cuh"
#include "kernels/split_k/serial.cuh"

namespace tgemm {

template <GemmSpec kSpec, class Instruction>
class Sm90Gemm {
 public:
  TGEMM_DEVICE static void run(const Sm90Params& params) {
    prefetch_heads(params);
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp >= kFirstTermLoader) {
        join_block(params);
        load_terms(params);
      } else if (kSpec.block_scales.any() && warp == kConsumerWarps + kProducerWarps) {
        join_block(params);
        if constexpr (kSpec.block_scales.any()) load_block_scales<kSpec>(params.gemm);
      } else if (warp == kConsumerWarps) {
        produce<kSpec, true>(params);
      } else {
        produce<kSpec, false>(params);
      }
    } else {
      if (warp == 1 && ptx::elect_lane()) prefetch_maps(params);
      if (warp == 0 && ptx::elect_lane()) Barrier::initialise(params.gemm.schedule.patch_blocks.value);
      join_block(params);
      if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
      consume(params, warp / kTeamWarps, warp % kTeamWarps);
    }
  }

 private:
  static constexpr Tile kTile = kSpec.tile;
  static constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  static constexpr Sm90Memory kMemory{kSpec};
  static constexpr int kTeams = kTile.teams;
  static constexpr int kTeamWarps = kTile.team_warps();
  static constexpr int kConsumerWarps = kTeams * kTeamWarps;
  static constexpr int kFirstTermLoader = kConsumerWarps + kProducerWarps + scale_loader_warps(kSpec);
  static constexpr bool kHasTerms = kMemory.table_bytes > 0 || kEpilogue.has_c();

  // A lone consumer gets enough registers at launch.
  static constexpr bool kMovesRegisters = consumer_warpgroups(kTile) > 1;
  static constexpr int kConsumerRegisters = consumer_registers(kTile);
  static constexpr int kProducerRegisters = consumer_warpgroups(kTile) == 2 ? 40 : 56;

  using Barrier = Barriers<kSpec>;
  using Mainloop = Multiplier<kSpec, WgmmaAtom<kSpec, Instruction>>;
  using Table = TermTable<kEpilogue, kTile.m, kTile.n>;
  using Epilogue = StripEpilogue<kEpilogue, kTile.n, kMemory.out_panels, kSpec.tma_store>;

  TGEMM_DEVICE static Table table_of(uint32_t team) {
    constexpr int kFirst = kMemory.tables;
    constexpr int kBytes = kMemory.table_bytes;
    return Table(shared_memory + kFirst + team * kBytes);
  }

  TGEMM_DEVICE static void prefetch_maps(const Sm90Params& params) {
    ptx::prefetch_tensor_map(params.b_maps.whole);
    ptx::prefetch_tensor_map(params.a_maps.whole);
    ptx::prefetch_tensor_map(params.a_maps.edge);
    if constexpr (kSpec.tma_store) ptx::prefetch_tensor_map(params.out_map);
  }

  TGEMM_DEVICE static void load_terms(const Sm90Params& params) {
    if constexpr (kHasTerms) {
      constexpr int kThreads = term_loader_warps(kSpec) * kWarpThreads;
      const int thread = static_cast<int>(threadIdx.x) - kFirstTermLoader * kWarpThreads;
      ptx::wait_for_previous_kernel();
      uint32_t count = 0;
      for (const Work work : BlockWork(params.gemm.schedule)) {
        const uint32_t team = count % kTeams;
        const Place tile = place_of<kSpec>(params.gemm, work);
        ptx::mbarrier_wait(Barrier::terms_empty(team), (count / kTeams + 1) % 2);
        table_of(team).template fill<kThreads>(params.gemm.epilogue, tile, thread);
        ptx::mbarrier_arrive(Barrier::terms_full(team));
        if constexpr (kEpilogue.has_c()) {
          for (int half = 0; half < Arithmetic<kEpilogue>::kHalves; ++half) {
            CPanel<kEpilogue.c, kSpec.out_columns()>::template prefetch<kTile.m, kThreads>(params.gemm.epilogue, tile,
                                                                                           half, thread);
          }
        }
        ++count;
      }
    }
  }

  // A block of a cluster split has one unit of work, so the pipeline's stages are free to hold its sums.
  TGEMM_DEVICE static void share_with_cluster(const typename Mainloop::Accumulator& sums, const GemmParams& params,
                                              const Work& work, int team_warp, const Table& terms) {
    constexpr int kPitch = kTile.n + Sm90Memory::kClusterPadding;
    constexpr int kOutColumns = kSpec.out_columns();
    static_assert(kTile.m * kPitch * 4 <= kMemory.panels);
    auto* const own = reinterpret_cast<Sum<kEpilogue>*>(shared_memory);
    const Place tile = place_of<kSpec>(params, work);
    ptx::sync_threads<kTeamBarrier, kTile.team_threads()>();  // the other warps may still be reading the stages
    write_strips<kSpec>(sums, params.epilogue, tile, team_warp, own, kPitch, kOutColumns);
    meet_in_cluster<kSpec, kTile.m, kPitch>(params, work, tile, 0, terms, own);
  }

  TGEMM_DEVICE static void consume(const Sm90Params& params, int team, int team_warp) {
    constexpr int kPanels = kMemory.panels;
    constexpr int kWarpPanelBytes = kMemory.warp_panels * kPanelBytes;
    const uint32_t patch_blocks = params.gemm.schedule.patch_blocks.value;
    Mainloop mainloop(patch_blocks, team, team_warp);
    uint8_t* const panels = shared_memory + kPanels + (team * kTeamWarps + team_warp) * kWarpPanelBytes;
    const Table terms = table_of(team);
    uint32_t tiles_done = 0;
    uint32_t panels_done = 0;
    ptx::wait_for_previous_kernel();

    for (const Work work : BlockWork(params.gemm.schedule, team, kTeams)) {
      typename Mainloop::Accumulator sums;
      mainloop.multiply(sums, work.steps);

      Place tile = place_of<kSpec>(params.gemm, work);
      if constexpr (kHasTerms) ptx::mbarrier_wait(Barrier::terms_full(team), tiles_done++ % 2);
      if constexpr (kSpec.split == SplitMode::serial) {
        const Partials& partials = params.gemm.partials;
        write_strips<kSpec>(sums, params.gemm.epilogue, tile, team_warp,
                            tile.in<Sum<kEpilogue>>(partials.view) + work.part * partials.part_stride,
                            partials.view.row_stride, partials.half_stride);
        finish_if_last<kSpec>(params.gemm, work, tile, terms);
      } else if constexpr (kSpec.split == SplitMode::cluster) {
        share_with_cluster(sums, params.gemm, work, team_warp, terms);
      } else {
        // Under batched split-K the output is the workspace, with a matrix for each part.
        if constexpr (kSpec.split == SplitMode::batched) {
          tile.batch = {{work.matrix + work.part * params.matrices, 0, 0}};
        }
        Epilogue epilogue(params.gemm.epilogue, params.out_map, panels, panels_done);
#pragma unroll
        for (int block = 0; block < Mainloop::kBlocks; ++block) {
          epilogue.store(sums[block], tile, strip_row<kTile>(team_warp, block), terms);
        }
      }
      if constexpr (kHasTerms) ptx::mbarrier_arrive(Barrier::terms_empty(team));
    }

    // A block's shared memory must outlive the stores that read it, and the other blocks' use of it.
    if (kSpec.tma_store && lane_index() == 0) ptx::tma_store_wait<0>();
    if (kSpec.split == SplitMode::cluster || patch_blocks > 1) ptx::meet_cluster();
  }
};

}  // namespace tgemm
