// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct SwappedCosts {
  // Cycles of one wgmma, and of dequantising its weights.
  double shortest_wgmma = 1.7;
  double math = 0.988;
  double from_integer = 32.3;
  double from_fp4 = 39.5;
  double from_fp8 = 41.2;
  double to_fp8 = 44.9;
  double zero_point = 4;
  double per_group = 26.7;  // over the group's size
  double per_promoted_token = 0.418;

  // Cycles of one stage.
  double own_math = 0.274;
  double own_dequantizing = 1.6;
  double per_stage = 228;
  double load_per_row = 0.172;
  double per_stage_load = 87.6;
  double load_latency = 2.24e+03;
  double multicast_latency = 30.9;

  // Under the power limit, the cycles that an SM spends for each cycle of work and each row from L2.
  double power_per_math = 0.639;
  double power_per_dequantizing = 0.588;
  double power_per_l2_row = 0.845;

  // Cycles of one tile's epilogue.
  double epilogue = 54.5;
  double per_round = 366;
  double per_slice = 108;
  double per_element = 0.285;
  double epilogue_in_registers = 335;
  double per_element_in_registers = 0.0336;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.0107;
  double cluster_sync = 2.17;
  double cluster_sync_time = 10.2;  // a kernel this long pays half of it

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 113;
  double across_lines = 0.0898;
  double across_sectors = 1.31;
  double pair_sharing = 0.5;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.0798;
  double out_byte_weight = 1.3;
  double crossed_cost = 0.299;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0113;
  double drift_cost = 0.259;
  double drift_waves = 9.89;
  double drift_share_of_l2 = 0.000158;
  double few_stages_cost = 1.96;
  double uneven_cost = 0.0108;
  double tall_tile_cost = 0.107;
  double no_cluster_cost = 0.0161;
  double tail_sharing_factor = 1.07;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 3.11;
  double first_stage_per_row = 0.00015;
  double cluster_reduction = 0.207;
  double cluster_reduction_per_split = 0.294;
  double cluster_reduction_per_element = 1.78e-05;
  double reduce_launch = 1.87;
  double reduce_per_split = 0.0712;
  double workspace_bandwidth_share = 0.853;
  double tail_launch = 1.22;
  double tail_bandwidth_share = 0.501;
};

}  // namespace tgemm
