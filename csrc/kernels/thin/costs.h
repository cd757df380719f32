// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct ThinCosts {
  // Instructions, beside one for each product and each value that is widened.
  double per_load = 12.4;
  double per_shuffle = 11.6;
  double per_thread = 43.2;  // to find its tile, twice
  double per_quad = 3.06;

  // Cycles.
  double latency = 804;
  double latency_per_load = 93;
  double latency_per_quad = 1.21e+03;
  double per_line = 0.485;  // that a warp's load meets in L1
  double per_stored_line = 5.27;

  double l2_bytes_per_sm_cycle = 47.9;
  double lost_bytes_per_run = 10.4;
  double bandwidth_share = 0.809;

  // Microseconds that nothing overlaps.
  double launch = 2.15;
  double reduce_launch = 1.77;
  double reduce_per_split = 0.0392;
};

}  // namespace tgemm
