// The operators' kernels. Each serves CUDA, CPU and Meta, and turns to a device only after the shared check.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/call.h"
#include "torch/check.h"
#include "torch/current_stream.h"

namespace tgemm {

// A boxed call's arguments: the top of its stack.
inline c10::ArrayRef<c10::IValue> arguments_of(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

template <class... Results>
void return_from(const c10::OperatorHandle& op, torch::jit::Stack& stack, Results&&... results) {
  torch::jit::drop(stack, op.schema().arguments().size());
  (stack.emplace_back(std::forward<Results>(results)), ...);
}

inline bool has_work(const at::Tensor& out) { return (out.is_cpu() || takes_cuda_path(out)) && out.numel() > 0; }

// Changes how a grouped product on CUDA treats its rows, given its output.
using Regrouping = std::function<void(Grouping& grouping, const at::Tensor& out)>;

at::Tensor new_output(const Checked& checked, const at::Tensor& like);

// For an `out` that has work.
void compute_gemm(const GemmArguments& args, const Checked& checked, const at::Tensor& out,
                  const Regrouping& regroup = {});
void compute_reduce(const GemmArguments& args, const Checked& checked, const at::Tensor& out);

// The result of any of the products but gemm_out. One that quantises leaves its scales in `args.out_scale`.
at::Tensor new_product(GemmArguments& args, const Regrouping& regroup = {});

// Fills in `args.results` with new tensors, and gives the first. A reduction keeps its dimension.
at::Tensor add_results(GemmArguments& args, const Checked& checked, const at::Tensor& like);

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, at::ScalarType dtype, std::string_view granularity);

}  // namespace tgemm
