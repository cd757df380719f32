// The Hopper kernel's compile-time description, its shared-memory map and its arguments.
#pragma once

#include "abi/epilogue.h"
#include "abi/schedule.h"

namespace tgemm {

constexpr int kStepBytes = 128;  // of K in each pipeline stage: one swizzled row
constexpr int kWgmmaRows = 64;
constexpr int kMnMajorBox = 64;  // an M- or N-major operand arrives in boxes of 64 x 64 16-bit elements
constexpr int kMaxCluster = 8;   // blocks: the tiles of a patch, or the parts of one tile

// A team of warpgroups computes one tile. Two teams take turns on the tensor cores ("ping-pong"), so that one's
// epilogue runs behind the other's math.
struct Tile {
  int16_t m = 0;
  int16_t n = 0;
  uint8_t warpgroups = 0;  // in a team
  uint8_t teams = 0;

  constexpr bool operator==(const Tile&) const = default;

  constexpr int team_warps() const { return warpgroups * kWarpgroupWarps; }
  constexpr int team_threads() const { return warpgroups * kWarpgroupThreads; }
  constexpr int consumers() const { return warpgroups * teams; }
  constexpr int threads() const { return (consumers() + 1) * kWarpgroupThreads; }
  // The 64-row blocks that each warpgroup accumulates.
  constexpr int blocks() const { return m / (kWgmmaRows * warpgroups); }
};

struct Sm90Spec {
  Tile tile;
  Type a = Type::none;
  Type b = Type::none;
  Major a_major = Major::k;
  Major b_major = Major::k;
  bool promote = false;  // move the instruction's sum into fp32 after each step
  bool tma_store = false;
  SplitMode split = SplitMode::none;
  uint8_t max_stages = 24;  // the pipeline has as many as fit, up to this
  EpilogueSpec epilogue;

  constexpr bool operator==(const Sm90Spec&) const = default;

  constexpr int step_k() const { return kStepBytes / bytes_of(a); }
  constexpr int out_columns() const { return tile.n / epilogue.halves(); }
};

// Byte offsets: [stages | each warp's panels | each team's term table | barriers].
struct Sm90Memory {
  static constexpr int kCapacity = 227 * 1024;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kClusterPadding = 8;  // floats after each row of a partial tile, against bank conflicts

  int a_bytes, stage_bytes, stages;
  int out_panels, warp_panels;
  int table_bytes;
  int panels, tables, barriers, total;

  constexpr explicit Sm90Memory(const Sm90Spec& spec)
      : a_bytes(spec.tile.m * kStepBytes),
        stage_bytes(a_bytes + spec.tile.n * kStepBytes),
        stages(0),
        out_panels(spec.epilogue.has_c() ? 1 : 2),
        warp_panels(out_panels + (spec.epilogue.has_c() ? spec.epilogue.halves() : 0)),
        table_bytes(4 * (spec.tile.m * spec.epilogue.row_terms() + spec.tile.n * spec.epilogue.column_terms())),
        panels(0),
        tables(0),
        barriers(0),
        total(0) {
    const int warps = spec.split == SplitMode::none || spec.tma_store ? spec.tile.consumers() * kWarpgroupWarps : 0;
    const int all_panels = warps * warp_panels * kPanelBytes;
    const int all_tables = spec.tile.teams * table_bytes;
    stages = lesser<int>(spec.max_stages, (kCapacity - all_panels - all_tables - kBarrierBytes) / stage_bytes);
    panels = stages * stage_bytes;
    tables = panels + all_panels;
    barriers = tables + all_tables;
    total = barriers + kBarrierBytes;
  }
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A K-major operand's last tile, if it is ragged, has a map of its own, whose box has only the rows that exist.
struct OperandMaps {
  TensorMap whole, edge;
};

struct OperandParams {
  uint32_t rows;          // M, or the N of one half
  BatchIndex batch_mask;  // all ones, or 0 along a dimension that the operand broadcasts
  bool streamed;          // all who want these bytes want them at one time, so L2 may drop them first
};

struct Sm90Params {
  OperandMaps a_maps, b_maps;
  TensorMap out_map;
  Schedule schedule;
  OperandParams a, b;
  uint32_t patch_row_ranks;  // a bit for each block in the first row of a patch
  uint32_t matrices;

  EpilogueParams epilogue;
  // For serial split-K: the workspace, and how many parts of each tile have arrived.
  Partials partials;
  uint32_t* counters;
};

}  // namespace tgemm
