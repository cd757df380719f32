// What an epilogue is compiled with, and its arguments.
#pragma once

#include "core/view.h"

namespace tgemm {

constexpr int kMaxEpilogueTensors = 8;
constexpr int kMaxEpilogueNumbers = 16;
constexpr int kMaxSinks = 4;

// Where an epilogue's values go. Stored text holds these names, and can have any but the last.
#define TGEMM_SINK_KINDS(X) \
  X(store) X(sum) X(mean) X(amax) X(amin) X(max) X(min) X(argmax) X(argmin) X(logsumexp) X(block_sums) X(quantize)
enum class SinkKind : uint8_t { TGEMM_SINK_KINDS(TGEMM_ENUMERATOR) };

constexpr bool adds_up(SinkKind kind) {
  return kind == SinkKind::sum || kind == SinkKind::mean || kind == SinkKind::block_sums;
}
constexpr bool has_value(SinkKind kind) { return kind != SinkKind::argmax && kind != SinkKind::argmin; }
constexpr bool has_index(SinkKind kind) { return kind == SinkKind::max || kind == SinkKind::min || !has_value(kind); }
constexpr bool seeks_least(SinkKind kind) {
  return kind == SinkKind::amin || kind == SinkKind::min || kind == SinkKind::argmin;
}

// The tensors of a call. The epilogue has those before kA. For `gemm_quant`, kOutScale is written. kPartials is the
// first of the partial sums that a reduce adds. The result of the first sink is kOut.
enum Slot : uint8_t {
  kOut,
  kC,
  kBias,
  kScaleA,
  kScaleB,
  kScaleB2,
  kZeroA,
  kBSums,
  kOutScale,
  kOutZero,
  kFirstTensor,  // of the caller's program
  kSecondSink = kFirstTensor + kMaxEpilogueTensors,
  kA = kSecondSink + kMaxSinks - 1,
  kB,
  kZeroB,
  kPartials,
  kFirstIndices,  // of the sinks that have them beside their values
  kSlots = kFirstIndices + kMaxSinks
};

constexpr Slot tensor_slot(int index) { return static_cast<Slot>(kFirstTensor + index); }
constexpr Slot sink_slot(int index) { return index == 0 ? kOut : static_cast<Slot>(kSecondSink + index - 1); }
constexpr Slot indices_slot(int sink) { return static_cast<Slot>(kFirstIndices + sink); }

// What an epilogue's input changes with: nothing, the row, the column, or both.
enum class Extent : uint8_t { scalar, row, column, tile };

// How two columns of the product make one of the output: from [gate | up], from neighbours, or from two tensors.
enum class Halving : uint8_t { none, chunks, alternating, apart };

constexpr uint32_t product_column(Halving halving, uint32_t out_column, int half, uint32_t out_columns) {
  if (halving == Halving::apart) return out_column;
  return halving == Halving::alternating ? 2 * out_column + half : out_column + half * out_columns;
}

// In elements, from the view's own tensor to the one that holds this half.
constexpr int64_t to_half(Halving halving, int half, const View& view) {
  return halving == Halving::apart ? half * view.to_up : 0;
}

// It has meaning in one process alone, and is 0 for none.
struct ProgramId {
  uint8_t bytes[4]{};

  constexpr bool operator==(const ProgramId&) const = default;
};

// The caller's program, and its tensors. A kernel gets its printed function, and none of this.
struct UserProgram {
  struct Tensor {
    Type type = Type::none;
    Extent extent = Extent::scalar;

    constexpr bool operator==(const Tensor&) const = default;
  };

  ProgramId id;
  Tensor tensors[kMaxEpilogueTensors];

