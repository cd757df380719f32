// The private operators behind an eager nn.Linear: quantize and a product, on a weight as it is stored. As several
// calls from Python, they would cost the host more than a small product costs the GPU.
#include <torch/library.h>

#include "torch/operators.h"

namespace tgemm {
namespace {

template <GemmOp kOp>
void linear(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto [args, granularity] = read_linear_arguments(arguments_of(op, *stack));
  args.op = kOp;
  args.a = args.a.contiguous();  // one layout of the input bounds the kernels that a layer can need
  if (granularity) {
    args.out_dtype = args.out_dtype.value_or(args.a.scalar_type());
    std::tie(args.a, args.scale_a) = quantize(args.a, quantized_like(args), *granularity);
  }
  if (quantizes(kOp)) args.out_dtype = quantized_like(args);
  at::Tensor out = new_product(args);
  if (quantizes(kOp)) return return_from(op, *stack, std::move(out), std::move(args.out_scale));
  return_from(op, *stack, std::move(out));
}

void register_kernels(torch::Library& library) {
  library.impl("_linear", torch::CppFunction::makeFromBoxedFunction<&linear<kGemm>>());
  library.impl("_linear_quant", torch::CppFunction::makeFromBoxedFunction<&linear<kGemmQuant>>());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  library.def(("_linear(" + linear_parameters() + ") -> Tensor").c_str());
  library.def(("_linear_quant(" + linear_parameters() + ") -> (Tensor, Tensor)").c_str());
}

TORCH_LIBRARY_IMPL(tgemm, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, Meta, library) { register_kernels(library); }

}  // namespace tgemm
