// The Hopper kernel. A block stays on its SM and works through tiles, with its warps in three roles:
//   the producers, one thread for each operand, keep the pipeline of operand tiles full;
//   the term loaders, the other warps of their warpgroup, fetch the scales and bias of each tile;
//   the consumers, one or two teams of warpgroups, multiply and run the epilogue.
#pragma once

#include "kernels/atom/wgmma.cuh"
#include "kernels/epilogue/strip.cuh"
#include "kernels/epilogue/term_table.cuh"
#include "kernels/mainloop/warp_specialised.cuh"
#include "kernels/split_k/cluster.cuh"
#include "kernels/split_k/serial.cuh"

namespace tgemm {

template <Sm90Spec kSpec, class Instruction>
class Sm90Gemm {
 public:
  TGEMM_DEVICE static void run(const Sm90Params& params) {
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp >= kConsumerWarps + kProducerWarps) {
        join_block(params);
        load_terms(params);
      } else if (warp == kConsumerWarps) {
        produce<kSpec, true>(params);
      } else {
        produce<kSpec, false>(params);
      }
    } else {
      if (warp == 1 && ptx::elect_lane()) prefetch_maps(params);
      if (warp == 0 && ptx::elect_lane()) Barrier::initialise(params.schedule.patch_blocks.value);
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
  static constexpr bool kHasTerms = kMemory.table_bytes > 0 || kEpilogue.has_c();

  // An SM has 512 registers for each thread of a warpgroup. A lone consumer gets enough of them at launch.
  static constexpr bool kMovesRegisters = kTile.consumers() > 1;
  static constexpr int kProducerRegisters = kTile.consumers() == 2 ? 40 : 56;
  static constexpr int kConsumerRegisters = kTile.consumers() == 2 ? 232 : 152;

  using Barrier = Barriers<kSpec>;
  using Mainloop = Multiplier<kSpec, WgmmaAtom<kSpec, Instruction>>;
  using Table = TermTable<kEpilogue, kTile.m, kTile.n>;
  using Epilogue = StripEpilogue<kEpilogue, kTile.n, kMemory.out_panels, kSpec.tma_store>;

  TGEMM_DEVICE static Place place_of(const Sm90Params& params, const Work& work) {
    constexpr uint32_t kRows = kTile.m;
    constexpr uint32_t kColumns = kSpec.out_columns();
    return {params.epilogue.batch.index(work.matrix), work.tile_row * kRows, work.tile_column * kColumns};
  }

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
      constexpr int kThreads = kTermLoaderWarps * kWarpThreads;
      const int thread = static_cast<int>(threadIdx.x) - (kConsumerWarps + kProducerWarps) * kWarpThreads;
      ptx::wait_for_previous_kernel();
      uint32_t count = 0;
      for (const Work work : BlockWork(params.schedule)) {
        const uint32_t team = count % kTeams;
        const Place tile = place_of(params, work);
        ptx::mbarrier_wait(Barrier::terms_empty(team), (count / kTeams + 1) % 2);
        table_of(team).template fill<kThreads>(params.epilogue, tile, thread);
        ptx::mbarrier_arrive(Barrier::terms_full(team));
        if constexpr (kEpilogue.has_c()) {
          for (int half = 0; half < Arithmetic<kEpilogue>::kHalves; ++half) {
            CPanel<kEpilogue.c, kSpec.out_columns()>::template prefetch<kTile.m, kThreads>(params.epilogue, tile, half,
                                                                                           thread);
          }
        }
        ++count;
      }
    }
  }

  TGEMM_DEVICE static void consume(const Sm90Params& params, int team, int team_warp) {
    constexpr int kPanels = kMemory.panels;
    constexpr int kWarpPanelBytes = kMemory.warp_panels * kPanelBytes;
    const uint32_t patch_blocks = params.schedule.patch_blocks.value;
    Mainloop mainloop(patch_blocks, team, team_warp / kWarpgroupWarps);
    uint8_t* const panels = shared_memory + kPanels + (team * kTeamWarps + team_warp) * kWarpPanelBytes;
    const Table terms = table_of(team);
    uint32_t tiles_done = 0;
    uint32_t panels_done = 0;
    ptx::wait_for_previous_kernel();

    for (const Work work : BlockWork(params.schedule, team, kTeams)) {
      typename Mainloop::Accumulator sums;
      mainloop.multiply(sums, work.steps);

      Place tile = place_of(params, work);
      if constexpr (kHasTerms) ptx::mbarrier_wait(Barrier::terms_full(team), tiles_done++ % 2);
      if constexpr (kSpec.split == SplitMode::serial) {
        meet_in_workspace<kSpec>(sums, params, work, tile, team_warp, terms);
      } else if constexpr (kSpec.split == SplitMode::cluster) {
        meet_in_cluster<kSpec>(sums, params, work, tile, team_warp, terms);
      } else {
        // Under batched split-K the output is the workspace, with a matrix for each part.
        if constexpr (kSpec.split == SplitMode::batched) {
          tile.batch = {{work.matrix + work.part * params.matrices, 0, 0}};
        }
        Epilogue epilogue(params.epilogue, params.out_map, panels, panels_done);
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
