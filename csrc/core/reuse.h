// How the clusters of a launch share operands through L2.
#pragma once

#include "core/plan.h"

namespace tgemm {

struct OperandReuse {
  int64_t readers;  // how many clusters load each byte
  bool streamed;    // they all do so at one time, so L2 may drop the byte first
};

struct Reuse {
  OperandReuse a, b;
  int64_t raster_tiles;  // the height of the schedule's raster groups
  int64_t waves;
};

Reuse reuse_of(const Plan& plan, const TileCounts& tiles, const DeviceFacts& device);

}  // namespace tgemm
