// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct MultistageCosts {
  // Factors on a k-tile's nominal cycles, but for the latency.
  double scalar_math = 0.898;
  double f64_mma_math = 0.809;
  double mma_math = 0.931;
  double scalar_loads = 3.29;
  double f64_mma_loads = 0.0579;
  double mma_loads = 1.03;
  double per_widened_row = 1.17;
  double latency = 1.01e+03;
  double per_slice = 0.0573;
  double scalar_few_warps_cost = 0.167;
  double mma_few_warps_cost = 0.289;
  double last_round_cost = 0.235;  // of a place that stays empty on an SM, where K is short
  double last_round_k_tiles = 285;

  // Cycles to start a CTA and to end it, which `launch` counts for the first.
  double cta_latency = 27.3;
  double cta_latency_per_slice = 219;
  double per_warp = 83.6;

  // Cycles of the epilogue, for each element.
  double per_out_byte = 0.0309;
  double per_activation = 0.0507;
  double per_wide_accumulator = 0.00175;  // with operands of 32 bits or more, for each accumulator of a thread
  double per_tail_element = 0.00982;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 38.1;
  double across_lines = 0.1;
  double across_sectors = 1.25;
  double pair_sharing = 0.0813;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.0738;
  double out_byte_weight = 0.0247;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0692;
  double drift_cost = 0.01;
  double drift_waves = 10.1;
  double drift_share_of_l2 = 9.29e-05;
  double few_stages_cost = 0.00677;
  double uneven_cost = 0.00631;
  double tall_tile_cost = 0.106;
  double no_cluster_cost = 0.00137;
  double tail_sharing_factor = 0.94;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 3.13;
  double first_stage_per_row = 0.000891;
  double cluster_reduction = 0.596;
  double cluster_reduction_per_split = 0.0806;
  double cluster_reduction_per_element = 0.000217;
  double reduce_launch = 1.34;
  double reduce_per_split = 0.0613;
  double workspace_bandwidth_share = 0.742;
  double tail_launch = 1.31;
  double tail_bandwidth_share = 0.715;
};

}  // namespace tgemm
