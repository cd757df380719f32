// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Sm90Costs {
  // Cycles of one k-tile.
  double issue = 187;
  double issue_per_column = 0.2;
  double promotion = 57.5;
  double promotion_per_column = 0.463;
  double block_scaling_per_row = 0.689;
  double load_latency = 367;
  double load_per_row = 1.66;
  double multicast_latency = 332;
  double per_multicast = 50;
  double per_misaligned_load = 0.292;
  double byte_math = 0.988;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.0348;
  double misaligned_sharing_b_cost = 0.0347;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;
  double power_per_padding = 0.01;  // math on rows and columns past the edge

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 916;
  double change_of_consumers = 430;
  double per_out_byte = 0.0179;
  double per_activation = 0.0527;
  double lone_warpgroup_factor = 2.65;
  double narrow_staging_cost = 1.15;
  double per_plain_store = 0.0462;
  double per_tail_element = 0.0222;
  double plain_stores_l2_factor = 1.32;  // an output that TMA cannot address
  double scattered_out_cost = 0.0759;

  // With swapped operands: the math against that of plain ones, and cycles of a k-tile, an epilogue and an element.
  double swapped_math = 1.02;
  double weights_to_registers = 121;
  double word_reads = 1.1;  // of an N-major float32 weight, against ldmatrix
  double swapped_epilogue = 1.03e+03;
  double per_transposed_element = 0.0341;
  double per_staged_element = 0.424;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.00175;
  double cluster_sync = 2.18;
  double cluster_sync_time = 7.34;  // a kernel this long pays half of it

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 54.6;
  double across_lines = 0.633;
  double across_sectors = 1.29;
  double pair_sharing = 0.399;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.229;
  double out_byte_weight = 0.692;
  double crossed_cost = 1.29;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.114;
  double drift_cost = 0.854;
  double drift_waves = 11.6;
  double drift_share_of_l2 = 0.000592;
  double few_stages_cost = 0.894;
  double uneven_cost = 0.141;
  double tall_tile_cost = 0.0638;
  double no_cluster_cost = 0.069;
  double tail_sharing_factor = 1.16;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.53;
  double first_stage_per_row = 0.00693;
  double cluster_reduction = 0.457;
  double cluster_reduction_per_split = 0.0312;
  double cluster_reduction_per_element = 0.000468;
  double reduce_launch = 1.5;
  double reduce_per_split = 0.00994;
  double workspace_bandwidth_share = 0.646;
  double tail_launch = 1.31;
  double tail_bandwidth_share = 0.499;
};

}  // namespace tgemm
