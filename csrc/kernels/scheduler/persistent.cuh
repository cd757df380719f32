#pragma once

#include "kernels/device.cuh"
#include "kernels/scheduler/work.h"

namespace tgemm {

// The work of one block of a persistent grid, as a range. With several teams, it is one team's share.
class BlockWork {
 public:
  TGEMM_DEVICE explicit BlockWork(const Schedule& schedule, uint32_t team = 0, uint32_t teams = 1)
      : schedule_(schedule),
        seat_(seat_of(schedule, blockIdx.x)),
        unit_(seat_.cluster + team * schedule.clusters),
        stride_(teams * schedule.clusters) {}

  TGEMM_DEVICE bool done() const { return unit_ >= schedule_.units; }

  struct End {};
  TGEMM_DEVICE BlockWork begin() const { return *this; }
  TGEMM_DEVICE static End end() { return {}; }
  TGEMM_DEVICE bool operator!=(End /*end*/) const { return !done(); }
  TGEMM_DEVICE void operator++() { unit_ += stride_; }
  TGEMM_DEVICE Work operator*() const { return locate(schedule_, unit_, seat_); }

 private:
  const Schedule& schedule_;
  Seat seat_;
  uint32_t unit_;
  uint32_t stride_;
};

}  // namespace tgemm
