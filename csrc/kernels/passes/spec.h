// Descriptions and arguments of the memory-bound kernels: reduce, repack and quantize.
#pragma once

#include "device/epilogue/spec.h"

namespace tgemm {

constexpr int kReduceThreads = 128;

struct ReduceSpec {
  EpilogueSpec epilogue;

  constexpr bool operator==(const ReduceSpec&) const = default;
};

struct ReduceParams {
  Partials partials;
  EpilogueParams epilogue;
  Divisor quads_per_row;
  Divisor rows;
  uint32_t quads;
};

constexpr int kRepackThreads = 256;

struct RepackSpec {
  uint8_t element_bytes;
  bool lanes_across_rows;  // for a source whose rows lie closer together than its columns

  constexpr bool operator==(const RepackSpec&) const = default;

  // Lanes on different rows each write a whole 32-byte sector.
  constexpr int thread_bytes() const { return lanes_across_rows ? 2 * kVectorBytes : kVectorBytes; }
};

struct RepackJob {
  View source;
  void* target;  // [matrices, rows, pieces * thread_bytes]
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

// A block holds a segment of x in registers: up to kQuantizeHeld runs of kQuantizeRun elements a thread.
constexpr int kQuantizeRun = 8;
constexpr int kQuantizeHeld = 4;
constexpr int kQuantizeMaxThreads = 1024;

// A row is one segment. A whole tensor takes two passes over its segments, as all of them share one scale.
enum class QuantizePass : uint8_t { row, tensor_max, tensor_apply, block, tile };

// A block of a row lies in neighbouring lanes, a run each. In a tile, each thread holds runs of several rows.
constexpr int kQuantizeBlockLanes = kScaleBlock / kQuantizeRun;
constexpr int kQuantizeTileThreads = kScaleBlock / kQuantizeHeld * kQuantizeBlockLanes;

struct QuantizeSpec {
  Type x;
  Type q;
  QuantizePass pass;
  bool in_vectors;  // every run is whole, contiguous and aligned

  constexpr bool operator==(const QuantizeSpec&) const = default;
};

struct QuantizeParams {
  const void* x;
  uint8_t* q;
  float* scale;
  uint32_t* tensor_max;  // the bits of the largest magnitude
  int64_t segment_stride;
  int64_t element_stride;
  int64_t segment_length;
  int64_t elements;
  Divisor blocks_per_row;
  Divisor tiles_down;  // a matrix
  uint32_t rows;       // of a matrix by tile, and of all matrices by block
};

}  // namespace tgemm
