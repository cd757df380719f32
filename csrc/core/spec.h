// What the matrix kernels of all families are compiled with, and the arguments that they share.
#pragma once

#include "device/epilogue/spec.h"
#include "device/scheduler/groups.h"
#include "device/scheduler/schedule.h"

namespace tgemm {

constexpr int kMaxCluster = 8;  // CTAs: neighbouring tiles, or the splits of one tile

constexpr int kMostJoined = 3;  // products in one launch

// K is counted, and split, in k-tiles of this many values.
constexpr int k_tile_of(Type a, Type b) { return 8 * kCacheLine / (is_low_bit(a, b) ? 4 : bits_of(a)); }

// These families multiply in each thread, without tensor cores.
constexpr bool is_scalar(Family family) {
  return family == Family::simt || family == Family::dp4a || family == Family::thin;
}
constexpr int word_bytes(Type type) { return max(4, bytes_of(type)); }

// The scalar families transpose a K-major operand as they copy it to shared memory, a word at a time.
// The thin kernel holds what it loads value by value, and so no more than 8 of them.
constexpr int widest_copy(Type type, Family family, Major major) {
  if (family == Family::thin) return min((major == Major::k ? 8 : kQuad) * bytes_of(type), kVectorBytes);
  return is_scalar(family) && major == Major::k ? word_bytes(type) : kVectorBytes;
}

// A consumer is the warps that compute one tile: a grid of them for each slice of K.
struct Tile {
#define TGEMM_TILE_FIELDS(X)                 \
  X(int16_t, m, 0)                           \
  X(int16_t, n, 0)                           \
  X(int16_t, k, 0) /* in a pipeline stage */ \
  X(uint8_t, warps_m, 1)                     \
  X(uint8_t, warps_n, 1)                     \
  X(uint8_t, slices, 1)                      \
  X(uint8_t, consumers, 1) /* 1 is the cooperative schedule, and 2 ping-pong */
  TGEMM_SPEC(Tile, TGEMM_TILE_FIELDS)

  constexpr int warps() const { return warps_m * warps_n * slices; }
  constexpr int threads() const { return warps() * kWarpThreads; }
  constexpr int warp_rows() const { return m / warps_m; }
  constexpr int warp_columns() const { return n / warps_n; }
  constexpr int thread_accumulators() const { return warp_rows() * warp_columns() / kWarpThreads; }
};

// An operand as it lies in global memory, and as the instructions take it.
struct OperandSpec {
#define TGEMM_OPERAND_FIELDS(X)                                                           \
  X(Type, type, Type::none)                                                               \
  X(Type, mma_type, type)                                                                 \
  X(uint8_t, terms, 1) /* if more, a pass has split each value into these, of mma_type */ \
  X(Major, major, Major::k)                                                               \
  X(uint8_t, copy_bytes, kVectorBytes)                                                    \
  X(bool, gathered, false) /* its rows go through a RowMap */                             \
  X(bool, interleaved, false)                                                             \
  X(Type, scale, Type::none) /* of each group of a low-bit weight */                      \
  X(Type, zero, Type::none)                                                               \
  X(Major, scale_major, Major::k) /* mn only in whole, aligned vectors */                 \
  X(Major, zero_major, Major::k)                                                          \
  X(uint8_t, group, kScaleBlock) /* values of K. A group above 128 is read as several of 128. */
  TGEMM_SPEC(OperandSpec, TGEMM_OPERAND_FIELDS)

