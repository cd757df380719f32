// The operators have no gradients. A forward works on tensors that require grad, and its backward raises, as
// does forward-mode differentiation.
//
// PyTorch's own fallback raises while torch.compile traces the backward, which fails the forward too. So the backward
// here calls an operator that traces like any other, and raises only when it runs.
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "torch/operators.h"

namespace tgemm {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor no_backward(const at::Tensor& grad, c10::SymIntArrayRef shape, at::ScalarType dtype, std::string_view op) {
  TORCH_CHECK(grad.is_meta(), op,
              " is for inference and has no backward. Call it under torch.no_grad(), or detach its inputs");
  return grad.new_empty_symint(shape, dtype);
}

bool writes_first_argument(const c10::OperatorHandle& op) { return op.schema().returns().empty(); }

bool returns_a_list(const c10::OperatorHandle& op) {
  return !writes_first_argument(op) && op.schema().returns()[0].type()->kind() == c10::ListType::Kind;
}

void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowAutograd guard;
  op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
}

struct NoBackward : torch::autograd::Function<NoBackward> {
  // Takes the operator's results off the stack, and returns them. For gemm_out, `out` is the first of `inputs`.
  static variable_list forward(AutogradContext* context, at::TensorList inputs, const c10::OperatorHandle* op,
                               c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    context->saved_data["op"] = op->schema().name();
    for (size_t i = 0; i < inputs.size(); ++i) {
      context->saved_data[c10::str("shape", i)] = inputs[i].sym_sizes();
      context->saved_data[c10::str("dtype", i)] = inputs[i].scalar_type();
    }
    context->saved_data["inputs"] = static_cast<int64_t>(inputs.size());
    run_below_autograd(*op, keys, stack);
    if (writes_first_argument(*op)) {
      context->mark_dirty({inputs[0]});
      return {inputs[0]};
    }
    if (returns_a_list(*op)) return torch::jit::pop(*stack).toTensorVector();
    variable_list results(op->schema().returns().size());
    for (auto result = results.rbegin(); result != results.rend(); ++result)
      *result = torch::jit::pop(*stack).toTensor();
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto raise =
        c10::Dispatcher::singleton().findSchemaOrThrow("tgemm::_no_backward", "").typed<decltype(no_backward)>();
    auto& saved = context->saved_data;
    constexpr int kOtherArguments = 3;
    const int64_t inputs = saved["inputs"].toInt();
    variable_list results(inputs + kOtherArguments);
    for (int64_t i = 0; i < inputs; ++i) {
      if (!context->needs_input_grad(i)) continue;
      results[i] = raise.call(grads.back(), saved[c10::str("shape", i)].toSymIntVector(),
                              saved[c10::str("dtype", i)].toScalarType(), saved["op"].toStringView());
    }
    return results;
  }
};

void forward_only(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::ArrayRef<c10::IValue> arguments = arguments_of(op, *stack);
  const auto for_each_tensor = [&](auto visit) {
    for (const c10::IValue& value : arguments) {
      if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
      if (!value.isTensorList()) continue;
      for (const c10::IValue& element : value.toListRef()) visit(element.toTensor());
    }
  };
  bool requires_grad = false;
  for_each_tensor([&](const at::Tensor& tensor) {
    // Forward mode needs no grad mode, and a result without a tangent would pass for one whose tangent is zero.
    TORCH_CHECK(!torch::autograd::isFwGradDefined(tensor), op.schema().name(),
                " is for inference and has no forward-mode derivative. Pass tensors without tangents");
    requires_grad |= tensor.requires_grad();
  });
  if (!at::GradMode::is_enabled() || !requires_grad) return run_below_autograd(op, keys, stack);
  // torch.func would refuse the node below in words that name neither the operator nor the cause.
  TORCH_CHECK(!keys.has(c10::DispatchKey::FuncTorchDynamicLayerBackMode), op.schema().name(),
              " is for inference and has no backward, which torch.func is asking for");
  variable_list inputs;
  for_each_tensor([&](const at::Tensor& tensor) { inputs.push_back(tensor); });
  if (writes_first_argument(op)) torch::autograd::check_inplace(inputs[0], true);
  const variable_list results = NoBackward::apply(at::TensorList(inputs), &op, keys, stack);
  if (returns_a_list(op)) stack->emplace_back(results);
  else if (!writes_first_argument(op)) stack->insert(stack->end(), results.begin(), results.end());
}

void bump_version_of_out(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const at::Tensor out = arguments_of(op, *stack).front().toTensor();
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  torch::autograd::impl::bump_version(out);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  library.def("_no_backward(Tensor grad, SymInt[] shape, ScalarType dtype, str op) -> Tensor",
              {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(tgemm, CompositeExplicitAutograd, library) { library.impl("_no_backward", &no_backward); }

TORCH_LIBRARY_IMPL(tgemm, Autograd, library) {
  for (const char* op : {"gemm", "_gemm_results", "gemm_out", "gemm_quant", "grouped_gemm", "reduce", "quantize",
                         "_grouped_gemm_quant", "_linear", "_linear_quant", "_experts", "_combine"}) {
    library.impl(op, torch::CppFunction::makeFromBoxedFunction<&forward_only>());
  }
}

TORCH_LIBRARY_IMPL(tgemm, ADInplaceOrView, library) {
  library.impl("gemm_out", torch::CppFunction::makeFromBoxedFunction<&bump_version_of_out>());
}

}  // namespace tgemm
