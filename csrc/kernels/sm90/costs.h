// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Sm90Costs {
  // Cycles of one k-tile.
  double issue = 175;
  double issue_per_column = 0.599;
  double promotion = 53.3;
  double promotion_per_column = 0.635;
  double block_scaling_per_row = 0.803;
  double load_latency = 376;
  double load_per_row = 1.58;
  double multicast_latency = 335;
  double per_multicast = 48.3;
  double per_misaligned_load = 0.0394;
  double byte_math = 0.972;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.00842;
  double misaligned_sharing_b_cost = 0.00353;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0996;
  double power_per_padding = 0.01;  // math on rows and columns past the edge

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 977;
  double change_of_consumers = 313;
  double per_out_byte = 0.0306;
  double per_activation = 0.037;
  double lone_warpgroup_factor = 2.17;
  double narrow_staging_cost = 0.639;
  double per_plain_store = 0.0468;
  double per_tail_element = 0.0373;
  double plain_stores_l2_factor = 1.49;  // an output that TMA cannot address
  double scattered_out_cost = 0.304;

  // With swapped operands: the math against that of plain ones, and cycles of a k-tile, an epilogue and its parts.
  double swapped_math = 0.95;
  double tokens_per_wgmma = 12.1;  // an instruction's own cost, which a wide one spreads further
  double weights_to_registers = 115;
  double word_reads = 1.1;  // of an N-major float32 weight, against ldmatrix
  double swapped_epilogue = 1.08e+03;
  double per_transposed_element = 0.0365;
  double per_staged_round = 521;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.000363;
  double cluster_sync = 3.81;
  double cluster_sync_time = 15.2;  // a kernel this long pays half of it
  double split_sync_factor = 0.792;

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 57;
  double across_lines = 0.598;
  double across_sectors = 1.45;
  double pair_sharing = 0.314;
  double cluster_split_l2_factor = 1.67;
  double pingpong_l2_factor = 1.07;  // after the first wave

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.135;
  double out_byte_weight = 0.735;
  double crossed_cost = 1.21;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.0886;
  double drift_cost = 0.408;
  double drift_waves = 6.6;
  double drift_share_of_l2 = 0.000151;
  double few_stages_cost = 1.04;
  double uneven_cost = 0.135;
  double tall_tile_cost = 0.0428;
  double no_cluster_cost = 0.0985;
  double tail_sharing_factor = 1.16;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.38;
  double first_stage_per_row = 0.00569;
  double cluster_reduction = 0.674;
  double cluster_reduction_per_split = 0.0266;
  double cluster_reduction_per_element = 0.000216;
  double reduce_launch = 1.32;
  double reduce_per_split = 0.0141;
  double workspace_bandwidth_share = 0.767;
  double tail_launch = 1.14;
  double tail_bandwidth_share = 0.53;
};

}  // namespace tgemm
