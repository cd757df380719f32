// Calls as the runtime sees them: addresses and strides, with no tensors.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/spec.h"

namespace tgemm {

// These tensors are the same for every row of the product. Their own rows, if they have any, run along K.
constexpr bool belongs_to_columns(int slot) {
  return slot == kB || slot == kBias || slot == kScaleB || slot == kScaleB2 || slot == kZeroB || slot == kBSums;
}

// Strides count elements, and are 0 along a dimension of size 1 and for an absent tensor.
struct Matrix {
  uintptr_t address = 0;
  Type type = Type::none;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  // Of an interleaved tensor, whose K (or N, in the output and c) comes in runs of kRunUnits.
  std::optional<int64_t> run_stride;
  bool padded = false;    // rows go on to a whole vector: an operand's with zeros, an output's with anything
  bool in_terms = false;  // float32 that a pass has split
  int64_t to_up = 0;      // as in a View
};

struct AddressRange {
  uintptr_t first;
  uintptr_t end;

  bool operator==(const AddressRange&) const = default;
  bool overlaps(const AddressRange& other) const { return first < other.end && other.first < end; }
};

struct BatchDim {
  int64_t size = 1;
  std::array<int64_t, kSlots> stride{};
};

constexpr int64_t kMaxIndex = (1L << 31) - 1;

// A product whose workspaces need more than this runs as several launches, each on some of the rows or matrices.
constexpr int64_t kWorkspaceLimit = 256L << 20;

constexpr int kNarrowestTile = 16;  // in columns of the output

// Of a row of float32 values, in whole runs.
constexpr int64_t term_bytes(int64_t values) { return round_up(values, kTermRun) * kTerms * bytes_of(Type::bf16); }

// What makes a call a grouped product. Its one batch dimension is then b's matrices, which no row meets two of.
struct Grouping {
  Groups groups;
  std::optional<RowMap> a_rows;
  // With `groups.by_row`, the product's kernel can add each token's rows. It needs a zeroed counter for each of its
  // tiles.
  std::optional<Combine> combine;
  uint32_t* counters = nullptr;
};

// A batch of M x N accumulators, from a product or from partial sums, and the epilogue that finishes them.
struct Call {
  int64_t m = 0;
  int64_t n = 0;  // before a gate halves it
  std::array<Matrix, kSlots> tensors;
  std::vector<BatchDim> batch;  // innermost first
  EpilogueSpec epilogue;
  double alpha = 1;
  double beta = 1;
  std::array<double, kMaxEpilogueNumbers> numbers{};
  RowNorm norm;
  std::optional<Grouping> grouping;

  int64_t matrices() const;
  bool gathers() const { return grouping && grouping->a_rows; }
  int64_t rows_of_a() const { return gathers() ? grouping->a_rows.value().a_rows : m; }
  int64_t out_columns() const { return n / epilogue.halves(); }

  // Merges batch dimensions where all strides allow it, and folds the innermost into M if b is broadcast along it.
  void simplify();

  // Whether the tensor, and each of its matrices and rows, starts on a multiple of `bytes`.
  bool rows_aligned(Slot slot, int64_t bytes) const;

  // Around the tensor in `slot`, if it has no more rows and columns than these. It is empty for an absent one.
  AddressRange range_of(Slot slot, int64_t rows, int64_t columns) const;

  // The call with only the batch dimensions along which `slot` changes.
  Call along(Slot slot) const;

  // Sets the batch strides of `slot`: packed matrices of `elements` each, broadcast wherever `like` is.
  void stack(Slot slot, Slot like, int64_t elements);

  // Keeps one half of the outermost dimension, which must be long enough to have two.
  bool has_halves() const { return !batch.empty() || m > kSliceRows; }
  void keep_half(bool second);

  // These need at most kBatchDims batch dimensions.
  View view(Slot slot) const;
  BatchShape batch_shape() const;
  EpilogueParams epilogue_params() const;

  // Slices start on a multiple of this many rows, which keeps an M-major operand aligned.
  static constexpr int64_t kSliceRows = 8;

 private:
  bool batch_continues_rows() const;
};

struct GemmCall : Call {
  int64_t k = 0;
  BlockScaleSpec block_scales;
  int64_t group = 0;        // the values of K that share a low-bit weight's scale and zero point, if not all do
  int64_t longest_sum = 0;  // the values of K that int32 may add up, if not all

  // The length of an operand's rows of K, as its strides count it.
  int64_t k_units(Slot operand) const { return units_along_k(operand, k); }
  int64_t units_along_k(Slot operand, int64_t values) const {
    return tensors[operand].in_terms ? term_bytes(values) / bytes_of(Type::f32)
                                     : units_of(tensors[operand].type, values);
  }
  int64_t k_bytes(Slot operand) const { return k_units(operand) * bytes_of(tensors[operand].type); }
};

// What is left of an epilogue on integers once their sums, less the zero point's share, are in float32.
constexpr EpilogueSpec on_float_sums(EpilogueSpec spec) {
  spec.accumulator = Type::f32;
  spec.zero_a = false;
  return spec;
}

struct ReduceCall : Call {
  int64_t splits = 0;
  int64_t split_stride = 0;
};

// Runs `visit` on slices that together make up the call, halving its outermost dimension while `too_big`.
template <class AnyCall, class TooBig, class Visit>
void for_each_slice(const AnyCall& call, TooBig too_big, Visit visit) {
  if (!too_big(call) || !call.has_halves()) return visit(call);
  for (const bool second : {false, true}) {
    AnyCall half = call;
    half.keep_half(second);
    for_each_slice(half, too_big, visit);
  }
}

}  // namespace tgemm
