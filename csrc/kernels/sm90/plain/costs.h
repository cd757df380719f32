// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Sm90Costs {
  // Cycles of one k-tile.
  double issue = 166;
  double issue_per_column = 0.758;
  double promotion = 50.6;
  double promotion_per_column = 0.726;
  double block_scaling_per_row = 0.73;
  double straddled_scales = 50.2;  // an instruction's columns lie in several blocks
  double load_latency = 379;
  double load_per_row = 1.57;
  double multicast_latency = 336;
  double per_multicast = 42.9;
  double per_misaligned_load = 0.0238;
  double byte_math = 0.989;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.012;
  double misaligned_sharing_b_cost = 0.00185;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;
  double power_per_padding = 0.01;  // math on rows and columns past the edge

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 965;
  double change_of_consumers = 283;
  double per_input_fetch = 989;
  double per_out_byte = 0.0314;
  double per_input_byte = 0.0966;
  double per_activation = 0.0588;
  double lone_warpgroup_factor = 1.91;
  double narrow_staging_cost = 0.573;
  double per_plain_store = 0.0797;
  double per_tail_element = 0.051;
  double plain_stores_l2_factor = 1.52;  // an output that TMA cannot address
  double scattered_out_cost = 0.327;

  // With swapped operands: the math against that of plain ones, and cycles of a k-tile, an epilogue and its parts.
  double swapped_math = 0.953;
  double tokens_per_wgmma = 11.7;  // an instruction's own cost, which a wide one spreads further
  double weights_to_registers = 116;
  double word_reads = 1.1;  // of an N-major float32 weight, against ldmatrix
  double swapped_epilogue = 1.15e+03;
  double per_transposed_element = 0.0286;
  double per_staged_round = 499;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.000218;
  double cluster_sync = 3.86;
  double cluster_sync_time = 15.5;  // a kernel this long pays half of it
  double split_sync_factor = 0.783;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 56.2;
  double across_lines = 0.603;
  double across_sectors = 1.55;
  double pair_sharing = 0.394;
  double cluster_split_l2_factor = 1.65;
  double pingpong_l2_factor = 1.07;  // after the first wave

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.122;
  double out_byte_weight = 0.784;
  double crossed_cost = 0.953;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0853;
  double drift_cost = 0.39;
  double drift_waves = 7.03;
  double drift_share_of_l2 = 0.000116;
  double few_stages_cost = 1.04;
  double uneven_cost = 0.126;
  double tall_tile_cost = 0.0491;
  double no_cluster_cost = 0.098;
  double tail_sharing_factor = 1.18;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.48;
  double first_stage_per_row = 0.00494;
  double cluster_reduction = 0.654;
  double cluster_reduction_per_split = 0.0247;
  double cluster_reduction_per_element = 0.000219;
  double reduce_launch = 1.41;
  double reduce_per_split = 0.0116;
  double workspace_bandwidth_share = 0.805;
  double tail_launch = 1.11;
  double tail_bandwidth_share = 0.483;
};

}  // namespace tgemm
