// The Schedulers: how CTAs walk through a Schedule.
#pragma once

#include "core/spec.h"
#include "device/prelude.cuh"

namespace tgemm {

struct EndOfWork {};

// The CTA's index among those of its product.
template <GemmSpec kSpec>
TGEMM_DEVICE uint32_t own_cta(const Schedule& schedule) {
  return blockIdx.x - (kSpec.is_joined() ? schedule.first_cta : 0);
}

// The clusters of a grid that stays on the GPU take the units in turn. Each has at least one.
template <GemmSpec kSpec>
class PersistentScheduler {
 public:
  TGEMM_DEVICE explicit PersistentScheduler(const Schedule& schedule)
      : schedule_(schedule), rank_(rank_of(schedule, own_cta<kSpec>(schedule))), unit_(rank_.cluster) {}

  TGEMM_DEVICE PersistentScheduler begin() const { return *this; }
  TGEMM_DEVICE static EndOfWork end() { return {}; }
  TGEMM_DEVICE bool operator!=(EndOfWork /*end*/) const { return unit_ < schedule_.units; }
  TGEMM_DEVICE void operator++() { unit_ += schedule_.clusters; }

  TGEMM_DEVICE WorkTile operator*() const {
    constexpr TileShape kShape = kSpec.out_shape();
    if constexpr (kSpec.varies_by_launch()) {
      WorkTile work = locate(schedule_, {schedule_.tile_rows, kShape.columns}, unit_, rank_);
      work.row_end = min(work.row_end, work.row + schedule_.tile_rows);
      return work;
    } else {
      return locate(schedule_, kShape, unit_, rank_);
    }
  }

 private:
  const Schedule& schedule_;
  CtaRank rank_;
  uint32_t unit_;
};

// The grid has a CTA for each unit.
template <GemmSpec kSpec>
class SingleTileScheduler {
 public:
  TGEMM_DEVICE explicit SingleTileScheduler(const Schedule& schedule) : schedule_(schedule) {}

  TGEMM_DEVICE SingleTileScheduler begin() const { return *this; }
  TGEMM_DEVICE static EndOfWork end() { return {}; }
  TGEMM_DEVICE bool operator!=(EndOfWork /*end*/) const { return !done_; }
  TGEMM_DEVICE void operator++() { done_ = true; }

  TGEMM_DEVICE WorkTile operator*() const {
    constexpr TileShape kShape = kSpec.out_shape();
    return locate(schedule_, kShape, blockIdx.x, {});
  }

 private:
  const Schedule& schedule_;
  bool done_ = false;
};

}  // namespace tgemm
