// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct MultistageCosts {
  // Factors on a k-tile's nominal cycles, but for the latency.
  double scalar_math = 1.02;
  double f64_mma_math = 0.866;
  double mma_math = 0.787;
  double scalar_loads = 3.37;
  double f64_mma_loads = 0.0548;
  double mma_loads = 1.02;
  double low_bit_loads = 0.622;
  double per_widened_row = 2.11;
  double latency = 1.02e+03;
  double per_slice = 0.0832;
  double scalar_few_warps_cost = 0.141;
  double mma_few_warps_cost = 0.205;
  double last_round_cost = 0.253;  // of a place that stays empty on an SM, where K is short
  double crowded_tail_cost = 0.246;
  double last_round_k_tiles = 32.7;

  // Cycles to start a CTA and to end it, which `launch` counts for the first.
  double cta_latency = 8.55;
  double cta_latency_per_slice = 128;
  double per_warp = 71;

  // Cycles of the epilogue, for each element.
  double per_out_byte = 0.0144;
  double per_activation = 0.0507;
  double per_wide_accumulator = 0.00179;  // with operands of 32 bits or more, for each accumulator of a thread
  double per_tail_element = 0.0128;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 45.5;
  double across_lines = 0.0463;
  double across_sectors = 1.35;
  double pair_sharing = 0.0033;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.569;
  double out_byte_weight = 0.0482;
  double crossed_cost = 0.797;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0694;
  double drift_cost = 0.00652;
  double drift_waves = 12.9;
  double drift_share_of_l2 = 9.73e-05;
  double few_stages_cost = 0.005;
  double uneven_cost = 0.00368;
  double tall_tile_cost = 0.106;
  double no_cluster_cost = 0.0011;
  double tail_sharing_factor = 2.21;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.83;
  double first_stage_per_row = 0.0057;
  double cluster_reduction = 0.596;
  double cluster_reduction_per_split = 0.0806;
  double cluster_reduction_per_element = 0.000217;
  double reduce_launch = 1.37;
  double reduce_per_split = 0.0391;
  double workspace_bandwidth_share = 0.741;
  double tail_launch = 1.71;
  double tail_bandwidth_share = 0.895;
};

}  // namespace tgemm
