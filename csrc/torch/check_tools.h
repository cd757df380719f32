// What the checks of operands and of the epilogue share.
#pragma once

#include "torch/check.h"
#include "torch/dtypes.h"

// Every refusal reads "tgemm: <argument> ..., expected ...".
#define TGEMM_REQUIRE(condition, ...) TORCH_CHECK(condition, "tgemm: ", __VA_ARGS__)

namespace tgemm {

constexpr int kMxGroup = 32;  // the values of MXFP4 that share a scale

// A size that depends on data counts as not 1, and as equal to any size that it has to equal.
inline bool is_one(const c10::SymInt& size) { return TORCH_GUARD_OR_FALSE(size.sym_eq(1)); }
inline bool same(const c10::SymInt& a, const c10::SymInt& b) { return a.sym_eq(b).expect_true(__FILE__, __LINE__); }

inline bool same(c10::SymIntArrayRef a, c10::SymIntArrayRef b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](const auto& x, const auto& y) { return same(x, y); });
}

inline c10::SymIntArrayRef without_last(c10::SymIntArrayRef shape, size_t count) {
  return shape.slice(0, shape.size() - min(count, shape.size()));
}

inline c10::SymInt blocks_of(const c10::SymInt& size, int64_t block = kScaleBlock) {
  return (size + (block - 1)) / block;
}

inline bool has_one_element(const at::Tensor& tensor) {
  return std::all_of(tensor.sym_sizes().begin(), tensor.sym_sizes().end(), is_one);
}

inline bool is_index(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong;
}

inline c10::SymIntArrayRef shown(const c10::SymDimVector& shape) { return shape; }

// Type::none if there is no format. Only a weight can be "fp4" or "fp12".
Type check_format(const char* name, const Name& format, bool of_weight = false);

struct EpilogueContext {
  Type accumulator;
  Type default_out;
  at::Device device;
  int64_t scale_block = 0;
  int64_t interleave = 0;
};

// Fills in the rest of `checked`, given its product's shape and its operands' types.
void check_epilogue(const GemmArguments& args, const EpilogueContext& context, Checked& checked);

}  // namespace tgemm
