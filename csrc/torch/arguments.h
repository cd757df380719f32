// The operators' schemas, and their arguments as structs. The kernels are boxed, so that no signature repeats the
// two dozen arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

namespace tgemm {

// gemm and the operators that vary its arguments.
enum class GemmOp : uint8_t { gemm, gemm_out, gemm_quant };

// The text between a schema's parentheses.
std::string gemm_parameters(GemmOp op);
std::string reduce_parameters();

using Name = std::optional<std::string_view>;

// An absent tensor is undefined. Names point into the values that they were read from.
struct EpilogueArguments {
  at::Tensor c, bias, scale_a, scale_b, zero_a, b_sums, out_scale, out_zero, zero_b, scale_b2;
  at::Scalar alpha, beta;
  Name activation;
  std::optional<at::ScalarType> out_dtype;
  Name out_format;
};

struct GemmArguments : EpilogueArguments {
  GemmOp op = GemmOp::gemm;
  at::Tensor out, a, b;
  Name a_format, b_format;
  int64_t scale_block = 0;
  int64_t interleave = 0;
  std::optional<int64_t> split_k;
  Name split_k_mode;
  bool fast_accum = false;
  bool batch_invariant = false;
  Name plan;
};

struct ReduceArguments : EpilogueArguments {
  at::Tensor partials;
};

GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values);
ReduceArguments read_reduce_arguments(c10::ArrayRef<c10::IValue> values);

}  // namespace tgemm
