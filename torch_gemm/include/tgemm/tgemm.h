// tgemm's operators for LibTorch programs. Link the CMake target tgemm::tgemm. docs/operators.md is the reference.
//
// Arguments go to the dispatcher by name, so a program keeps working when a later release adds one.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

namespace tgemm {

// The optional arguments of gemm. New ones come last, so that initialisers stay valid. What is left empty takes the
// operator's default.
struct Options {
  std::optional<at::Tensor> c, bias, scale_a, scale_b, zero_a, b_sums, out_scale, out_zero;
  std::optional<at::Scalar> alpha, beta;
  std::optional<std::string> activation;
  std::optional<at::ScalarType> out_dtype;
  std::optional<std::string> a_format, b_format;
  std::optional<int64_t> scale_block;
  std::optional<std::string> out_format;
  std::optional<int64_t> interleave, split_k;
  std::optional<std::string> split_k_mode;
  std::optional<bool> fast_accum, batch_invariant;
  std::optional<std::string> plan;
  std::optional<at::Tensor> zero_b, scale_b2;
  std::optional<std::string> epilogue;  // its text, as docs/epilogues.md defines it
  std::optional<std::vector<at::Tensor>> epilogue_args;
  std::optional<std::vector<double>> epilogue_numbers;
  std::optional<at::Tensor> a_rows;  // of grouped_gemm
};

namespace detail {

inline c10::OperatorHandle find(const char* name) { return c10::Dispatcher::singleton().findSchemaOrThrow(name, ""); }

// The schema refuses an option that its operator does not take.
inline torch::jit::Stack call(const c10::OperatorHandle& op, torch::jit::Stack stack, const Options& options = {}) {
  std::unordered_map<std::string, c10::IValue> named;
  const auto add = [&](const char* name, const auto& value) {
    if (value) named.emplace(name, *value);
  };
  add("c", options.c);
  add("bias", options.bias);
  add("scale_a", options.scale_a);
  add("scale_b", options.scale_b);
  add("zero_a", options.zero_a);
  add("b_sums", options.b_sums);
  add("out_scale", options.out_scale);
  add("out_zero", options.out_zero);
  add("zero_b", options.zero_b);
  add("scale_b2", options.scale_b2);
  add("alpha", options.alpha);
  add("beta", options.beta);
  add("activation", options.activation);
  add("out_dtype", options.out_dtype);
  add("a_format", options.a_format);
  add("b_format", options.b_format);
  add("scale_block", options.scale_block);
  add("out_format", options.out_format);
  add("interleave", options.interleave);
  add("split_k", options.split_k);
  add("split_k_mode", options.split_k_mode);
  add("fast_accum", options.fast_accum);
  add("batch_invariant", options.batch_invariant);
  add("plan", options.plan);
  add("epilogue", options.epilogue);
  add("epilogue_args", options.epilogue_args);
  add("epilogue_numbers", options.epilogue_numbers);
  add("a_rows", options.a_rows);
  op.schema().checkAndNormalizeInputs(stack, named);
  op.callBoxed(stack);
  return stack;
}

inline std::tuple<at::Tensor, at::Tensor> values_and_scale(const torch::jit::Stack& results) {
  return {results[0].toTensor(), results[1].toTensor()};
}

}  // namespace detail

inline at::Tensor gemm(const at::Tensor& a, const at::Tensor& b, const Options& options = {}) {
  static const c10::OperatorHandle op = detail::find("tgemm::gemm");
  return detail::call(op, {a, b}, options)[0].toTensor();
}

inline void gemm_out(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const Options& options = {}) {
  static const c10::OperatorHandle op = detail::find("tgemm::gemm_out");
  detail::call(op, {out, a, b}, options);
}

inline std::tuple<at::Tensor, at::Tensor> gemm_quant(const at::Tensor& a, const at::Tensor& b,
                                                     const Options& options = {}) {
  static const c10::OperatorHandle op = detail::find("tgemm::gemm_quant");
  return detail::values_and_scale(detail::call(op, {a, b}, options));
}

inline at::Tensor grouped_gemm(const at::Tensor& a, const at::Tensor& b, const at::Tensor& offsets,
                               const Options& options = {}) {
  static const c10::OperatorHandle op = detail::find("tgemm::grouped_gemm");
  return detail::call(op, {a, b, offsets}, options)[0].toTensor();
}

inline at::Tensor reduce(const at::Tensor& partials, const Options& options = {}) {
  static const c10::OperatorHandle op = detail::find("tgemm::reduce");
  return detail::call(op, {partials}, options)[0].toTensor();
}

inline std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, at::ScalarType dtype,
                                                   const std::string& granularity = "row") {
  static const c10::OperatorHandle op = detail::find("tgemm::quantize");
  return detail::values_and_scale(detail::call(op, {x, dtype, granularity}));
}

}  // namespace tgemm