  constexpr bool operator==(const UserProgram&) const = default;
  constexpr bool any() const { return id != ProgramId{}; }
  template <class Visit>
  void for_each_field(Visit /*visit*/) const {}
};

// A program that wants more gets the tiles with the most room, and may spill.
constexpr int kMostProgramRegisters = 64;

// In heavy steps. Every built-in activation is within it.
constexpr int kMostInterleavedSteps = 3;

// What an epilogue's function needs of a kernel, for each row, column and element of the output.
struct EpilogueNeeds {
#define TGEMM_NEEDS_FIELDS(X)                                                                \
  X(uint8_t, row_words, 0)                                                                   \
  X(uint8_t, column_words, 0)                                                                \
  X(uint8_t, tile_inputs, 0)                                                                 \
  X(uint8_t, tile_bytes, 0)                                                                  \
  X(uint8_t, heavy_steps, 0) /* of a special function's cost, or a reduction across lanes */ \
  X(uint8_t, registers, 0)   /* for the caller's program */
  TGEMM_SPEC(EpilogueNeeds, TGEMM_NEEDS_FIELDS)
};

// What core/dataflow.h makes an epilogue of. A tensor of Type::none is absent.
struct EpilogueSpec {
#define TGEMM_EPILOGUE_FIELDS(X)                                                                    \
  X(Type, accumulator, Type::none)                                                                  \
  X(Type, out, Type::none)                                                                          \
  X(Type, c, Type::none)                                                                            \
  X(Type, bias, Type::none)                                                                         \
  X(Type, scale_a, Type::none)                                                                      \
  X(Type, scale_b, Type::none)                                                                      \
  X(Type, scale_b2, Type::none)                                                                     \
  X(Type, out_scale, Type::none)                                                                    \
  X(Activation, activation, Activation::none)                                                       \
  X(bool, gated, false)       /* an output column is made of two of the product */                  \
  X(bool, user_halves, false) /* by the caller's program, not the activation */                     \
  X(bool, alternating, false) /* the two are neighbours */                                          \
  X(bool, apart, false)       /* they come from two weights */                                      \
  X(bool, exact, false)       /* the arithmetic is in int64 */                                      \
  X(bool, alpha, false)       /* alpha is not 1 */                                                  \
  X(bool, gathered, false)    /* scale_a goes by the rows that a_rows names */                      \
  X(bool, norms, false)       /* scale_a has a row's sums of squares, and stands for 1 / its RMS */ \
  X(bool, zero_a, false)                                                                            \
  X(bool, out_scale_by_column, false)                                                               \
  X(bool, out_zero, false)                                                                          \
  X(bool, interleaved, false) /* out and c are runs of columns, viewed as a batch */                \
  X(bool, quantize, false)    /* each block of a row finds its out_scale */                         \
  X(uint8_t, stores, 1)       /* the first sinks, which are of the type `out` */                    \
  X(uint8_t, reductions, 0)   /* the others */                                                      \
  X(UserProgram, user, {})                                                                          \
  X(EpilogueNeeds, needs, {}) /* the planner fills it in */
  TGEMM_SPEC(EpilogueSpec, TGEMM_EPILOGUE_FIELDS)

  constexpr int halves() const { return gated ? 2 : 1; }
  constexpr Halving halving() const {
    return apart ? Halving::apart : alternating ? Halving::alternating : gated ? Halving::chunks : Halving::none;
  }
  constexpr int sinks() const { return stores + reductions; }
  constexpr bool only_fills_out() const { return stores == 1 && reductions == 0; }
  constexpr bool needs_whole_blocks() const { return quantize || reductions > 0; }
  constexpr Type reduced() const { return accumulator == Type::f64 ? Type::f64 : Type::f32; }
  constexpr bool has_c() const { return c != Type::none; }

  // For a tile of the product.
  constexpr int broadcast_bytes(int rows, int columns) const {
    return bytes_of(accumulator) * (rows * needs.row_words + columns / halves() * needs.column_words);
  }
};

// The scales that weigh each block of K. They belong to the mainloop, so the epilogue's own are then absent.
struct BlockScaleSpec {
#define TGEMM_BLOCK_SCALE_FIELDS(X) \
  X(bool, a, false)                 \
  X(bool, b, false)                 \
  X(uint8_t, segment, kScaleBlock) /* this many neighbouring columns share their scale */
  TGEMM_SPEC(BlockScaleSpec, TGEMM_BLOCK_SCALE_FIELDS)
  constexpr bool any() const { return a || b; }
};

// alpha or beta, ready in each type that an epilogue computes in.
struct Factor {
  double f64;
  float f32;
  int32_t i32;
};

// RMSNorm's factor for a row is rsqrt(sum of `blocks` values / length + epsilon).
struct RowNorm {
  uint32_t blocks = 0;
  float length = 0;
  float epsilon = 0;
};

struct EpilogueParams {
  BatchShape batch;
  uint32_t n;           // columns of the output: half of the product's if it is gated
  uint32_t in_vectors;  // a bit for each slot whose rows, and their halves, are contiguous and start on 16 bytes
  bool out_in_quads;    // rows of out are contiguous and start on a whole quad
  Factor alpha, beta;
  RowMap a_rows;
  RowNorm norm;
  View views[kA];
  float numbers_f32[kMaxEpilogueNumbers];
  double numbers_f64[kMaxEpilogueNumbers];
};

// Partial sums are read, and finished, four columns at a time.
constexpr int kQuad = 4;

// Partial sums of the product in global memory: [splits, batch..., M, N].
struct Partials {
  View view;
  int64_t split_stride;
  int64_t half_stride;  // from a gate column to its up column
  uint32_t splits;
  bool in_quads;  // every quad is contiguous and aligned
};

// A warp stores a subtile of 16 rows at a time, through staging buffers whose rows are at most 128 bytes.
constexpr int kSubtileRows = 16;
constexpr int kStagingBytes = kSubtileRows * 128;

// The widest swizzled row (128, 64, 32 or 16 bytes) that cuts `columns` of `type` into whole staging buffers.
constexpr int staging_row_bytes(Type type, int columns) {
  int row_bytes = 128;
  while (columns * bits_of(type) % (row_bytes * 8) != 0) row_bytes /= 2;
  return row_bytes;
}

}  // namespace tgemm
