// The constants of the model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 196;
  double issue_per_column = 0.269;
  double promotion = 84.3;
  double promotion_per_column = 1.15;
  double block_scaling = 59.8;
  double load_latency = 601;
  double load_per_row = 1.5;
  double multicast_latency = 507;
  double per_multicast = 48.1;
  double per_misaligned_multicast = 0.328;
  double per_misaligned_load = 0.516;
  double per_shared_read = 0.204;  // of two equal tiles, the one that reads less runs cooler
  double per_l2_row = 0.00376;
  double byte_math = 0.876;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.116;
  double misaligned_sharing_b_cost = 0.0496;
  double per_l2_row_over_waves = 0.561;
  double sharing_a_cost = 0.0239;
  double two_team_cost = 0.00254;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_microsecond = 1.81e+07;
  double across_lines = 1.33;
  double across_sectors = 4.69;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.402;
  double power_per_l2_row = 0.115;

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 415;
  double per_out_byte = 0.0334;
  double per_term = 0.00197;
  double per_activation = 0.178;
  double lone_warpgroup_factor = 2.58;
  double narrow_panel_cost = 0.542;
  double misaligned_out_cost = 0.0547;
  double without_tma_factor = 1.08;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 3.54e+06;
  double shared_cost = 0.264;
  double out_byte_weight = 0.972;
  double scattered_out_cost = 0.142;
  double crossed_cost = 1.69;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0976;
  double drift_cost = 1.75;  // over many waves, blocks drift apart along K, and miss what their neighbours loaded
  double drift_waves = 16.1;
  double drift_bytes = 5.35e+04;
  double few_stages_cost = 0.157;
  double unpaired_cost = 0.0131;  // neighbouring blocks that share no cluster fall out of step after a wave
  double uneven_cost = 0.161;

  // The other families: factors on their instructions' nominal cycles, then cycles.
  double multistage_scalar_math = 1.08;
  double multistage_mma_math = 0.893;
  double multistage_scalar_loads = 2.66;
  double multistage_mma_loads = 0.267;
  double multistage_latency = 1.38e+03;
  double multistage_epilogue = 408;
  double per_slice = 0.137;
  double multistage_drift_cost = 0.246;
  double multistage_l2_factor = 2.01;
  double last_round_cost = 0.417;
  double lone_block_cost = 0.185;

  // Microseconds that nothing overlaps.
  double launch = 3.39;
  double first_stage_per_row = 0.00699;
  double patch_sync = 0.458;
  double cluster_meeting = 0.679;
  double cluster_meeting_per_element = 0.000444;
  double reduce_launch = 1.13;
  double reduce_per_part = 0.0695;
  double workspace_bytes_per_microsecond = 1.6e+06;
};

}  // namespace tgemm
