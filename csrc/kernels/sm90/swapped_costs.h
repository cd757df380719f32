// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct SwappedCosts {
  // Cycles of one wgmma, and of dequantising its weights.
  double shortest_wgmma = 16;
  double math = 0.95;
  double from_integer = 17;
  double from_fp4 = 26;
  double from_fp8 = 22;
  double to_fp8 = 32;
  double zero_point = 4;
  double per_group = 100;  // over the group's size
  double per_promoted_token = 0.15;

  // Cycles of one stage.
  double own_math = 0.8;
  double own_dequantizing = 1.5;
  double per_stage = 100;
  double load_per_row = 1.2;
  double per_stage_load = 60;
  double load_latency = 900;
  double multicast_latency = 336;

  // Under the power limit, the cycles that an SM spends for each cycle of work and each row from L2.
  double power_per_math = 0.8;
  double power_per_dequantizing = 0.5;
  double power_per_l2_row = 0.3;

  // Cycles of one tile's epilogue.
  double epilogue = 400;
  double per_round = 200;
  double per_slice = 80;
  double per_element = 0.05;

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
  double few_stages_cost = 0.6;
  double uneven_cost = 0.227;
  double tall_tile_cost = 0.106;
  double no_cluster_cost = 0.0401;
  double tail_sharing_factor = 1.05;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.73;
  double first_stage_per_row = 0.00187;
  double cluster_reduction = 0.596;
  double cluster_reduction_per_split = 0.0806;
  double cluster_reduction_per_element = 0.00012;
  double reduce_launch = 1.41;
  double reduce_per_split = 0.0416;
  double workspace_bandwidth_share = 0.468;
  double tail_launch = 1.8;
  double tail_bandwidth_share = 0.6;
};

}  // namespace tgemm
