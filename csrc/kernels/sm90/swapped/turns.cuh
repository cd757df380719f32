// Warpgroups that wait for their own instructions fall into step: all multiply, and then all leave the tensor cores
// idle. Taking turns keeps them apart. It pays where they also dequantise.
#pragma once

#include "device/reduction/quads.cuh"
#include "kernels/sm90/spec.h"

namespace tgemm {

// Each warpgroup of a tile must take as many turns as the others, so slices have none.
template <GemmSpec kSpec>
class WarpgroupTurns {
 public:
  TGEMM_DEVICE explicit WarpgroupTurns(int warp) : own_(warp / kWarpgroupWarps) {
    if (own_ == kCount - 1) pass();
  }

  TGEMM_DEVICE void take() const {
    if constexpr (kCount > 1) ptx::sync_warpgroups(kFirstBarrier + own_);
  }

  TGEMM_DEVICE void pass() const {
    if constexpr (kCount > 1) ptx::arrive_for_warpgroup(kFirstBarrier + (own_ + 1 == kCount ? 0 : own_ + 1));
  }

 private:
  static constexpr bool kPays = kSpec.promote && is_low_bit(kSpec.a.type, kSpec.b.type) && kSpec.tile.slices == 1;
  static constexpr int kCount = kPays ? consumer_warpgroups(kSpec.tile) : 1;
  static constexpr int kFirstBarrier = kConsumerBarrier + 1 + kCount;  // behind each warpgroup's own

  int own_;
};

}  // namespace tgemm
