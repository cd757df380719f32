// The constants of this kernel's model of time. They are nominal: `python -m benchmarks.planner fit` needs samples.
#pragma once

namespace tgemm {

struct ThinCosts {
  // Instructions, beside one for each product and each value that is widened.
  double per_load = 4;
  double per_shuffle = 2;
  double per_thread = 120;  // to find its tile, twice
  double per_quad = 40;

  // Cycles.
  double latency = 800;
  double per_line = 1;  // that a warp's load meets in L1

  double l2_bytes_per_sm_cycle = 40;
  double bandwidth_share = 0.9;

  // Microseconds that nothing overlaps.
  double launch = 3;
  double reduce_launch = 1.3;
  double reduce_per_split = 0.07;
};

}  // namespace tgemm
