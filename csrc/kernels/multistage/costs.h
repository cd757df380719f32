// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct MultistageCosts {
  // Factors on a k-tile's nominal cycles, but for the latency.
  double scalar_math = 0.934;
  double f64_mma_math = 0.785;
  double mma_math = 0.95;
  double scalar_loads = 3.61;
  double f64_mma_loads = 0.0594;
  double mma_loads = 1.04;
  double per_widened_row = 1.13;
  double latency = 1.06e+03;
  double per_slice = 0.0638;
  double scalar_few_warps_cost = 0.145;
  double mma_few_warps_cost = 0.229;
  double last_round_cost = 0.207;  // of a place that stays empty on an SM, where K is short
  double last_round_k_tiles = 254;

  // Cycles of the epilogue, for each element.
  double per_out_byte = 0.00795;
  double per_activation = 0.0507;
  double per_wide_accumulator = 0.00502;  // with operands of 32 bits or more, for each accumulator of a thread
  double per_tail_element = 0.00858;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 41.2;
  double across_lines = 0.136;
  double across_sectors = 0.794;
  double pair_sharing = 0.0411;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.0357;
  double out_byte_weight = 0.125;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0574;
  double drift_cost = 0.00971;
  double drift_waves = 9.34;
  double drift_share_of_l2 = 0.000103;
  double few_stages_cost = 0.0143;
  double uneven_cost = 0.0269;
  double tall_tile_cost = 0.106;
  double no_cluster_cost = 0.00242;
  double tail_sharing_factor = 1.09;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 3.06;
  double first_stage_per_row = 3.96e-05;
  double cluster_reduction = 0.596;
  double cluster_reduction_per_split = 0.0806;
  double cluster_reduction_per_element = 0.000217;
  double reduce_launch = 1.32;
  double reduce_per_split = 0.0731;
  double workspace_bandwidth_share = 0.686;
  double tail_launch = 1.04;
  double tail_bandwidth_share = 0.768;
};

}  // namespace tgemm
