// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Sm90Costs {
  // Cycles of one k-tile.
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

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;
  double power_per_padding = 0.01;  // math on rows and columns past the edge

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 591;
  double change_of_consumers = 805;
  double per_out_byte = 0.0315;
  double per_activation = 0.118;
  double lone_warpgroup_factor = 1.72;
  double narrow_staging_cost = 0.588;
  double per_plain_store = 0.269;
  double per_tail_element = 0.12;
  double plain_stores_l2_factor = 1.23;  // an output that TMA cannot address
  double scattered_out_cost = 0.179;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.012;
  double cluster_sync = 2.45;
  double cluster_sync_time = 11.1;  // a kernel this long pays half of it

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 52.9;
  double across_lines = 0.649;
  double across_sectors = 1.31;
  double pair_sharing = 0.681;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 0.984;
  double shared_cost = 0.272;
  double out_byte_weight = 0.531;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0581;
  double drift_cost = 0.302;
  double drift_waves = 5.27;
  double drift_share_of_l2 = 8.28e-05;
  double few_stages_cost = 1.3;
  double uneven_cost = 0.227;
  double tall_tile_cost = 0.106;
  double no_cluster_cost = 0.0401;
  double tail_sharing_factor = 1.05;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.73;
  double first_stage_per_row = 0.00187;
  double cluster_reduction = 0.596;
  double cluster_reduction_per_split = 0.0806;
  double cluster_reduction_per_element = 0.000217;
  double reduce_launch = 1.41;
  double reduce_per_split = 0.0416;
  double workspace_bandwidth_share = 0.468;
  double tail_launch = 1.8;
  double tail_bandwidth_share = 0.6;
};

}  // namespace tgemm
