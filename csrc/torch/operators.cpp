#include "torch/operators.h"

#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "kernels/passes/host.h"
#include "runtime/gemm.h"
#include "torch/cpu.h"
#include "torch/current_stream.h"
#include "torch/dtypes.h"
#include "torch/overlap.h"

namespace tgemm {
namespace {

at::Tensor new_output(const Checked& checked, const at::Tensor& like) {
  return at::empty_symint(checked.out_shape, like.options().dtype(dtype_of(checked.epilogue.out)));
}

at::Tensor new_scale(const at::Tensor& like, Granularity granularity) {
  return at::empty_symint(scale_shape(like.sym_sizes(), granularity), like.options().dtype(at::kFloat));
}

bool has_work(const at::Tensor& out) { return !out.is_meta() && out.numel() > 0; }

void compute_gemm(const GemmArguments& args, const Checked& checked, const at::Tensor& out) {
  const Matrices matrices(args, out, checked);
  if (out.is_cpu()) return cpu::gemm(matrices, checked);
  CurrentStream stream(out.device());
  run_gemm(stream, matrices.gemm_call(), checked.request);
}

template <GemmOp kOp>
void gemm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  GemmArguments args = read_gemm_arguments(kOp, arguments_of(op, *stack));
  const Checked checked = check_gemm(args);
  if (kOp == GemmOp::gemm_out && !args.out.is_meta()) check_out_overlap(args);
  at::Tensor out = kOp == GemmOp::gemm_out ? args.out : new_output(checked, args.a);
  if (kOp == GemmOp::gemm_quant) args.out_scale = new_scale(out, Granularity::block);
  if (has_work(out)) compute_gemm(args, checked, out);
  if (kOp == GemmOp::gemm_quant) return return_from(op, *stack, std::move(out), std::move(args.out_scale));
  if (kOp == GemmOp::gemm_out) return return_from(op, *stack);
  return_from(op, *stack, std::move(out));
}

void compute_reduce(const ReduceArguments& args, const Checked& checked, const at::Tensor& out) {
  const at::Tensor& partials = args.partials;
  const Matrices matrices(args, out, checked);
  if (out.is_cpu()) return cpu::reduce(partials, matrices, checked);
  CurrentStream stream(out.device());
  run_reduce(stream, {matrices.call(), partials.size(0), partials.size(0) > 1 ? partials.stride(0) : 0});
}

void reduce(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const ReduceArguments args = read_reduce_arguments(arguments_of(op, *stack));
  const Checked checked = check_reduce(args);
  at::Tensor out = new_output(checked, args.partials);
  if (has_work(out)) compute_reduce(args, checked, out);
  return_from(op, *stack, std::move(out));
}

void quantize_on_cuda(const at::Tensor& x, at::Tensor& q, at::Tensor& scale, Granularity granularity) {
  CurrentStream stream(x.device());
  const at::Tensor rows = x.reshape({-1, granularity == Granularity::tensor ? x.numel() : x.size(-1)});
  const int64_t row_stride = rows.size(0) > 1 ? rows.stride(0) : 0;
  run_quantize(stream,
               {.x = {reinterpret_cast<uintptr_t>(rows.const_data_ptr()), type_of(x), row_stride, rows.stride(1)},
                .q = {reinterpret_cast<uintptr_t>(q.mutable_data_ptr()), type_of(q)},
                .scale = scale.mutable_data_ptr<float>(),
                .rows = rows.size(0),
                .matrix_rows = x.dim() > 1 ? x.size(-2) : 1,
                .length = rows.size(1),
                .granularity = granularity});
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, at::ScalarType dtype, std::string_view name) {
  const Granularity granularity = check_quantize(x, dtype, name);
  at::Tensor q = at::empty_symint(x.sym_sizes(), x.options().dtype(dtype));
  at::Tensor scale = new_scale(x, granularity);
  if (x.is_meta()) return {q, scale};
  if (x.numel() == 0) {
    scale.fill_(1);
  } else if (x.is_cpu()) {
    cpu::quantize(x, q, scale, granularity);
  } else {
    quantize_on_cuda(x, q, scale, granularity);
  }
  return {q, scale};
}

void register_kernels(torch::Library& library) {
  library.impl("gemm", torch::CppFunction::makeFromBoxedFunction<&gemm<GemmOp::gemm>>());
  library.impl("gemm_out", torch::CppFunction::makeFromBoxedFunction<&gemm<GemmOp::gemm_out>>());
  library.impl("gemm_quant", torch::CppFunction::makeFromBoxedFunction<&gemm<GemmOp::gemm_quant>>());
  library.impl("reduce", torch::CppFunction::makeFromBoxedFunction<&reduce>());
  library.impl("quantize", &quantize);
}

}  // namespace

TORCH_LIBRARY(tgemm, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def(("gemm(" + gemm_parameters(GemmOp::gemm) + ") -> Tensor").c_str(), tags);
  library.def(("gemm_out(" + gemm_parameters(GemmOp::gemm_out) + ") -> ()").c_str(), tags);
  library.def(("gemm_quant(" + gemm_parameters(GemmOp::gemm_quant) + ") -> (Tensor, Tensor)").c_str(), tags);
  library.def(("reduce(" + reduce_parameters() + ") -> Tensor").c_str(), tags);
  library.def("quantize(Tensor x, ScalarType dtype, str granularity=\"row\") -> (Tensor, Tensor)", tags);
}

TORCH_LIBRARY_IMPL(tgemm, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, Meta, library) { register_kernels(library); }

}  // namespace tgemm
