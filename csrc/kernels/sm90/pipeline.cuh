// The barriers that hand shared memory between the roles of the warp-specialised kernel.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"
#include "device/scales/block_scales.cuh"
#include "device/scales/group_scales.cuh"
#include "kernels/sm90/spec.h"

namespace tgemm {

constexpr int kProducerWarps = 2;

// The other warps of the producers' warpgroup.
constexpr int scale_loader_warps(const GemmSpec& spec) { return spec.has_scales() ? 1 : 0; }
constexpr int broadcast_loader_warps(const GemmSpec& spec) {
  return kWarpgroupWarps - kProducerWarps - scale_loader_warps(spec);
}

constexpr bool loads_broadcasts(const GemmSpec& spec) {
  return Sm90Memory(spec).table_bytes > 0 || spec.epilogue.needs.tile_inputs > 0;
}

template <GemmSpec kSpec>
struct Barriers {
  static constexpr Sm90Memory kMemory{kSpec};
  static constexpr int kStages = kSpec.stages;
  static constexpr int kConsumers = kSpec.tile.consumers;
  static_assert(kStages >= 2 && (2 * kStages + 3 * kConsumers + 2 * kQueueSlots) * 8 <= Sm90Memory::kBarrierBytes);

  TGEMM_DEVICE static uint32_t stage_full(uint32_t stage) { return at(stage); }
  TGEMM_DEVICE static uint32_t stage_empty(uint32_t stage) { return at(kStages + stage); }
  TGEMM_DEVICE static uint32_t broadcasts_full(uint32_t consumer) { return at(2 * kStages + consumer); }
  TGEMM_DEVICE static uint32_t broadcasts_empty(uint32_t consumer) { return at(2 * kStages + kConsumers + consumer); }
  TGEMM_DEVICE static uint32_t turn(uint32_t consumer) { return at(2 * kStages + 2 * kConsumers + consumer); }
  TGEMM_DEVICE static uint32_t work_full(uint32_t slot) { return at(2 * kStages + 3 * kConsumers + slot); }
  TGEMM_DEVICE static uint32_t work_empty(uint32_t slot) { return work_full(kQueueSlots + slot); }

  // By one thread: the instruction takes one address for a whole warp.
  TGEMM_DEVICE static void initialise(uint32_t cluster_ctas) {
    constexpr int kTileWarps = kSpec.tile.warps();
    constexpr int kStageWarps = kTileWarps / kSpec.tile.slices;
    constexpr int kByTma = kSpec.a.gathered ? 1 : kProducerWarps;
    constexpr int kStageLoaders = kByTma + (gathering_warps(kSpec) + scale_loader_warps(kSpec)) * kWarpThreads;
    constexpr int kBroadcastLoaders = broadcast_loader_warps(kSpec) * kWarpThreads;
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(stage_full(stage), kStageLoaders);
      // A producer writes into other CTAs of its cluster, so it waits for the consumers of all.
      ptx::mbarrier_init(stage_empty(stage), kStageWarps * cluster_ctas);
    }
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      ptx::mbarrier_init(broadcasts_full(consumer), kBroadcastLoaders);
      ptx::mbarrier_init(broadcasts_empty(consumer), kTileWarps * kWarpThreads);
      ptx::mbarrier_init(turn(consumer), kTileWarps);
    }
    constexpr int kWorkReaders = kConsumers * kTileWarps + kProducerWarps - 1 + scale_loader_warps(kSpec) +
                                 (loads_broadcasts(kSpec) ? broadcast_loader_warps(kSpec) : 0);
#pragma unroll
    for (int slot = 0; kSpec.grouped && slot < kQueueSlots; ++slot) {
      ptx::mbarrier_init(work_full(slot), 1);
      ptx::mbarrier_init(work_empty(slot), kWorkReaders);
    }
    ptx::fence_mbarrier_init();
  }

 private:
  TGEMM_DEVICE static uint32_t at(uint32_t index) {
    constexpr int kOffset = kMemory.barriers;
    return shared_address(shared_memory) + kOffset + 8 * index;
  }
};

