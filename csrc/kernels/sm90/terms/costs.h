// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct TermCosts {
  // Cycles of one wgmma.
  double math = 1.32;
  double shortest_wgmma = 7.61;

  // Cycles of a warpgroup's own instructions in one stage.
  double splitting = 319;
  double word_reads = 1.21;
  double per_token = 5.11;
  double per_round = 80.2;
  double per_stage = 102;
  double own_math = 1.05;
  double load_latency = 2.76e+03;

  // Under the power limit, the cycles that an SM spends for each cycle of work and each row from L2.
  double power_per_math = 0.643;
  double power_per_l2_row = 1.26;

  // Cycles of one tile's epilogue.
  double epilogue = 35.2;
  double per_staged_round = 625;
  double per_element = 0.0401;
  double per_heavy_step = 0.1;

  double memory = 1.16;
  double l2 = 1.34;

  // Microseconds.
  double overheads = 0.981;
  double multicast = 0.28;
  double pass_launch = 2.06;
  double pass_bandwidth_share = 1;
};

}  // namespace tgemm
