// The Hopper kernel. README.md maps its folder. A CTA stays on its SM and works through tiles, in three roles:
//   the producers, one thread for each operand, keep the pipeline of operand tiles full;
//   the loaders, the other warps of their warpgroup, fetch the scales and bias of each tile, or of each stage;
//   the consumers, of one or more warpgroups each, multiply and run the epilogue.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/reduction/reductions.cuh"
#include "kernels/sm90/grouped/producer.cuh"
#include "kernels/sm90/plain/epilogue.cuh"
#include "kernels/sm90/plain/mainloop.cuh"
#include "kernels/sm90/swapped/mainloop.cuh"

namespace tgemm {

template <GemmSpec kSpec, class Instruction>
class Sm90Gemm {
 public:
  TGEMM_DEVICE static void run(const JoinedParams& joined) {
    uint32_t product = 0;
#pragma unroll
    for (int i = 0; i + 1 < kMostJoined; ++i) product += blockIdx.x >= joined.ends[i] ? 1 : 0;
    run(joined.products[product]);
  }

  TGEMM_DEVICE static void run(const Sm90Params& params) {
    if constexpr (!kSpec.grouped) prefetch_operands<kSpec>(params);
    const int warp = warp_index();
    if (warp >= kConsumerWarps) {
      if constexpr (kMovesRegisters) ptx::shrink_registers<kProducerRegisters>();
      if (warp >= kFirstBroadcastLoader) {
        join_cta<kSpec>(params);
        load_broadcasts(params);
      } else if (kSpec.has_scales() && warp == kConsumerWarps + kProducerWarps) {
        if constexpr (kSpec.has_scales()) load_scales<kSpec>(params);
      } else if (warp == kConsumerWarps) {
        load_operand<true>(params);
      } else {
        load_operand<false>(params);
      }
    } else {
      if (warp == 1 && ptx::elect_lane()) prefetch_maps(params);
      if (warp == 0 && ptx::elect_lane()) Barrier::initialise(params.gemm.schedule.cluster_ctas.value);
      join_cta<kSpec>(params);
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
  static constexpr bool kHasBroadcasts = loads_broadcasts(kSpec);

  static constexpr bool kMovesRegisters = moves_registers(kSpec);
  static constexpr int kConsumerRegisters = consumer_registers(kSpec);
  static constexpr int kProducerRegisters = producer_registers(kSpec);

  using Barrier = Barriers<kSpec>;
  using Mainloop =
      Select<kSpec.swapped, SwappedMainloop<kSpec, Instruction>, Sm90Mainloop<kSpec, WgmmaAtom<kSpec, Instruction>>>;
  using Table = typename OutTile<kSpec>::Table;

  template <bool kIsB>
  TGEMM_DEVICE static void load_operand(const Sm90Params& params) {
    if constexpr (kSpec.grouped) produce_groups<kSpec, kIsB>(params);
    else produce<kSpec, kIsB>(params);
  }

  TGEMM_DEVICE static Table table_of(uint32_t consumer) {
    constexpr int kFirst = kMemory.tables;
    constexpr int kBytes = kMemory.table_bytes;
    return Table(shared_memory + kFirst + consumer * kBytes);
  }

  TGEMM_DEVICE static void prefetch_maps(const Sm90Params& params) {
    ptx::prefetch_tensor_map(params.b_maps[0].whole);
    if constexpr (kEpilogue.apart) ptx::prefetch_tensor_map(params.b_maps[1].whole);
    if constexpr (!kSpec.a.gathered) ptx::prefetch_tensor_map(params.a_maps.whole);
    if constexpr (!kSpec.grouped) ptx::prefetch_tensor_map(params.a_maps.edge);
    if constexpr (kSpec.tma_store) ptx::prefetch_tensor_map(params.out_map);
  }

  TGEMM_DEVICE static void load_broadcasts(const Sm90Params& params) {
    if constexpr (kHasBroadcasts) {
      constexpr int kThreads = broadcast_loader_warps(kSpec) * kWarpThreads;
      const int thread = static_cast<int>(threadIdx.x) - kFirstBroadcastLoader * kWarpThreads;
      ptx::wait_for_previous_kernel();
      uint32_t count = 0;
      for (const WorkTile work : scheduler_of<kSpec>(params.gemm)) {
        const uint32_t consumer = count % kConsumers;
        const OutCoord tile = origin_of(params.gemm.epilogue, work);
        ptx::mbarrier_wait(Barrier::broadcasts_empty(consumer), (count / kConsumers + 1) % 2);
        table_of(consumer).template fill<kThreads>(params.gemm.epilogue, tile, thread);
        ptx::mbarrier_arrive(Barrier::broadcasts_full(consumer));
        Program<kEpilogue>::for_each_tile_input([&]<class Input>(Input /*input*/, int /*index*/) {
          InputStaging<Input, kSpec.out_columns()>::template prefetch<kTile.m, kThreads>(params.gemm.epilogue, tile,
                                                                                         thread);
        });
        ++count;
      }
    }
  }

  TGEMM_DEVICE static void consume(const Sm90Params& params, int consumer, int consumer_warp) {
    Mainloop mainloop(params.gemm, consumer, consumer_warp);
    ptx::wait_for_previous_kernel();
    if constexpr (kSpec.grouped) ptx::let_next_kernel_start();

    auto next = scheduler_of<kSpec>(params.gemm).begin();
    const auto leave_to_other_consumer = [&] {
      if constexpr (kConsumers > 1) {
        if (!(next != EndOfWork{})) return;
        mainloop.skip(*next);
        ++next;
      }
    };
    if (consumer > 0) leave_to_other_consumer();
    for (uint32_t count = 0; next != EndOfWork{}; ++count) {
      const WorkTile work = *next;
      ++next;
      typename Mainloop::Accumulator accumulator;
      mainloop.multiply(accumulator, work);
      leave_to_other_consumer();  // here, where its arithmetic overlaps the epilogue

      if constexpr (kHasBroadcasts) ptx::mbarrier_wait(Barrier::broadcasts_full(consumer), count % 2);
      auto epilogue = mainloop.epilogue(accumulator, params);
      static_assert(Reduction<ReductionOf<kSpec>, decltype(epilogue), kSpec>);
      ReductionOf<kSpec>::complete(epilogue, OutTile<kSpec>(params.gemm, work, table_of(consumer)));
      if constexpr (kHasBroadcasts) ptx::mbarrier_arrive(Barrier::broadcasts_empty(consumer));
    }

    // A CTA's shared memory must outlive the stores that read it, and the other CTAs' arrivals at its barriers.
    if (kSpec.tma_store && lane_index() == 0) ptx::tma_store_wait<0>();
    if (params.gemm.schedule.cluster_ctas.value > 1) ptx::sync_cluster();
  }
};

}  // namespace tgemm
