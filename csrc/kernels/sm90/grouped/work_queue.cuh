// The Schedulers of a grouped product. One warp finds the CTA's tiles, and hands them to the other roles through a
// ring in shared memory, so that those spend no registers on the search.
#pragma once

#include "device/concepts.cuh"
#include "device/scheduler/grouped.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace tgemm {

template <GemmSpec kSpec>
TGEMM_DEVICE GroupTile& queued_tile(uint32_t slot) {
  constexpr int kOffset = Sm90Memory(kSpec).queue;
  return reinterpret_cast<GroupTile*>(shared_memory + kOffset)[slot];
}

// For the whole warp that finds the tiles.
template <GemmSpec kSpec>
class WorkFinder {
 public:
  TGEMM_DEVICE explicit WorkFinder(const GemmParams& params) : params_(params), window_(params), unit_(blockIdx.x) {
    publish();
  }

  TGEMM_DEVICE WorkFinder begin() const { return *this; }
  TGEMM_DEVICE static EndOfWork end() { return {}; }
  TGEMM_DEVICE bool operator!=(EndOfWork /*end*/) const { return tile_.matrix != GroupTile::kEnd; }
  TGEMM_DEVICE WorkTile operator*() const { return tile_.work<kSpec>(params_); }

  TGEMM_DEVICE void operator++() {
    claim_unit();
    publish();
  }

 private:
  // Tiles of few rows take less time, so in a long list whoever is free should take the next.
  TGEMM_DEVICE void claim_unit() {
    if (uint32_t* const claimed = params_.groups.claimed)
      unit_ = __shfl_sync(~0U, lane_index() == 0 ? atomicAdd(claimed, 1) : 0, 0);
    unit_ += gridDim.x;
  }

  TGEMM_DEVICE void publish() {
    while (window_.is_rest(tile_ = window_.locate(unit_))) {
      window_.template write_zeros<kWarpThreads>(tile_, lane_index());
      claim_unit();
    }
    const uint32_t slot = count_ % kQueueSlots;
    if (lane_index() == 0) {
      ptx::mbarrier_wait(Barriers<kSpec>::work_empty(slot), (count_ / kQueueSlots + 1) % 2);
      queued_tile<kSpec>(slot) = tile_;
      ptx::mbarrier_arrive(Barriers<kSpec>::work_full(slot));
    }
    __syncwarp();
    ++count_;
  }

  const GemmParams& params_;
  GroupWindow<kSpec> window_;
  uint32_t unit_;
  uint32_t count_ = 0;
  GroupTile tile_;
};

// For every other warp, whole. It waits for a tile only when asked whether there is one: the finder publishes the next
// after it has loaded the last, which may need this warp's work first.
template <GemmSpec kSpec>
class WorkQueue {
 public:
  TGEMM_DEVICE explicit WorkQueue(const GemmParams& params) : params_(params) {}

  TGEMM_DEVICE WorkQueue begin() const { return *this; }
  TGEMM_DEVICE static EndOfWork end() { return {}; }

  TGEMM_DEVICE bool operator!=(EndOfWork /*end*/) const {
    ptx::mbarrier_wait(Barriers<kSpec>::work_full(slot()), count_ / kQueueSlots % 2);
    return queued_tile<kSpec>(slot()).matrix != GroupTile::kEnd;
  }

  TGEMM_DEVICE WorkTile operator*() const { return queued_tile<kSpec>(slot()).template work<kSpec>(params_); }

  TGEMM_DEVICE void operator++() {
    __syncwarp();
    if (lane_index() == 0) ptx::mbarrier_arrive(Barriers<kSpec>::work_empty(slot()));
    ++count_;
  }

 private:
  TGEMM_DEVICE uint32_t slot() const { return count_ % kQueueSlots; }

  const GemmParams& params_;
  uint32_t count_ = 0;
};

template <GemmSpec kSpec>
TGEMM_DEVICE Scheduler auto scheduler_of(const GemmParams& params) {
  if constexpr (kSpec.grouped) return WorkQueue<kSpec>(params);
  else return PersistentScheduler<kSpec>(params.schedule);
}

}  // namespace tgemm
