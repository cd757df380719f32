// The Hopper kernel's shape, its shared-memory map and its arguments.
#pragma once

#include "core/spec.h"

namespace tgemm {

constexpr int kWgmmaRows = 64;
constexpr int kSwizzleBytes = 128;  // the longest row of a TMA box
constexpr int kMnMajorBox = 64;     // an M- or N-major operand arrives in boxes of 64 x 64 16-bit elements

constexpr int consumer_warpgroups(const Tile& tile) { return tile.consumers * tile.warps() / kWarpgroupWarps; }
constexpr int sm90_threads(const Tile& tile) { return (consumer_warpgroups(tile) + 1) * kWarpgroupThreads; }

// An SM has 512 registers for each thread of a warpgroup. The producers' warpgroup keeps what the consumers leave.
constexpr int consumer_registers(const Tile& tile) { return consumer_warpgroups(tile) == 3 ? 152 : 232; }

// How many instructions, of 64 rows each, a warpgroup's rows take.
constexpr int mma_rows(const Tile& tile) { return tile.warp_rows() / kSubtileRows; }

// A promoted sum needs registers of its own, so the widest tile takes several instructions across.
constexpr int wgmma_columns(const GemmSpec& spec) {
  if (!spec.promote || spec.tile.n < 256) return spec.tile.n;
  return spec.block_scales.segment == 1 ? 64 : 128;
}

// How many block scales of b a wgmma's columns span. A scale for every column is never held in registers.
constexpr int held_segments(const GemmSpec& spec) {
  const int segment = spec.block_scales.segment;
  return segment == 1 ? 1 : ceil_div(wgmma_columns(spec), segment);
}

// Byte offsets: [stages | each warp's staging buffers | each stage's block scales | each consumer's broadcast table |
// barriers].
struct Sm90Memory {
  static constexpr int kCapacity = 227 * 1024;
  static constexpr int kMaxStages = 24;
  static constexpr int kBarrierBytes = 512;

  int a_bytes, stage_bytes;
  int out_buffers, warp_buffers;
  int table_bytes;
  int staging, scales, tables, barriers, total;

  constexpr explicit Sm90Memory(const GemmSpec& spec)
      : a_bytes(spec.tile.m * spec.a.bytes(spec.tile.k)),
        stage_bytes(a_bytes + spec.tile.n * spec.b.bytes(spec.tile.k)),
        out_buffers(spec.epilogue.has_c() || spec.block_scales.any() ? 1 : 2),
        warp_buffers(out_buffers + (spec.epilogue.has_c() ? spec.epilogue.halves() : 0)),
        table_bytes(spec.epilogue.broadcast_bytes(spec.tile.m, spec.tile.n)),
        staging(spec.stages * stage_bytes),
        scales(staging + storing_warps(spec) * warp_buffers * kStagingBytes),
        tables(scales + spec.stages * spec.scale_bytes()),
        barriers(tables + spec.tile.consumers * table_bytes),
        total(barriers + kBarrierBytes) {}

  static constexpr int most_stages(GemmSpec spec) {
    spec.stages = 0;
    const Sm90Memory rest(spec);
    return min(kMaxStages, (kCapacity - rest.total) / (rest.stage_bytes + spec.scale_bytes()));
  }

 private:
  static constexpr int storing_warps(const GemmSpec& spec) {
    return spec.split_mode == SplitMode::none || spec.tma_store ? spec.tile.consumers * spec.tile.warps() : 0;
  }
};

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A K-major operand's last tile, if it is ragged, has a map of its own, whose box has only the rows that exist.
struct OperandMaps {
  TensorMap whole, edge;
};

// What the first wave will read first of an operand: planes of runs, each a few cache lines long.
struct L2Prefetch {
  const uint8_t* data;
  int64_t run_stride;
  int64_t plane_stride;
  Divisor run_lines;
  Divisor plane_runs;
  uint32_t lines;
};

struct OperandParams {
  uint32_t rows;          // M, or the N of one half
  BatchIndex batch_mask;  // all ones, or 0 along a dimension that the operand broadcasts
  bool streamed;          // all who want these bytes want them at one time, so L2 may drop them first
};

struct Sm90Params {
  OperandMaps a_maps, b_maps;
  TensorMap out_map;
  L2Prefetch prefetches[2];  // of b and a
  OperandParams a, b;
  uint32_t cluster_row_mask;  // a bit for each CTA in the first row of a cluster
  uint32_t matrices;
  GemmParams gemm;
};

}  // namespace tgemm
