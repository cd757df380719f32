// The constants of the model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 178;
  double issue_per_column = 0.487;
  double promotion = 112;
  double promotion_per_column = 0.933;
  double block_scaling = 33.8;
  double load_latency = 857;
  double load_per_row = 1.65;
  double multicast_latency = 577;
  double per_multicast = 70.9;
  double per_misaligned_multicast = 0.883;
  double per_misaligned_load = 1.13;
  double per_shared_read = 0.102;  // of two equal tiles, the one that reads less runs cooler
  double per_l2_row = 0.00418;
  double byte_math = 0.935;  // 8-bit instructions against 16-bit ones, for the same bytes
  double sharing_a_cost = 0.0332;
  double two_team_cost = 0.0047;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_microsecond = 1.37e+07;
  double across_lines = 0.463;
  double across_sectors = 2.12;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.461;
  double power_per_l2_row = 0.117;

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 361;
  double per_out_byte = 0.0229;
  double per_term = 0.00274;
  double per_activation = 0.0807;
  double lone_warpgroup_factor = 3.29;
  double narrow_panel_cost = 0.641;
  double misaligned_out_cost = 0.145;
  double without_tma_factor = 3;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 3.05e+06;
  double shared_cost = 0.228;
  double out_byte_weight = 1.5;
  double crossed_cost = 0.726;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.263;
  double drift_cost = 1.62;  // over many waves, blocks drift apart along K, and miss what their neighbours loaded
  double drift_waves = 46.8;
  double drift_bytes = 3.33e+04;
  double uneven_cost = 0.0496;

  // The other families: factors on their instructions' nominal cycles, then cycles.
  double multistage_scalar_math = 1;
  double multistage_mma_math = 0.801;
  double multistage_scalar_loads = 3.05;
  double multistage_mma_loads = 0.479;
  double multistage_latency = 1.24e+03;
  double multistage_epilogue = 2.54e+03;
  double per_slice = 0.0635;
  double multistage_drift_cost = 0.262;
  double multistage_l2_factor = 1.81;
  double lone_block_cost = 0.0954;

  // Microseconds that nothing overlaps.
  double launch = 3.57;
  double first_stage_per_row = 0.00412;
  double patch_sync = 0.286;
  double cluster_meeting = 0.83;
  double cluster_meeting_per_element = 0.000388;
  double reduce_launch = 1.1;
  double reduce_per_part = 0.072;
  double workspace_bytes_per_microsecond = 1.62e+06;
};

}  // namespace tgemm
