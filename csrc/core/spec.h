// What the matrix kernels of all families are compiled with, and the arguments that they share.
#pragma once

#include "device/epilogue/spec.h"
#include "device/scheduler/schedule.h"

namespace tgemm {

constexpr int kKTileBytes = 128;  // K is counted, and split, in k-tiles of this size
constexpr int kMaxCluster = 8;    // blocks: the tiles of a cluster, or the splits of one tile

// A consumer of warps computes one tile: a grid of them for each slice of a stage's K.
struct Tile {
  int16_t m = 0;
  int16_t n = 0;
  int16_t k_bytes = kKTileBytes;  // in a pipeline stage
  uint8_t warps_m = 1;
  uint8_t warps_n = 1;
  uint8_t slices = 1;
  uint8_t consumers = 1;  // two take turns on the tensor cores, so that one's epilogue runs behind the other's math

  constexpr bool operator==(const Tile&) const = default;

  constexpr int warps() const { return warps_m * warps_n * slices; }
  constexpr int threads() const { return warps() * kWarpThreads; }
  constexpr int warp_rows() const { return m / warps_m; }
  constexpr int warp_columns() const { return n / warps_n; }
  constexpr int thread_accumulators() const { return warp_rows() * warp_columns() / kWarpThreads; }
};

// An operand as it lies in global memory.
struct OperandSpec {
  Type type = Type::none;
  Major major = Major::k;
  uint8_t copy_bytes = kVectorBytes;
  bool interleaved = false;

  constexpr bool operator==(const OperandSpec&) const = default;
};

struct GemmSpec {
  Tile tile;
  Family family = Family::simt;
  uint8_t stages = 0;
  OperandSpec a, b;
  bool promote = false;  // each k-tile's sum starts from zero, and is then added in fp32
  bool tma_store = false;
  SplitMode split_mode = SplitMode::none;
  BlockScaleSpec block_scales;
  EpilogueSpec epilogue;

  constexpr bool operator==(const GemmSpec&) const = default;

  constexpr int k_tile_units() const { return kKTileBytes / bytes_of(a.type); }
  constexpr int out_columns() const { return tile.n / epilogue.halves(); }

  // One block of K has a float for each row of the tile, then one for each segment of its columns.
  constexpr int row_scales() const { return block_scales.a ? tile.m : 0; }
  constexpr int column_scales() const { return block_scales.b ? tile.n / block_scales.segment : 0; }
  constexpr int scale_bytes() const { return round_up(4 * (row_scales() + column_scales()), kVectorBytes); }
};

struct GemmParams {
  Schedule schedule;
  EpilogueParams epilogue;
  Divisor scale_b_columns;  // how many columns share a block scale
  Partials partials;        // the workspace of a split
  uint32_t* counters;       // for serial split-K: how many splits of each tile have arrived
};

}  // namespace tgemm
