// The constants of this kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Sm90Costs {
  // Cycles of one k-tile.
  double issue = 183;
  double issue_per_column = 0.198;
  double promotion = 57.2;
  double promotion_per_column = 0.466;
  double block_scaling_per_row = 0.686;
  double load_latency = 367;
  double load_per_row = 1.64;
  double multicast_latency = 332;
  double per_multicast = 55.1;
  double per_misaligned_load = 0.315;
  double byte_math = 0.968;  // 8-bit instructions against 16-bit ones, for the same bytes
  double misaligned_sharing_a_cost = 0.0357;
  double misaligned_sharing_b_cost = 0.0338;

  // Under the power limit, the cycles that an SM spends for each cycle of math and each row from L2.
  double power_per_math = 0.15;
  double power_per_l2_row = 0.0997;
  double power_per_padding = 0.01;  // math on rows and columns past the edge

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 959;
  double change_of_consumers = 424;
  double per_out_byte = 0.0193;
  double per_activation = 0.0502;
  double lone_warpgroup_factor = 1.69;
  double narrow_staging_cost = 0.978;
  double per_plain_store = 0.042;
  double per_tail_element = 0.0221;
  double plain_stores_l2_factor = 1.33;  // an output that TMA cannot address
  double scattered_out_cost = 0.075;

  // With swapped operands: the math against that of plain ones, and cycles of a k-tile, an epilogue and an element.
  double swapped_math = 0.972;
  double tokens_per_wgmma = 8.27;  // an instruction's own cost, which a wide one spreads further
  double weights_to_registers = 126;
  double word_reads = 1.1;  // of an N-major float32 weight, against ldmatrix
  double swapped_epilogue = 999;
  double per_transposed_element = 0.0341;
  double per_staged_element = 0.579;

  // Multicast: the share of its time that a kernel gains, and the microseconds that it loses.
  double cluster_saving = 0.00172;
  double cluster_sync = 1.97;
  double cluster_sync_time = 7.36;  // a kernel this long pays half of it

  // L2. A row costs more if it lies in two cache lines, and more again if it starts inside a sector.
  double l2_bytes_per_sm_cycle = 54.7;
  double across_lines = 0.632;
  double across_sectors = 1.27;
  double pair_sharing = 0.43;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bandwidth_share = 1;
  double shared_cost = 0.219;
  double out_byte_weight = 0.708;
  double crossed_cost = 1.21;  // for readers in several clusters, each of which shares the other operand
  double straddling_cost = 0.109;
  double drift_cost = 0.889;
  double drift_waves = 11.9;
  double drift_share_of_l2 = 0.000566;
  double few_stages_cost = 0.969;
  double uneven_cost = 0.136;
  double tall_tile_cost = 0.0638;
  double no_cluster_cost = 0.0697;
  double tail_sharing_factor = 1.18;  // splits at different places along K share less

  // Microseconds that nothing overlaps.
  double launch = 2.55;
  double first_stage_per_row = 0.00654;
  double cluster_reduction = 0.501;
  double cluster_reduction_per_split = 0.0322;
  double cluster_reduction_per_element = 0.000378;
  double reduce_launch = 1.36;
  double reduce_per_split = 0.00988;
  double workspace_bandwidth_share = 0.647;
  double tail_launch = 1.24;
  double tail_bandwidth_share = 0.501;
};

}  // namespace tgemm
