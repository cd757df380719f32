// The operators' schemas, and their arguments as structs. The kernels are boxed, so that no signature repeats the
// two dozen arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

namespace tgemm {

// gemm and the operators that vary its arguments.
enum class GemmOp : uint8_t { gemm, gemm_out, gemm_quant, grouped_gemm, grouped_gemm_quant };

constexpr bool is_grouped(GemmOp op) { return op == GemmOp::grouped_gemm || op == GemmOp::grouped_gemm_quant; }
constexpr bool quantizes(GemmOp op) { return op == GemmOp::gemm_quant || op == GemmOp::grouped_gemm_quant; }

// The text between a schema's parentheses.
std::string gemm_parameters(GemmOp op);
std::string reduce_parameters();
std::string linear_parameters();
std::string experts_parameters();

using Name = std::optional<std::string_view>;

// An absent tensor is undefined. Names point into the values that they were read from.
struct EpilogueArguments {
  at::Tensor c, bias, scale_a, scale_b, zero_a, b_sums, out_scale, out_zero, zero_b, scale_b2;
  at::Scalar alpha = 1;
  at::Scalar beta = 1;
  Name activation;
  std::optional<at::ScalarType> out_dtype;
  Name out_format;
  Name epilogue;
  std::vector<at::Tensor> epilogue_args;
  std::vector<double> epilogue_numbers;
};

struct GemmArguments : EpilogueArguments {
  GemmOp op = GemmOp::gemm;
  at::Tensor out, a, b, offsets, a_rows;
  // Unless it is 0, `offsets` has the matrix of each row instead, and so many rows take each row of a.
  int64_t repeats = 0;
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

// A layer's weights come as it stores them, with a row for each output. With a `granularity`, its input is quantised.
struct LinearArguments {
  GemmArguments product;
  Name granularity;
};

struct ExpertsArguments {
  at::Tensor x, ids, weights;
  GemmArguments gate_up, down;
  Name granularity;
};

// The 8-bit type that meets this weight.
inline at::ScalarType quantized_like(const GemmArguments& args) {
  return args.b_format ? at::kFloat8_e4m3fn : args.b.scalar_type();
}

LinearArguments read_linear_arguments(c10::ArrayRef<c10::IValue> values);
ExpertsArguments read_experts_arguments(c10::ArrayRef<c10::IValue> values);
GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values);
ReduceArguments read_reduce_arguments(c10::ArrayRef<c10::IValue> values);

}  // namespace tgemm
