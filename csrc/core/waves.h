// How a plan's tiles fall into waves on a device, and how the clusters of a wave share operands through L2.
#pragma once

#include "core/plan.h"

namespace tgemm {

struct OperandReuse {
  int64_t readers;  // how many clusters load each byte
  bool streamed;    // they all do so at one time, so L2 may drop the byte first
};

struct Waves {
  int64_t count;        // as if the last were not split
  int64_t tail_units;   // the leftover units that the last wave splits, or 0
  int64_t tail_rounds;  // how many of their splits a cluster takes, one after another
  OperandReuse a, b;
  int64_t raster_tiles;  // the height of a raster group
};

Waves waves_of(const Plan& plan, const TileCounts& tiles, const DeviceFacts& device);

// With a cluster for each unit of work.
Schedule schedule_of(const Plan& plan, const TileCounts& tiles, int64_t rows, const DeviceFacts& device);

// With as many units as any groups could make of the rows. The device finds which there are.
Schedule grouped_schedule_of(const Plan& plan, const TileCounts& tiles, int64_t rows);

}  // namespace tgemm
