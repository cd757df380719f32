#include "torch/operators.h"

#include <torch/library.h>

#include "core/program.h"
#include "kernels/passes/host.h"
#include "runtime/gemm.h"
#include "torch/check_tools.h"
#include "torch/cpu.h"
#include "torch/current_stream.h"
#include "torch/dtypes.h"
#include "torch/joined.h"
#include "torch/overlap.h"
#include "torch/plain_batch.h"

namespace tgemm {
namespace {

at::Tensor new_scale(const at::Tensor& like, Granularity granularity) {
  return new_tensor(scale_shape(like.sym_sizes(), granularity), at::kFloat, like);
}

template <GemmOp kOp>
void gemm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  GemmArguments args = read_gemm_arguments(kOp, arguments_of(op, *stack));
  at::Tensor out = new_product(args);
  if (quantizes(kOp)) return return_from(op, *stack, std::move(out), std::move(args.out_scale));
  return_from(op, *stack, std::move(out));
}

void gemm_results(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  GemmArguments args = read_gemm_arguments(kGemmResults, arguments_of(op, *stack));
  if (!args.other_weights.empty()) return return_from(op, *stack, joined_results(args));
  const Checked checked = check_gemm(args);
  const at::Tensor first = add_results(args, checked, args.a);
  if (std::ranges::any_of(args.results, [](const auto& result) { return has_work(result.second); }))
    compute_gemm(args, checked, first);
  std::vector<at::Tensor> results;
  for (auto& [slot, result] : args.results) results.push_back(std::move(result));
  return_from(op, *stack, std::move(results));
}

void gemm_out(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  GemmArguments args = read_gemm_arguments(kGemmOut, arguments_of(op, *stack));
  const Checked checked = check_gemm(args);
  if (!args.out.is_meta()) check_out_overlap(args);
  if (has_work(args.out)) compute_gemm(args, checked, args.out);
  return_from(op, *stack);
}

void reduce(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const GemmArguments args = read_gemm_arguments(kReduce, arguments_of(op, *stack));
  const Checked checked = check_reduce(args);
  at::Tensor out = new_output(checked, args.partials);
  if (has_work(out)) compute_reduce(args, checked, out);
  return_from(op, *stack, std::move(out));
}

void quantize_on_cuda(const at::Tensor& x, at::Tensor& q, at::Tensor& scale, Granularity granularity) {
  CurrentStream stream(x.device());
  const int64_t length = granularity == Granularity::tensor ? x.numel() : x.size(-1);
  const bool is_dense = x.is_contiguous();  // then a view would only cost the host time
  const at::Tensor rows = is_dense ? x : x.reshape({-1, length});
  const int64_t row_stride = x.numel() == length ? 0 : is_dense ? length : rows.stride(0);
  run_quantize(stream, {.x = {reinterpret_cast<uintptr_t>(rows.const_data_ptr()), type_of(x), row_stride,
                              is_dense ? 1 : rows.stride(1)},
                        .q = {reinterpret_cast<uintptr_t>(q.mutable_data_ptr()), type_of(q)},
                        .scale = static_cast<float*>(scale.mutable_data_ptr()),
                        .rows = x.numel() / length,
                        .matrix_rows = x.dim() > 1 ? x.size(-2) : 1,
                        .length = length,
                        .granularity = granularity});
}

void register_kernels(torch::Library& library) {
  library.impl("gemm", torch::CppFunction::makeFromBoxedFunction<&gemm<kGemm>>());
  library.impl("_gemm_results", torch::CppFunction::makeFromBoxedFunction<&gemm_results>());
  library.impl("gemm_out", torch::CppFunction::makeFromBoxedFunction<&gemm_out>());
  library.impl("gemm_quant", torch::CppFunction::makeFromBoxedFunction<&gemm<kGemmQuant>>());
  library.impl("grouped_gemm", torch::CppFunction::makeFromBoxedFunction<&gemm<kGrouped>>());
  library.impl("_grouped_gemm_quant", torch::CppFunction::makeFromBoxedFunction<&gemm<kGroupedQuant>>());
  library.impl("reduce", torch::CppFunction::makeFromBoxedFunction<&reduce>());
  library.impl("quantize", &quantize);
}

}  // namespace

at::Tensor new_output(const Checked& checked, const at::Tensor& like) {
  const Type type = checked.epilogue.out;
  if (!checked.pads_rows) return new_tensor(checked.out_shape, dtype_of(type), like);
  const int64_t in_vector = kVectorBytes / bytes_of(type);
  const c10::SymInt& columns = checked.out_shape.back();
  const c10::SymDimVector padded = checked.product.with_columns(blocks_of(columns, in_vector) * in_vector);
  return new_tensor(padded, dtype_of(type), like).narrow_symint(-1, 0, columns);
}

