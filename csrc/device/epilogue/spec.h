// What an epilogue is compiled with, and its arguments.
#pragma once

#include "core/view.h"

namespace tgemm {

// The operations that an epilogue is compiled with. A tensor of Type::none is absent.
struct EpilogueSpec {
#define TGEMM_EPILOGUE_FIELDS(X)                                                     \
  X(Type, accumulator, Type::none)                                                   \
  X(Type, out, Type::none)                                                           \
  X(Type, c, Type::none)                                                             \
  X(Type, bias, Type::none)                                                          \
  X(Type, scale_a, Type::none)                                                       \
  X(Type, scale_b, Type::none)                                                       \
  X(Type, scale_b2, Type::none)                                                      \
  X(Type, out_scale, Type::none)                                                     \
  X(Activation, activation, Activation::none)                                        \
  X(bool, gated, false)                                                              \
  X(bool, exact, false) /* the arithmetic is in int64 */                             \
  X(bool, alpha, false) /* alpha is not 1 */                                         \
  X(bool, zero_a, false)                                                             \
  X(bool, out_scale_by_column, false)                                                \
  X(bool, out_zero, false)                                                           \
  X(bool, interleaved, false) /* out and c are runs of columns, viewed as a batch */ \
  X(bool, quantize, false)    /* each block of a row finds its out_scale */
  TGEMM_SPEC(EpilogueSpec, TGEMM_EPILOGUE_FIELDS)

  // A gated output column is made of two columns of the product: one from each half of [gate | up].
  constexpr int halves() const { return gated ? 2 : 1; }
  constexpr bool has_c() const { return c != Type::none; }
  constexpr bool has_bias() const { return bias != Type::none; }
  constexpr bool has_row_scale() const { return alpha || scale_a != Type::none; }
  constexpr bool has_column_scale() const { return scale_b != Type::none || scale_b2 != Type::none; }
  constexpr bool has_row_out_scale() const { return out_scale != Type::none && !out_scale_by_column; }
  constexpr bool has_column_out_scale() const { return out_scale != Type::none && out_scale_by_column; }

  // How many of its operations need special functions, or a reduction across lanes.
  constexpr int heavy_steps() const {
    return int{activation != Activation::none && activation != Activation::relu} + int{quantize};
  }

  // How many values the epilogue needs for each row and each column of the product.
  constexpr int row_broadcasts() const {
    return int{has_row_scale()} + int{has_row_out_scale()} + int{zero_a} + int{out_zero};
  }
  constexpr int column_broadcasts() const {
    return int{has_column_scale()} + int{has_bias()} + int{has_column_out_scale()} + int{zero_a};
  }
  constexpr int broadcast_bytes(int rows, int columns) const {
    return bytes_of(accumulator) * (rows * row_broadcasts() + columns * column_broadcasts());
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

struct EpilogueParams {
  BatchShape batch;
  uint32_t n;         // columns of the output: half of the product's under a gated activation
  bool c_in_vectors;  // rows of c are contiguous and start on 16 bytes
  bool out_in_quads;  // rows of out are contiguous and start on a whole quad
  Factor alpha, beta;
  View out, c, bias, scale_a, scale_b, scale_b2, zero_a, b_sums, out_scale, out_zero;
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
