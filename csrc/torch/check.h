// The one check of the arguments, which CUDA, CPU and Meta share. Sizes may be symbolic.
#pragma once

#include "core/plan.h"
#include "torch/arguments.h"

namespace tgemm {

// The shape of a @ b, or of the sum of the partials. A vector operand has M or N of 1, and the result lacks it.
struct ProductShape {
  c10::SymDimVector batch;
  c10::SymInt m, n, k;
  bool has_rows = true;
  bool has_columns = true;
  // Of a grouped product. Its batch is b's matrices, which neither a nor the result has.
  std::optional<c10::SymInt> rows_of_a;

  c10::SymDimVector with_columns(const c10::SymInt& columns) const;
};

// What valid arguments amount to.
struct Checked {
  ProductShape product;
  c10::SymDimVector out_shape;
  bool pads_rows = false;  // of the output, to whole vectors
  Type a = Type::none;
  Type b = Type::none;
  EpilogueSpec epilogue;
  double alpha = 1;
  double beta = 1;
  std::array<double, kMaxEpilogueNumbers> numbers{};
  RowNorm norm;
  BlockScaleSpec block_scales;
  int64_t group = 0;
  int64_t longest_sum = 0;  // as in a GemmCall
  Request request;
};

// Of the scales of a tensor of `shape`.
c10::SymDimVector scale_shape(c10::SymIntArrayRef shape, Granularity granularity);

// Each throws a RuntimeError that names the argument at fault.
// A grouped product's tensors are left with three dimensions, and sums that could wrap get block scales.
Checked check_gemm(GemmArguments& args);
Checked check_reduce(const GemmArguments& args);
Granularity check_quantize(const at::Tensor& x, at::ScalarType dtype, std::string_view granularity);

}  // namespace tgemm