  constexpr int bytes(int values) const { return values * (terms > 1 ? terms * bits_of(mma_type) : bits_of(type)) / 8; }
  constexpr bool is_widened() const { return bits_of(mma_type) > bits_of(type); }
  constexpr bool has_groups() const { return scale != Type::none || zero != Type::none; }
};

struct GemmSpec {
#define TGEMM_GEMM_FIELDS(X)                                                                               \
  X(Tile, tile, {})                                                                                        \
  X(int16_t, fewest_rows, 0) /* unless 0, each launch chooses its tiles' height, from this up to tile.m */ \
  X(int16_t, products, 1)    /* of one a, among which a launch may share out its CTAs */                   \
  X(uint8_t, row_step, 0)    /* a tile whose height varies multiplies a multiple of this many rows */      \
  X(Family, family, Family::simt)                                                                          \
  X(uint8_t, stages, 0)                                                                                    \
  X(OperandSpec, a, {})                                                                                    \
  X(OperandSpec, b, {})                                                                                    \
  X(bool, promote, false) /* runs of K are summed from zero, then added in fp32 */                         \
  X(bool, swapped, false) /* b is the instruction's first operand */                                       \
  X(bool, grouped, false)                                                                                  \
  X(bool, combines, false) /* the last of a token's pairs adds them all */                                 \
  X(bool, tma_store, false)                                                                                \
  X(SplitMode, split_mode, SplitMode::none) X(BlockScaleSpec, block_scales, {}) X(EpilogueSpec, epilogue, {})
  TGEMM_SPEC(GemmSpec, TGEMM_GEMM_FIELDS)

  constexpr int k_tile() const { return k_tile_of(a.type, b.type); }
  constexpr bool is_joined() const { return products > 1; }
  constexpr bool multiplies_terms() const { return a.terms > 1; }
  constexpr int out_columns() const { return tile.n / epilogue.halves(); }
  constexpr bool varies_by_launch() const { return fewest_rows != 0; }
  constexpr int lowest_tile() const { return grouped ? row_step : varies_by_launch() ? fewest_rows : tile.m; }
  constexpr TileShape out_shape() const {
    return {static_cast<uint32_t>(tile.m), static_cast<uint32_t>(out_columns())};
  }

  // The type that the kernel writes. Under batched split-K that is partial sums, as the epilogue runs later.
  constexpr Type stored_type() const { return split_mode == SplitMode::batched ? epilogue.accumulator : epilogue.out; }

  // One block of K has a float for each row of the tile, then one for each segment of its columns.
  constexpr int row_scales() const { return block_scales.a ? tile.m : 0; }
  constexpr int column_scales() const { return block_scales.b ? tile.n / block_scales.segment : 0; }
  constexpr int block_scale_bytes() const { return round_up(4 * (row_scales() + column_scales()), kVectorBytes); }

  // What a stage holds of a weight's scales, or of its zero points, for each column.
  constexpr int window_bytes(Type type) const {
    return type == Type::none ? 0 : max(4, ceil_div(tile.k, b.group) * bytes_of(type));
  }

  // A table of the rows of a that a tile gathers.
  constexpr int source_bytes() const { return a.gathered ? 4 * tile.m : 0; }

  // Whether a promotion applies the scales of the weight's groups. Shorter groups are scaled as they are dequantised.
  constexpr bool promotes_groups() const { return promote && b.group == kScaleBlock; }

  constexpr bool has_scales() const { return block_scales.any() || b.has_groups(); }
  constexpr int scale_bytes() const {
    return block_scale_bytes() + tile.n * (window_bytes(b.scale) + window_bytes(b.zero));
  }
};

// A weight's scales or zero points: [groups, N].
struct GroupSource {
  View view;
  bool copyable;  // by cp.async: it is N-major, or a column's groups are contiguous and each window of them is aligned
};

struct GemmParams {
  Schedule schedule;
  EpilogueParams epilogue;
  uint32_t k;
  bool weight_is_settled;   // no kernel that may still run writes b, or its scales and zero points
  Divisor scale_b_columns;  // how many columns share a block scale
  Divisor group_repeats;    // how many of the spec's groups share one of the weight's scales
  GroupSource group_scales, group_zeros;
  Partials partials;   // the workspace of a split
  uint32_t* counters;  // how many splits of each tile have arrived, under serial split-K or to combine
  Groups groups;
  Combine combine;
};

// Of a kernel that addresses its operands itself, with no tensor map.
struct StridedParams {
  View a, b;  // as rows of K
  GemmParams gemm;
};

}  // namespace tgemm
