// A call as the runtime sees it: addresses and strides, with no tensors.
#pragma once

#include <c10/util/SmallVector.h>

#include <array>
#include <optional>

#include "device/epilogue/spec.h"

namespace tgemm {

// For `reduce`, kA is the first of the partials. For `gemm_quant`, kOutScale is written.
enum Slot : uint8_t { kA, kB, kOut, kC, kBias, kScaleA, kScaleB, kZeroA, kBSums, kOutScale, kOutZero, kSlots };

// Strides count elements, and are 0 along a dimension of size 1 and for an absent tensor.
struct Matrix {
  uintptr_t address = 0;
  Type type = Type::none;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  // Of an interleaved tensor, whose K (or N, in the output and c) comes in runs of kRunUnits.
  std::optional<int64_t> run_stride;
  bool padded = false;  // rows of K go on with zeros to a whole vector
};

struct BatchDim {
  int64_t size = 1;
  std::array<int64_t, kSlots> stride{};
};

constexpr int64_t kMaxIndex = (1L << 31) - 1;

struct Call {
  int64_t m = 0;
  int64_t n = 0;  // of the product
  int64_t k = 0;
  std::array<Matrix, kSlots> tensors;
  c10::SmallVector<BatchDim, kBatchDims> batch;  // innermost first
  EpilogueSpec epilogue;
  BlockScaleSpec block_scales;
  double alpha = 1;
  double beta = 1;

  int64_t matrices() const;
  int64_t out_columns() const { return n / epilogue.halves(); }
  int64_t k_units() const { return k / values_per_unit(tensors[kA].type); }

  int64_t k_bytes() const { return k_units() * bytes_of(tensors[kA].type); }

  // Merges the batch dimensions that every tensor steps through evenly, and makes rows of one that b does not have.
  void simplify();

  // Whether the tensor, and each of its matrices and rows, starts on a multiple of `bytes`.
  bool rows_aligned(Slot slot, int64_t bytes) const;

  // The call with only the batch dimensions along which `slot` changes.
  Call along(Slot slot) const;

  // Lays a new tensor's matrices, of `elements` each, one after another along the dimensions where `like` changes.
  void stack(Slot slot, Slot like, int64_t elements);

  // These need at most kBatchDims batch dimensions.
  View view(Slot slot) const;
  BatchShape batch_shape() const;
  EpilogueParams epilogue_params() const;

  // Runs `visit` on slices that together make up the call, halving its outermost dimension while `too_big`.
  template <class TooBig, class Visit>
  void for_each_slice(TooBig too_big, Visit visit) const {
    if (!too_big(*this) || (batch.empty() && m <= kSliceRows)) return visit(*this);
    for (const Call& half : halves()) half.for_each_slice(too_big, visit);
  }

 private:
  // Slices start on a multiple of this many rows, which keeps an M-major operand aligned.
  static constexpr int64_t kSliceRows = 8;

  std::array<Call, 2> halves() const;
  bool batch_continues_rows() const;
};

}  // namespace tgemm
