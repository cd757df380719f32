// The constants of the model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 176;
  double issue_per_column = 0.783;
  double promotion = 78.4;
  double promotion_per_column = 0.454;
  double block_scaling_per_row = 0.529;
  double load_latency = 369;
  double load_per_row = 1.78;
  double multicast_latency = 336;
  double per_multicast = 37.2;
  double per_misaligned_load = 0.244;
  double byte_math = 0.96;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.0714;
  double misaligned_sharing_b_cost = 0.0588;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_microsecond = 1.11e+07;
  double across_lines = 0.649;
  double across_sectors = 1.31;
  double pair_sharing = 0.681;
  double plain_stores_l2_factor = 1.23;  // an output that TMA cannot address

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;
  double patch_saving = 0.012;  // the share of its time that a kernel gains by multicast

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 591;
  double change_of_teams = 805;
  double per_out_byte = 0.0315;
  double per_activation = 0.118;
  double lone_warpgroup_factor = 1.72;
  double narrow_panel_cost = 0.588;
  double per_plain_store = 0.269;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 3.3e+06;
  double shared_cost = 0.272;
  double out_byte_weight = 0.531;
  double scattered_out_cost = 0.179;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0581;
  double drift_cost = 0.302;  // over many waves, blocks drift apart along K, and miss what their neighbours loaded
  double drift_waves = 5.27;
  double drift_bytes = 4.34e+03;
  double few_stages_cost = 1.3;
  double uneven_cost = 0.227;
  double tall_tile_cost = 0.106;
  double no_patch_cost = 0.0401;

  // The other families: factors on nominal cycles, but for the latency.
  double scalar_math = 1.11;
  double f64_mma_math = 0.968;
  double mma_math = 1.18;
  double scalar_loads = 3.64;
  double f64_mma_loads = 0.0655;
  double mma_loads = 1.32;
  double multistage_latency = 1.33e+03;
  double wide_epilogue_per_sum = 0.0192;  // for operands of 32 bits or more
  double narrow_epilogue_factor = 0.43;
  double per_slice = 0.0953;
  double multistage_l2_factor = 2.03;
  double scalar_few_warps_cost = 0.111;
  double mma_few_warps_cost = 0.199;
  double last_round_cost = 0.478;  // of a place that stays empty on an SM, where K is short
  double last_round_steps = 34.6;

  // Microseconds that nothing overlaps.
  double launch = 2.73;
  double first_stage_per_row = 0.00187;
  double patch_sync = 2.45;
  double patch_sync_time = 11.1;  // a kernel this long pays half of it
  double cluster_meeting = 0.596;
  double cluster_meeting_per_part = 0.0806;
  double cluster_meeting_per_element = 0.000217;
  double reduce_launch = 1.41;
  double reduce_per_part = 0.0416;
  double workspace_bytes_per_microsecond = 1.57e+06;
};

}  // namespace tgemm
