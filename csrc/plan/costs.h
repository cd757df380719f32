// The constants of the Hopper kernel's model of time. `python -m benchmarks.planner fit` rewrites their values.
#pragma once

namespace tgemm {

struct Costs {
  // Cycles of one step.
  double issue = 111;
  double issue_per_column = 0.993;
  double promotion = 84.4;
  double promotion_per_column = 1.19;
  double block_scaling = 20;
  double load_latency = 847;
  double load_per_row = 1.93;
  double multicast_row = 1;       // as a share of a row that a block loads alone
  double per_shared_read = 0.01;  // of two equal tiles, the one that reads less runs cooler
  double per_l2_row = 0.01;
  double byte_math = 1;  // 8-bit instructions against 16-bit ones, for the same bytes

  // Cycles of one tile's epilogue, then of each of its elements.
  double epilogue = 680;
  double per_out_byte = 0.0246;
  double per_term = 0.005;
  double per_activation = 0.0767;
  double lone_warpgroup_factor = 2.96;
  double without_tma_factor = 3;

  // Device memory. Bytes that are kept for several readers cost more, and so do SMs with unequal shares.
  double bytes_per_microsecond = 2.97e6;
  double shared_cost = 0.457;
  double out_byte_weight = 0.966;
  double uneven_cost = 0.0304;

  // Microseconds that nothing overlaps.
  double launch = 3;
  double first_stage_per_row = 0.00336;
  double patch_sync = 0.812;
  double cluster_meeting = 0.557;
  double cluster_meeting_per_element = 0.000373;
  double reduce_launch = 1.29;
  double reduce_per_part = 0.0164;
  double workspace_bytes_per_microsecond = 2.58e6;
};

}  // namespace tgemm
