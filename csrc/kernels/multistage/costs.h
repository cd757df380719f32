// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct MultistageCosts {
  // Factors on a k-tile's nominal cycles, but for the latency.
  double scalar_math = 1.11;
  double f64_mma_math = 0.968;
  double mma_math = 1.18;
  double scalar_loads = 3.64;
  double f64_mma_loads = 0.0655;
  double mma_loads = 1.32;
  double per_widened_row = 1.2;
  double latency = 1.33e+03;
  double per_slice = 0.0953;
  double scalar_few_warps_cost = 0.111;
  double mma_few_warps_cost = 0.199;
  double last_round_cost = 0.478;  // of a place that stays empty on an SM, where K is short
  double last_round_k_tiles = 34.6;

  // Cycles of the epilogue, for each element.
  double per_out_byte = 0.0135;
  double per_activation = 0.0507;
  double per_wide_accumulator = 0.0024;  // with operands of 32 bits or more, for each accumulator of a thread
  double per_tail_element = 0.06;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 26.1;
  double across_lines = 0.649;
  double across_sectors = 1.31;
  double pair_sharing = 0.681;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 0.984;
  double shared_cost = 0.272;
  double out_byte_weight = 0.531;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0581;
  double drift_cost = 0.02;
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
