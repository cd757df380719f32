// Private twins of the operators that take a dtype, with the dtype's name in its place. AOTInductor calls these,
// because before PyTorch 2.13 it passes a ScalarType wrongly. torch_gemm/compile has the other half.
#include <torch/library.h>

#include "torch/dtypes.h"
#include "torch/operators.h"

namespace tgemm {
namespace {

at::ScalarType dtype_named(std::string_view name) {
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(std::string(name));
  TORCH_CHECK(found != dtypes.end(), "tgemm: no operator takes the dtype ", name);
  return found->second;
}

class Twin : public c10::OperatorKernel {
 public:
  explicit Twin(std::string op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& twin, c10::DispatchKeySet, torch::jit::Stack* stack) const {
    const std::vector<c10::Argument>& parameters = twin.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
      c10::IValue& value = torch::jit::peek(*stack, i, parameters.size());
      if (parameters[i].name().ends_with("dtype") && value.isString()) value = dtype_named(value.toStringView());
    }
    // The package's code reads the types that were traced.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    c10::Dispatcher::singleton().findSchemaOrThrow(op_.c_str(), "").callBoxed(stack);
  }

 private:
  std::string op_;
};

void define_twin(torch::Library& library, const std::string& op, std::string parameters, const char* results) {
  constexpr std::string_view kDtype = "ScalarType";
  parameters.replace(parameters.find(kDtype), kDtype.size(), "str");
  const std::string name = (op.starts_with('_') ? "" : "_") + op + "_by_name";
  library.def(c10::str(name, "(", parameters, ") -> ", results).c_str(), {at::Tag::pt2_compliant_tag});
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                               torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Twin>("tgemm::" + op))));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  define_twin(library, "gemm", gemm_parameters(kGemm), "Tensor");
  define_twin(library, "_gemm_results", gemm_parameters(kGemmResults), "Tensor[]");
  define_twin(library, "gemm_quant", gemm_parameters(kGemmQuant), "(Tensor, Tensor)");
  define_twin(library, "grouped_gemm", gemm_parameters(kGrouped), "Tensor");
  define_twin(library, "_grouped_gemm_quant", gemm_parameters(kGroupedQuant), "(Tensor, Tensor)");
  define_twin(library, "reduce", gemm_parameters(kReduce), "Tensor");
  define_twin(library, "quantize", "Tensor x, ScalarType dtype, str granularity=\"row\"", "(Tensor, Tensor)");
}

}  // namespace tgemm
