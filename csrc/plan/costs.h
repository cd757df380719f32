// The constants of the model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 207;
  double issue_per_column = 0.285;
  double promotion = 108;
  double promotion_per_column = 0.867;
  double block_scaling_per_row = 0.15;
  double load_latency = 501;
  double load_per_row = 1.55;
  double multicast_latency = 438;
  double per_multicast = 45.5;
  double per_misaligned_multicast = 0.163;
  double per_misaligned_load = 0.504;
  double per_shared_read = 0.21;  // of two equal tiles, the one that reads less runs cooler
  double per_l2_row = 0.00361;
  double byte_math = 0.868;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.0804;
  double misaligned_sharing_b_cost = 0.09;
  double per_l2_row_over_waves = 0.412;
  double sharing_a_cost = 0.0237;
  double two_team_cost = 0.00212;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_microsecond = 2.29e+07;
  double across_lines = 1.59;
  double across_sectors = 4.87;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.39;
  double power_per_l2_row = 0.115;

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 186;
  double per_out_byte = 0.0281;
  double per_term = 0.00197;
  double per_activation = 0.132;
  double lone_warpgroup_factor = 2.62;
  double narrow_panel_cost = 0.784;
  double misaligned_out_cost = 0.0149;
  double without_tma_factor = 1.25;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 3.32e+06;
  double shared_cost = 0.216;
  double out_byte_weight = 0.698;
  double scattered_out_cost = 0.289;
  double crossed_cost = 1.12;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0821;
  double drift_cost = 0.942;  // over many waves, blocks drift apart along K, and miss what their neighbours loaded
  double drift_waves = 5.71;
  double drift_bytes = 6.62e+04;
  double few_stages_cost = 0.557;
  double unpaired_cost = 0.0484;  // neighbouring blocks that share no cluster fall out of step after a wave
  double uneven_cost = 0.115;

  // The other families: factors on their instructions' nominal cycles, then cycles.
  double multistage_scalar_math = 1.03;
  double multistage_mma_math = 0.934;
  double multistage_scalar_loads = 2.34;
  double multistage_mma_loads = 0.196;
  double multistage_latency = 1.52e+03;
  double multistage_epilogue = 124;
  double per_slice = 0.194;
  double multistage_drift_cost = 0.297;
  double multistage_l2_factor = 2.48;
  double last_round_cost = 0.375;
  double lone_block_cost = 0.162;

  // Microseconds that nothing overlaps.
  double launch = 3.32;
  double first_stage_per_row = 0.00445;
  double patch_sync = 0.384;
  double cluster_meeting = 0.791;
  double cluster_meeting_per_element = 0.000363;
  double reduce_launch = 1.2;
  double reduce_per_part = 0.076;
  double workspace_bytes_per_microsecond = 2.09e+06;
};

}  // namespace tgemm
