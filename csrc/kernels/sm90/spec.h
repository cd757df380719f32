// The Hopper kernel's shape, its shared-memory map and its arguments.
#pragma once

#include "core/spec.h"

namespace tgemm {

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaKBytes = 32;
constexpr int kSwizzleBytes = 128;  // the longest row of a TMA box

// A stage's rows of K come in boxes of this many bytes, each with the swizzle of that width.
constexpr int box_bytes(int row_bytes) { return min(row_bytes & -row_bytes, kSwizzleBytes); }

// The side of the square boxes in which an M- or N-major operand arrives.
constexpr int mn_major_box(Type type) { return kSwizzleBytes / bytes_of(type); }

constexpr int consumer_warpgroups(const Tile& tile) { return tile.consumers * tile.warps() / kWarpgroupWarps; }
constexpr int sm90_threads(const Tile& tile) { return (consumer_warpgroups(tile) + 1) * kWarpgroupThreads; }

// An SM has 512 registers for each thread of a warpgroup. The producers' warpgroup gives up what it can spare, unless
// one consumer has enough at launch. It has little to give to four, and only promoted sums need that.
constexpr bool moves_registers(const GemmSpec& spec) {
  const int warpgroups = consumer_warpgroups(spec.tile);
  return warpgroups == 4 ? spec.promote : warpgroups > 1;
}
constexpr int producer_registers(const GemmSpec& spec) {
  return consumer_warpgroups(spec.tile) == 2 && (!spec.swapped || spec.promote) && !spec.grouped ? 40 : 56;
}
constexpr int consumer_registers(const GemmSpec& spec) {
  const int warpgroups = consumer_warpgroups(spec.tile);
  if (warpgroups == 4) return moves_registers(spec) ? 104 : 96;
  return warpgroups == 3 ? 152 : (504 - producer_registers(spec)) / 2;
}

// How many instructions, of 64 rows each, a warpgroup's rows take.
constexpr int mma_rows(const Tile& tile) { return tile.warp_rows() / kSubtileRows; }

// A promoted sum needs registers of its own, so the widest tile takes several instructions across.
constexpr int wgmma_tokens(const GemmSpec& spec, int tokens) {
  if (spec.multiplies_terms()) return min(tokens, 64);  // their sums have corrections too
  // ptxas fits an instruction into the registers of the launch, of which three consumer warpgroups have only 128.
  const int widest = spec.promote ? 128 : consumer_warpgroups(spec.tile) > 2 ? 192 : 256;
  return tokens > widest ? tokens / 2 : tokens;
}
constexpr int wgmma_columns(const GemmSpec& spec) {
  if (spec.swapped) return wgmma_tokens(spec, spec.tile.m);
  if (!spec.promote || spec.tile.n < 256) return spec.tile.n;
  return spec.block_scales.segment == 1 ? 64 : 128;
}

// How many block scales of b a wgmma's columns span. A scale for every column is never held in registers.
constexpr int held_segments(const GemmSpec& spec) {
  const int segment = spec.block_scales.segment;
  return segment == 1 ? 1 : ceil_div(wgmma_columns(spec), segment);
}

// With swapped operands: how many instructions a warpgroup's rows of the weight take, how many along K it issues at a
// time, the pitch of the staged accumulators, whose lanes lie two rows apart, and the tokens in a box of the output.
constexpr int swapped_mmas(const Tile& tile) { return tile.warp_columns() / kSubtileRows; }
constexpr int swapped_batch(const GemmSpec& spec) {
  const bool has_room = swapped_mmas(spec.tile) == 1 && spec.a.bytes(spec.tile.k) > kSwizzleBytes;
  return has_room ? 4 : 2;
}
constexpr int swapped_pitch(const Tile& tile) { return tile.n + 4; }
constexpr int swapped_box_tokens(const Tile& tile) { return tile.m % 128 == 0 && tile.n <= 128 ? tile.m / 4 : 32; }

// Of the two producers, how many copy the rows of a gathered a.
constexpr int gathering_warps(const GemmSpec& spec) { return !spec.a.gathered ? 0 : spec.tile.m <= 32 ? 1 : 2; }

constexpr int kQueueSlots = 4;        // for a grouped product's tiles
constexpr int kMostStagedInputs = 4;  // further tile inputs of an epilogue are read straight from global memory

// Byte offsets: [stages | staging buffers | each stage's scales | each consumer's broadcast table | gathered rows'
// sources | queue of tiles | barriers].
struct Sm90Memory {
  static constexpr int kCapacity = 227 * 1024;
  static constexpr int kMaxStages = 24;
  static constexpr int kBarrierBytes = 512;

