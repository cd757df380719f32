// Descriptions and arguments of the memory-bound kernels, which README.md lists.
#pragma once

#include "device/epilogue/spec.h"
#include "device/scheduler/groups.h"
#include "device/scheduler/schedule.h"

namespace tgemm {

constexpr int kReduceThreads = 128;

struct ReduceSpec {
#define TGEMM_REDUCE_FIELDS(X) X(EpilogueSpec, epilogue, {})
  TGEMM_SPEC(ReduceSpec, TGEMM_REDUCE_FIELDS)
};

struct ReduceParams {
  Partials partials;
  EpilogueParams epilogue;
  Divisor quads_per_row;
  Divisor rows;
  uint32_t quads;
  // If `tail` has units, the partials are not matrices of the output but the split tiles of that schedule.
  TileShape tail_tile;
  Schedule tail;
};

constexpr int kMergeThreads = 256;

struct MergeSpec {
#define TGEMM_MERGE_FIELDS(X)      \
  X(Type, type, Type::none)        \
  X(SinkKind, kind, SinkKind::sum) \
  X(uint8_t, row_warps, 1) /* one, or all of a CTA */
  TGEMM_SPEC(MergeSpec, TGEMM_MERGE_FIELDS)
};

struct MergeParams {
  View partials, values, indices;
  BatchShape batch;
  Divisor rows;
  uint32_t lines;  // the rows of all matrices
  uint32_t columns;
};

constexpr int kRepackThreads = 256;

struct RepackSpec {
#define TGEMM_REPACK_FIELDS(X) \
  X(uint8_t, element_bytes, 0) \
  X(bool, lanes_across_rows, false) /* the source's rows lie closer than its columns */
  TGEMM_SPEC(RepackSpec, TGEMM_REPACK_FIELDS)

  // Lanes on different rows each write a whole 32-byte sector.
  constexpr int thread_bytes() const { return lanes_across_rows ? 2 * kVectorBytes : kVectorBytes; }
};

struct RepackJob {
  View source;
  void* target;  // [matrices, rows, chunks * thread_bytes]
  BatchShape batch;
  int64_t run_stride;  // from each kRunUnits columns to the next
  uint32_t rows;
  uint32_t columns;
  uint32_t chunks;  // in a row
  uint64_t threads;
};

// One launch can serve both operands.
struct RepackParams {
  RepackJob jobs[2];
  uint32_t first_job_ctas;
};

// A thread takes kSplitValues, which give a vector of each term.
constexpr int kSplitThreads = 256;
constexpr int kSplitValues = kVectorBytes / bytes_of(Type::bf16);
constexpr int kSplitRunLanes = kTermRun / kSplitValues;

struct SplitSpec {
#define TGEMM_SPLIT_FIELDS(X) X(bool, runs_across_rows, false) /* the source's rows lie closer than its columns */
  TGEMM_SPEC(SplitSpec, TGEMM_SPLIT_FIELDS)
};

struct SplitParams {
  View source;
  void* target;  // [matrices, rows, runs, terms, kTermRun]
  BatchShape batch;
  RowMap a_rows;
  Divisor rows;
  Divisor runs;
  uint32_t columns;
  uint32_t threads;
  bool in_vectors;  // the source's rows are contiguous and aligned
};

constexpr int kCastThreads = 256;

// To contiguous float32.
struct CastSpec {
#define TGEMM_CAST_FIELDS(X) X(Type, source, Type::none)
  TGEMM_SPEC(CastSpec, TGEMM_CAST_FIELDS)
};

struct CastParams {
  View source;
  float* target;
  BatchShape batch;
  uint32_t rows;
  uint32_t columns;
  uint64_t elements;
};

// A CTA holds a segment of x in registers: up to kQuantizeHeld runs of kQuantizeRun elements a thread.
constexpr int kQuantizeRun = 8;
constexpr int kQuantizeHeld = 4;
constexpr int kQuantizeMaxThreads = 1024;

// A row takes a CTA, or some lanes of a warp if it is short. A whole tensor, or a very long row, is read twice by
// many CTAs: first to find their one scale.
enum class QuantizePass : uint8_t { row, in_parts, block, tile, short_row };

// A block of a row lies in neighbouring lanes, a run each. In a tile, each thread holds runs of several rows.
constexpr int kQuantizeBlockLanes = kScaleBlock / kQuantizeRun;
constexpr int kQuantizeTileThreads = kScaleBlock / kQuantizeHeld * kQuantizeBlockLanes;

struct QuantizeSpec {
#define TGEMM_QUANTIZE_FIELDS(X)                                              \
  X(Type, x, Type::none)                                                      \
  X(Type, q, Type::none)                                                      \
  X(QuantizePass, pass, QuantizePass::row)                                    \
  X(bool, in_vectors, false) /* every run is whole, contiguous and aligned */ \
  X(uint8_t, row_runs, 0)    /* the most that a short row has: a power of two */
  TGEMM_SPEC(QuantizeSpec, TGEMM_QUANTIZE_FIELDS)

  constexpr int row_lanes() const { return min<int>(row_runs, kWarpThreads); }
};

// Parts of rows, counted through all rows.
struct PartRange {
  uint32_t first;
  uint32_t count;
};

struct QuantizeParams {
  const void* x;
  uint8_t* q;
  float* scale;
  uint32_t* largest;  // the bits of each row's largest magnitude, between its two readings
  PartRange to_measure, to_store;
  int64_t segment_stride;
  int64_t element_stride;
  int64_t segment_length;
  int64_t elements;
  Divisor blocks_per_row;  // or parts
  Divisor tiles_down;      // in one matrix
  uint32_t rows;           // of one matrix for the tile pass, and of all for the block pass
};

constexpr int kMaxExperts = 4096;
constexpr int kOrderThreads = 1024;
constexpr int kOrderHeld = 4;  // pairs, by each thread

struct OrderSpec {
#define TGEMM_ORDER_FIELDS(X) X(bool, only_counts, false)
  TGEMM_SPEC(OrderSpec, TGEMM_ORDER_FIELDS)
};

struct OrderParams {
  Indices ids;  // the expert of each pair
  uint32_t pairs;
  uint32_t experts;
  Divisor top_k;
  int32_t* ends;       // of each expert's rows
  int32_t* tokens;     // of each row
  int32_t* places;     // the row of each pair
  uint32_t* to_clear;  // counters of the products
  uint32_t clear_count;
  uint32_t* counts;  // [chunks, experts + 1]
};

constexpr int kCombineThreads = 128;

struct CombineSpec {
#define TGEMM_COMBINE_FIELDS(X) \
  X(Type, type, Type::none)     \
  X(uint8_t, run, 1) /* the columns that a thread takes */
  TGEMM_SPEC(CombineSpec, TGEMM_COMBINE_FIELDS)
};

struct CombineParams {
  Combine combine;
  Divisor runs_per_row;
  uint32_t runs;
};

}  // namespace tgemm
