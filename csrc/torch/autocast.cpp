// Under autocast, 16- and 32-bit float operands are cast as torch.matmul's are, unless the call has
// `autocast=False`. Nothing else is cast.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "torch/operators.h"

namespace tgemm {
namespace {

template <c10::DeviceType kDevice>
void cast_operands(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      at::autocast::get_autocast_dispatch_key_from_device_type(kDevice));
  const size_t first = stack->size() - arguments_of(op, *stack).size();
  const bool casts = (*stack)[first + op.schema().argumentIndexWithName("autocast").value()].toBool();
  for (const size_t i : {first, first + 1}) {
    const at::Tensor operand = (*stack)[i].toTensor();
    if (casts && operand.element_size() > 1) {
      (*stack)[i] = at::autocast::cached_cast(at::autocast::get_autocast_dtype(kDevice), operand, kDevice);
    }
  }
  op.callBoxed(stack);
}

template <c10::DeviceType kDevice>
void register_casts(torch::Library& library) {
  for (const char* op : {"gemm", "_gemm_results", "gemm_quant", "_explain", "_compile", "_candidates"}) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<&cast_operands<kDevice>>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(tgemm, AutocastCUDA, library) { register_casts<c10::kCUDA>(library); }
TORCH_LIBRARY_IMPL(tgemm, AutocastCPU, library) { register_casts<c10::kCPU>(library); }

}  // namespace tgemm