  int a_bytes, stage_bytes;
  int out_buffers, warp_buffers;
  int round_rows;  // with swapped operands, that the whole consumer stages at a time
  int table_bytes;
  int staging, scales, tables, sources, queue, barriers, total;

  constexpr explicit Sm90Memory(const GemmSpec& spec)
      : a_bytes(spec.tile.m * spec.a.bytes(spec.tile.k)),
        stage_bytes(a_bytes + spec.tile.n * spec.b.bytes(spec.tile.k)),
        out_buffers(buffers_for_output(spec)),
        warp_buffers(out_buffers + min<int>(spec.epilogue.needs.tile_inputs, kMostStagedInputs)),
        round_rows(rows_to_stage(spec)),
        table_bytes(spec.epilogue.broadcast_bytes(spec.tile.m, spec.tile.n)),
        staging(spec.stages * stage_bytes),
        scales(staging + staging_bytes(spec)),
        tables(scales + spec.stages * spec.scale_bytes()),
        sources(tables + spec.tile.consumers * table_bytes),
        queue(sources + spec.source_bytes()),
        barriers(queue + (spec.grouped ? kQueueSlots * kVectorBytes : 0)),
        total(barriers + kBarrierBytes) {}

  static constexpr int most_stages(GemmSpec spec) {
    spec.stages = kMaxStages;
    while (spec.stages > 0 && Sm90Memory(spec).total > kCapacity) --spec.stages;
    return spec.stages;
  }

 private:
  // With two, a warp fills one while TMA reads the other. Tile inputs need the room, and block scales may.
  constexpr int buffers_for_output(const GemmSpec& spec) const {
    if (spec.epilogue.needs.tile_inputs > 0) return 1;
    if (!spec.block_scales.any()) return 2;
    const int of_consumer =
        2 * spec.tile.warps() * kStagingBytes + spec.epilogue.broadcast_bytes(spec.tile.m, spec.tile.n);
    const int with_four_stages =
        4 * (stage_bytes + spec.scale_bytes()) + spec.tile.consumers * of_consumer + kBarrierBytes;
    return !spec.grouped && with_four_stages <= kCapacity ? 2 : 1;
  }

  static constexpr int round_bytes(const Tile& tile, int rows) { return tile.slices * rows * swapped_pitch(tile) * 4; }

  // A cluster split stages all rows at once, in the pipeline's stages. Otherwise each round costs two barriers, so 24
  // rows are worth more bytes.
  static constexpr int rows_to_stage(const GemmSpec& spec) {
    constexpr int kMostBytes = 20 * 1024;
    int rows = spec.tile.m;
    if (spec.split_mode == SplitMode::cluster) return rows;
    while (spec.tile.m % rows != 0 || (round_bytes(spec.tile, rows) > kMostBytes && rows > 8 && rows != 24)) rows -= 8;
    return rows;
  }

  constexpr int staging_bytes(const GemmSpec& spec) const {
    if (spec.swapped) {
      const int bytes = round_bytes(spec.tile, round_rows);
      const int two_boxes = spec.tma_store ? 2 * swapped_box_tokens(spec.tile) * spec.out_columns() * 2 : 0;
      return spec.split_mode == SplitMode::cluster ? max(0, bytes - staging) : max(bytes, two_boxes);
    }
    const bool stores = spec.split_mode == SplitMode::none || spec.tma_store;
    return stores ? spec.tile.consumers * spec.tile.warps() * warp_buffers * kStagingBytes : 0;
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
  uint32_t tile_rows;     // likewise
  BatchIndex batch_mask;  // all ones, or 0 along a dimension that the operand broadcasts
  bool streamed;          // all who want these bytes want them at one time, so L2 may drop them first
};

// In vectors of 16 bytes.
struct GatheredRows {
  const void* data;
  uint32_t pitch;
  uint32_t length;
};

struct Sm90Params {
  OperandMaps a_maps;
  OperandMaps b_maps[2];  // the second is of an up layer that lies apart
  TensorMap out_map;
  L2Prefetch prefetches[2];  // of b and a
  OperandParams a, b;
  GatheredRows gathered;
  uint32_t cluster_row_mask;  // a bit for each CTA in the first row of a cluster
  uint32_t matrices;
  GemmParams gemm;
};

struct JoinedParams {
  uint32_t ends[kMostJoined];  // of each product's CTAs
  Sm90Params products[kMostJoined];
};

}  // namespace tgemm
