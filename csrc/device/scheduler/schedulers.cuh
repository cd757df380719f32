// How CTAs walk through a Schedule.
#pragma once

#include "device/prelude.cuh"
#include "device/scheduler/schedule.h"

namespace tgemm {

// The work of one block of a persistent grid, as a range. With several consumers, it is one consumer's share.
class PersistentScheduler {
 public:
  TGEMM_DEVICE explicit PersistentScheduler(const Schedule& schedule, uint32_t consumer = 0, uint32_t consumers = 1)
      : schedule_(schedule),
        rank_(rank_of(schedule, blockIdx.x)),
        unit_(rank_.cluster + consumer * schedule.clusters),
        stride_(consumers * schedule.clusters) {}

  TGEMM_DEVICE bool done() const { return unit_ >= schedule_.units; }

  struct End {};
  TGEMM_DEVICE PersistentScheduler begin() const { return *this; }
  TGEMM_DEVICE static End end() { return {}; }
  TGEMM_DEVICE bool operator!=(End /*end*/) const { return !done(); }
  TGEMM_DEVICE void operator++() { unit_ += stride_; }
  TGEMM_DEVICE WorkTile operator*() const { return locate(schedule_, unit_, rank_); }

 private:
  const Schedule& schedule_;
  CtaRank rank_;
  uint32_t unit_;
  uint32_t stride_;
};

}  // namespace tgemm
