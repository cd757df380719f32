// The operators' kernels. Each serves CUDA, CPU and Meta, and turns to a device only after the shared check.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/check.h"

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

}  // namespace tgemm
