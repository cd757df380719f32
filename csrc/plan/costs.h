// The constants of the model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 181;
  double issue_per_column = 0.589;
  double promotion = 67.3;
  double promotion_per_column = 0.387;
  double block_scaling_per_row = 0.571;
  double load_latency = 356;
  double load_per_row = 1.68;
  double multicast_latency = 325;
  double per_multicast = 63.9;
  double per_misaligned_load = 0.396;
  double byte_math = 0.965;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.066;
  double misaligned_sharing_b_cost = 0.0763;
  double sharing_a_cost = 0.0154;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_microsecond = 1.1e+07;
  double across_lines = 0.632;
  double across_sectors = 1.37;
  double pair_sharing = 0.642;
  double plain_stores_l2_factor = 1.59;  // an output that TMA cannot address

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 553;
  double change_of_teams = 690;
  double per_out_byte = 0.0357;
  double per_activation = 0.141;
  double lone_warpgroup_factor = 1.96;
  double narrow_panel_cost = 0.298;
  double plain_stores_factor = 6.94;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 3.28e+06;
  double shared_cost = 0.171;
  double out_byte_weight = 0.818;
  double scattered_out_cost = 0.739;
  double crossed_cost = 0.69;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.161;
  double drift_cost = 0.344;  // over many waves, blocks drift apart along K, and miss what their neighbours loaded
  double drift_waves = 6.58;
  double drift_bytes = 1e+04;
  double few_stages_cost = 0.886;
  double uneven_cost = 0.0838;
  double tall_tile_cost = 0.0675;
  double no_patch_cost = 0.0608;

  // The other families: factors on their instructions' nominal cycles, then cycles.
  double multistage_scalar_math = 1.05;
  double multistage_mma_math = 0.994;
  double multistage_scalar_loads = 3.46;
  double multistage_mma_loads = 0.0279;
  double multistage_latency = 1.3e+03;
  double multistage_epilogue_per_sum = 0.0172;
  double per_slice = 0.104;
  double multistage_l2_factor = 1.97;
  double scalar_few_warps_cost = 0.105;
  double mma_few_warps_cost = 0.157;
  double last_round_cost = 0.16;  // of a place that stays empty on an SM, where K is short
  double last_round_steps = 109;

  // Microseconds that nothing overlaps.
  double launch = 2.79;
  double first_stage_per_row = 0.00281;
  double patch_sync = 1.98;
  double patch_sync_time = 14.2;  // a kernel this long pays half of it
  double cluster_meeting = 0.582;
  double cluster_meeting_per_part = 0.0911;
  double cluster_meeting_per_element = 0.00019;
  double reduce_launch = 1.07;
  double reduce_per_part = 0.059;
  double workspace_bytes_per_microsecond = 1.73e+06;
};

}  // namespace tgemm
