// The Hopper kernel. A block stays on its SM and works through tiles, with its warps in three roles:
//   the producers, one thread for each operand, keep the pipeline of operand tiles full;
//   the loaders, the other warps of their warpgroup, fetch the scales and bias of each tile, or of each k-tile;
//   the consumers, one or two consumers of warpgroups, multiply and run the epilogue.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/reduction/reductions.cuh"
#include "kernels/sm90/epilogue.cuh"
#include "kernels/sm90/mainloop.cuh"
#include "kernels/sm90/producer.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tgemm {

template <GemmSpec kSpec, class Instruction>
class Sm90Gemm {
 public:
  TGEMM_DEVICE static void run(const Sm90Params& params) {
    prefetch_operands(params);
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp >= kFirstBroadcastLoader) {
        join_cta(params);
        load_broadcasts(params);
      } else if (kSpec.block_scales.any() && warp == kConsumerWarps + kProducerWarps) {
        join_cta(params);
        if constexpr (kSpec.block_scales.any()) load_block_scales<kSpec>(params.gemm);
      } else if (warp == kConsumerWarps) {
        produce<kSpec, true>(params);
      } else {
        produce<kSpec, false>(params);
      }
    } else {
      if (warp == 1 && ptx::elect_lane()) prefetch_maps(params);
      if (warp == 0 && ptx::elect_lane()) Barrier::initialise(params.gemm.schedule.cluster_ctas.value);
      join_cta(params);
      if constexpr (kMovesRegisters) ptx::grow_registers<kConsumerRegisters>();
      consume(params, warp / kTileWarps, warp % kTileWarps);
    }
  }

 private:
  static constexpr Tile kTile = kSpec.tile;
  static constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  static constexpr Sm90Memory kMemory{kSpec};
  static constexpr int kConsumers = kTile.consumers;
  static constexpr int kTileWarps = kTile.warps();
  static constexpr int kConsumerWarps = kConsumers * kTileWarps;
  static constexpr int kFirstBroadcastLoader = kConsumerWarps + kProducerWarps + scale_loader_warps(kSpec);
  static constexpr bool kHasBroadcasts = kMemory.table_bytes > 0 || kEpilogue.has_c();

  // A lone consumer gets enough registers at launch.
  static constexpr bool kMovesRegisters = consumer_warpgroups(kTile) > 1;
  static constexpr int kConsumerRegisters = consumer_registers(kTile);
  static constexpr int kProducerRegisters = consumer_warpgroups(kTile) == 2 ? 40 : 56;

  using Barrier = Barriers<kSpec>;
  using Mainloop = Sm90Mainloop<kSpec, WgmmaAtom<kSpec, Instruction>>;
  using Table = BroadcastTable<kEpilogue, kTile.m, kTile.n>;
  using Epilogue = SubtileEpilogue<kEpilogue, kTile.n, kMemory.out_buffers, kSpec.tma_store>;

  TGEMM_DEVICE static Table table_of(uint32_t consumer) {
    constexpr int kFirst = kMemory.tables;
    constexpr int kBytes = kMemory.table_bytes;
    return Table(shared_memory + kFirst + consumer * kBytes);
  }

  TGEMM_DEVICE static void prefetch_maps(const Sm90Params& params) {
    ptx::prefetch_tensor_map(params.b_maps.whole);
    ptx::prefetch_tensor_map(params.a_maps.whole);
    ptx::prefetch_tensor_map(params.a_maps.edge);
    if constexpr (kSpec.tma_store) ptx::prefetch_tensor_map(params.out_map);
  }

  TGEMM_DEVICE static void load_broadcasts(const Sm90Params& params) {
    if constexpr (kHasBroadcasts) {
      constexpr int kThreads = broadcast_loader_warps(kSpec) * kWarpThreads;
      const int thread = static_cast<int>(threadIdx.x) - kFirstBroadcastLoader * kWarpThreads;
      ptx::wait_for_previous_kernel();
      uint32_t count = 0;
      for (const WorkTile work : PersistentScheduler(params.gemm.schedule)) {
        const uint32_t consumer = count % kConsumers;
        const Coord tile = tile_origin<kSpec>(params.gemm, work);
        ptx::mbarrier_wait(Barrier::broadcasts_empty(consumer), (count / kConsumers + 1) % 2);
        table_of(consumer).template fill<kThreads>(params.gemm.epilogue, tile, thread);
        ptx::mbarrier_arrive(Barrier::broadcasts_full(consumer));
        if constexpr (kEpilogue.has_c()) {
          for (int half = 0; half < Arithmetic<kEpilogue>::kHalves; ++half) {
            CStaging<kEpilogue.c, kSpec.out_columns()>::template prefetch<kTile.m, kThreads>(params.gemm.epilogue, tile,
                                                                                             half, thread);
          }
        }
        ++count;
      }
    }
  }

  // A block of a cluster split has one unit of work, so the pipeline's stages are free to hold its accumulators.
  TGEMM_DEVICE static void share_with_cluster(const typename Mainloop::Accumulator& accumulators,
                                              const GemmParams& params, const WorkTile& work, int consumer_warp,
                                              const Table& broadcasts) {
    constexpr int kPitch = kTile.n + Sm90Memory::kClusterPadding;
    constexpr int kOutColumns = kSpec.out_columns();
    static_assert(kTile.m * kPitch * 4 <= kMemory.staging);
    auto* const own = reinterpret_cast<Accum<kEpilogue>*>(shared_memory);
    const Coord tile = tile_origin<kSpec>(params, work);
    ptx::sync_threads<kConsumerBarrier, kTile.threads()>();  // the other warps may still be reading the stages
    write_subtiles<kSpec>(accumulators, params.epilogue, tile, consumer_warp, own, kPitch, kOutColumns);
    reduce_in_cluster<kSpec, kTile.m, kPitch>(params, work, tile, 0, broadcasts, own);
  }

  TGEMM_DEVICE static void consume(const Sm90Params& params, int consumer, int consumer_warp) {
    constexpr int kBuffers = kMemory.staging;
    constexpr int kWarpStagingBytes = kMemory.warp_buffers * kStagingBytes;
    const uint32_t cluster_ctas = params.gemm.schedule.cluster_ctas.value;
    Mainloop mainloop(cluster_ctas, consumer, consumer_warp);
    uint8_t* const staging = shared_memory + kBuffers + (consumer * kTileWarps + consumer_warp) * kWarpStagingBytes;
    const Table broadcasts = table_of(consumer);
    uint32_t tiles_done = 0;
    uint32_t buffers_stored = 0;
    ptx::wait_for_previous_kernel();

    for (const WorkTile work : PersistentScheduler(params.gemm.schedule, consumer, kConsumers)) {
      typename Mainloop::Accumulator accumulators;
      mainloop.multiply(accumulators, work.k_tiles);

      Coord tile = tile_origin<kSpec>(params.gemm, work);
      if constexpr (kHasBroadcasts) ptx::mbarrier_wait(Barrier::broadcasts_full(consumer), tiles_done++ % 2);
      if constexpr (kSpec.split_mode == SplitMode::serial) {
        const Partials& partials = params.gemm.partials;
        write_subtiles<kSpec>(accumulators, params.gemm.epilogue, tile, consumer_warp,
                              tile.in<Accum<kEpilogue>>(partials.view) + work.split * partials.split_stride,
                              partials.view.row_stride, partials.half_stride);
        finish_if_last<kSpec>(params.gemm, work, tile, broadcasts);
      } else if constexpr (kSpec.split_mode == SplitMode::cluster) {
        share_with_cluster(accumulators, params.gemm, work, consumer_warp, broadcasts);
      } else {
        // Under batched split-K the output is the workspace, with a matrix for each split.
        if constexpr (kSpec.split_mode == SplitMode::batched) {
          tile.batch = {{work.matrix + work.split * params.matrices, 0, 0}};
        }
        Epilogue epilogue(params.gemm.epilogue, params.out_map, staging, buffers_stored);
#pragma unroll
        for (int block = 0; block < Mainloop::kMmaRows; ++block) {
          epilogue.store(accumulators[block], tile, subtile_row<kTile>(consumer_warp, block), broadcasts);
        }
      }
      if constexpr (kHasBroadcasts) ptx::mbarrier_arrive(Barrier::broadcasts_empty(consumer));
    }

    // A block's shared memory must outlive the stores that read it, and the other blocks' use of it.
    if (kSpec.tma_store && lane_index() == 0) ptx::tma_store_wait<0>();
    if (kSpec.split_mode == SplitMode::cluster || cluster_ctas > 1) ptx::sync_cluster();
  }
};

}  // namespace tgemm