// Every warp calls this once, before it uses a barrier. A grouped product lets the next kernel start only once the
// previous one is complete, which is what makes the next one's groups settled.
template <GemmSpec kSpec>
TGEMM_DEVICE void join_cta(const Sm90Params& params) {
  ptx::sync_cta();
  if (params.gemm.schedule.cluster_ctas.value > 1) ptx::sync_cluster();
  if constexpr (!kSpec.grouped) ptx::let_next_kernel_start();
}

// The stages of a work tile, counted along all of K.
struct StageRange {
  uint32_t first;
  uint32_t end;
};

template <GemmSpec kSpec>
TGEMM_DEVICE StageRange stages_of(const GemmParams& params, const WorkTile& work) {
  constexpr uint32_t kStageK = kSpec.tile.k;
  constexpr uint32_t kPerKTile = kSpec.k_tile() / kStageK;
  const uint32_t end = (work.first_k_tile + work.k_tiles) * kPerKTile;
  return {work.first_k_tile * kPerKTile, kPerKTile == 1 ? end : min(end, ceil_div(params.k, kStageK))};
}

// One role's position in the ring of stages.
template <GemmSpec kSpec>
class Pipeline {
 public:
  TGEMM_DEVICE uint32_t stage() const { return stage_; }
  TGEMM_DEVICE uint32_t a_tile() const { return shared_address(shared_memory) + stage_ * kStageBytes; }
  TGEMM_DEVICE uint32_t b_tile() const { return a_tile() + kABytes; }
  TGEMM_DEVICE int a_offset() const { return stage_ * kStageBytes; }
  TGEMM_DEVICE int b_offset() const { return stage_ * kStageBytes + kABytes; }

  TGEMM_DEVICE ScaleTable<kSpec> scales() const { return ScaleTable<kSpec>(kScales + stage_ * kScaleBytes); }

  // `index` counts stages along K.
  TGEMM_DEVICE GroupTable<kSpec> groups(uint32_t index) const {
    constexpr uint32_t kStageK = kSpec.tile.k;
    return GroupTable<kSpec>(kScales + stage_ * kScaleBytes, index * kStageK);
  }

  // A producer's side. Returns the barrier that says when the stage is full.
  TGEMM_DEVICE uint32_t acquire() const {
    ptx::mbarrier_wait(Barrier::stage_empty(stage_), phase_ ^ 1);
    return Barrier::stage_full(stage_);
  }

  TGEMM_DEVICE void wait_until_full() const {
    ptx::mbarrier_wait(Barrier::stage_full(stage_), phase_);
    if constexpr (kSpec.a.gathered) ptx::fence_for_tma();  // wgmma reads as TMA does, and cp.async does not write so
  }

  // By a whole warp: lane i tells CTA i of the cluster.
  TGEMM_DEVICE static void release(uint32_t stage, uint32_t cluster_ctas) {
    const uint32_t barrier = Barrier::stage_empty(stage);
    const uint32_t lane = lane_index();
    if constexpr (kSpec.split_mode == SplitMode::cluster) {
      if (lane == 0) ptx::mbarrier_arrive(barrier);
    } else if (lane < cluster_ctas) {
      ptx::mbarrier_arrive_in_cluster(ptx::cluster_address(barrier, lane));
    }
  }

  TGEMM_DEVICE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  // By fewer than there are.
  TGEMM_DEVICE void advance(uint32_t stages) {
    stage_ += stages;
    if (stage_ >= kStages) {
      stage_ -= kStages;
      phase_ ^= 1;
    }
  }

  TGEMM_DEVICE void skip(uint32_t stages) {
    stage_ += stages;
    phase_ ^= stage_ / kStages % 2;
    stage_ %= kStages;
  }

 private:
  using Barrier = Barriers<kSpec>;
  static constexpr uint32_t kStages = Barrier::kStages;
  static constexpr uint32_t kABytes = Barrier::kMemory.a_bytes;
  static constexpr uint32_t kStageBytes = Barrier::kMemory.stage_bytes;
  static constexpr uint32_t kScales = Barrier::kMemory.scales;
  static constexpr uint32_t kScaleBytes = kSpec.scale_bytes();

  uint32_t stage_ = 0;
  uint32_t phase_ = 0;  // flips each time round
};

}  // namespace tgemm
