// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct SwappedCosts {
  // Cycles of one wgmma, and of dequantising its weights.
  double shortest_wgmma = 1.29;
  double math = 1.07;
  double from_integer = 39.7;
  double from_fp4 = 51.7;
  double from_fp8 = 43.8;
  double from_fp12 = 35.5;
  double to_fp8 = 51.5;
  double to_scaled_fp8 = 55.8;
  double zero_point = 4;
  double per_group = 37;  // over the group's size
  double per_promoted_token = 0.439;

  // Cycles of one stage.
  double own_math = 0.191;
  double own_dequantizing = 1.3;
  double per_stage = 191;
  double load_per_row = 0.00967;
  double load_per_box = 1.29;
  double load_per_narrow_box = 1.56;
  double per_stage_load = 38;
  double per_gathering = 10.1;
  double per_gathered_window = 6.51;
  double per_gathered_scale = 1.27;
  double load_latency = 1.99e+03;
  double multicast_latency = 4.97;

  // Under the power limit, the cycles that an SM spends for each cycle of work and each row from L2.
  double power_per_math = 0.868;
  double power_per_dequantizing = 0.542;
  double power_per_l2_row = 0.282;

  // Cycles of one tile's epilogue.
  double epilogue = 1.64;
  double per_round = 567;
  double per_slice = 0.289;
  double per_element = 0.0494;
  double per_tail_round = 9.6;
  double epilogue_in_registers = 383;
  double per_element_in_registers = 0.00283;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.0585;
  double cluster_sync = 11.5;
  double cluster_sync_time = 70.7;  // a kernel this long pays half of it

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 37.2;
  double across_lines = 0.0441;
  double across_sectors = 1.31;
  double pair_sharing = 14.3;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 0.991;
  double shared_cost = 0.222;
  double out_byte_weight = 0.267;
  double crossed_cost = 0.397;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0115;
  double drift_cost = 0.161;
  double drift_waves = 1.24;
  double drift_share_of_l2 = 0.000814;
  double few_stages_cost = 0.754;
  double uneven_cost = 0.00101;
  double tall_tile_cost = 0.0326;
  double no_cluster_cost = 0.00542;
  double tail_sharing_factor = 1.34;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.57;
  double first_stage_per_row = 0.00142;
  double cluster_reduction = 0.275;
  double cluster_reduction_per_split = 0.311;
  double cluster_reduction_per_element = 0.000102;
  double reduce_launch = 2.38;
  double reduce_per_split = 0.0636;
  double workspace_bandwidth_share = 0.878;
  double tail_launch = 1.51;
  double tail_bandwidth_share = 1;
};

}  // namespace tgemm