void compute_gemm(const GemmArguments& args, const Checked& checked, const at::Tensor& out, const Regrouping& regroup) {
  const Matrices matrices(args, out, checked);
  if (out.is_cpu())
    return is_grouped(args.op) ? cpu::grouped_gemm(args, matrices.views(), checked)
                               : cpu::gemm(matrices.views(), checked);
  GemmCall call = matrices.gemm_call();
  if (call.matrices() == 0) {  // no group has any of the rows
    out.zero_();
    if (checked.epilogue.quantize) args.out_scale.fill_(1);
    return;
  }
  if (const std::optional<GemmArguments> plain = with_plain_batch(args, out, call)) {
    const GemmCall plain_call = Matrices(*plain, out, checked).gemm_call();
    CurrentStream stream(out.device());
    return run_gemm(stream, plain_call, checked.request);
  }
  if (regroup && call.grouping) regroup(*call.grouping, out);
  CurrentStream stream(out.device());
  run_gemm(stream, call, checked.request);
}

void compute_reduce(const GemmArguments& args, const Checked& checked, const at::Tensor& out) {
  const at::Tensor& partials = args.partials;
  const Matrices matrices(args, out, checked);
  if (out.is_cpu()) return cpu::reduce(partials, matrices.views(), checked);
  CurrentStream stream(out.device());
  run_reduce(stream, {matrices.call(), partials.size(0), partials.size(0) > 1 ? partials.stride(0) : 0});
}

at::Tensor add_results(GemmArguments& args, const Checked& checked, const at::Tensor& like) {
  const EpilogueSpec& spec = checked.epilogue;
  for (int sink = 0; sink < spec.stores; ++sink) args.results.emplace_back(sink_slot(sink), new_output(checked, like));
  for (int sink = spec.stores; sink < spec.sinks(); ++sink) {
    const SinkKind kind = program_of(spec.user.id).sinks[sink].kind;
    const c10::SymDimVector shape =
        checked.product.with_columns(kind == SinkKind::block_sums ? blocks_of(checked.out_shape.back()) : 1);
    const at::ScalarType type = has_value(kind) ? dtype_of(spec.reduced()) : at::kLong;
    args.results.emplace_back(sink_slot(sink), new_tensor(shape, type, like));
    if (has_value(kind) && has_index(kind))
      args.results.emplace_back(indices_slot(sink), new_tensor(shape, at::kLong, like));
  }
  return args.results.front().second;
}

at::Tensor new_product(GemmArguments& args, const Regrouping& regroup) {
  const Checked checked = check_gemm(args);
  at::Tensor out = new_output(checked, args.a);
  if (checked.epilogue.quantize) args.out_scale = new_scale(out, Granularity::block);
  if (has_work(out)) compute_gemm(args, checked, out, regroup);
  return out;
}

std::tuple<at::Tensor, at::Tensor> quantize(const at::Tensor& x, at::ScalarType dtype, std::string_view granularity) {
  const Granularity groups = check_quantize(x, dtype, granularity);
  at::Tensor q = new_tensor(x.sym_sizes(), dtype, x);
  at::Tensor scale = new_scale(x, groups);
  if (x.is_meta() && !rehearsal) return {q, scale};
  if (x.numel() == 0) {
    scale.fill_(1);
  } else if (x.is_cpu()) {
    cpu::quantize(x, q, scale, groups);
  } else {
    quantize_on_cuda(x, q, scale, groups);
  }
  return {q, scale};
}

TORCH_LIBRARY(tgemm, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def(("gemm(" + gemm_parameters(kGemm) + ") -> Tensor").c_str(), tags);
  library.def(("_gemm_results(" + gemm_parameters(kGemmResults) + ") -> Tensor[]").c_str(), tags);
  library.def(("gemm_out(" + gemm_parameters(kGemmOut) + ") -> ()").c_str(), tags);
  library.def(("gemm_quant(" + gemm_parameters(kGemmQuant) + ") -> (Tensor, Tensor)").c_str(), tags);
  library.def(("grouped_gemm(" + gemm_parameters(kGrouped) + ") -> Tensor").c_str(), tags);
  library.def(("_grouped_gemm_quant(" + gemm_parameters(kGroupedQuant) + ") -> (Tensor, Tensor)").c_str(), tags);
  library.def(("reduce(" + gemm_parameters(kReduce) + ") -> Tensor").c_str(), tags);
  library.def("quantize(Tensor x, ScalarType dtype, str granularity=\"row\") -> (Tensor, Tensor)", tags);
}

TORCH_LIBRARY_IMPL(tgemm, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, Meta, library) { register_kernels(library); }

}  // namespace tgemm
