// The private operators behind explain(), compile() and cache_info().
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "jit/disk_cache.h"
#include "ops/dtypes.h"
#include "ops/matrices.h"
#include "ops/operators.h"
#include "plan/plan_text.h"
#include "runtime/gemm.h"

namespace tgemm {
namespace {

// A plan for an architecture alone is made for an H100 SXM.
constexpr std::array kH100Clusters{0, 132, 66, 39, 30, 22, 17, 15, 15};

struct Explained {
  Plan plan;
  DeviceFacts device;
};

// gemm's arguments, then the architecture: 0 for the operands' own GPU.
Explained explained(c10::ArrayRef<c10::IValue> values) {
  const GemmArguments args = read_gemm_arguments(GemmOp::gemm, values);
  const Checked checked = check_gemm(args);
  require_built(args, checked);
  const auto architecture = static_cast<int>(values.back().toInt());
  TORCH_CHECK(architecture != 0 || args.a.is_cuda(), "tgemm: a is on ", args.a.device(),
              " and arch is None, expected CUDA tensors or an arch such as 'sm_90'");
  const DeviceFacts device =
      architecture != 0 ? DeviceFacts{architecture, kH100Clusters} : Stream(args.a.device()).gpu().facts();
  require_built(checked, device);
  const at::Tensor out =
      at::empty_symint(checked.out_shape, at::dtype(dtype_of(checked.epilogue.out)).device(at::kMeta));
  return {make_plan(problem_of(Matrices(args.a, args.b, out, args, checked).call(), checked.request), device), device};
}

void explain(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto [plan, device] = explained(arguments_of(op, *stack));
  const Sm90Spec& kernel = plan.kernel;
  return_from(op, *stack, to_text(plan), name_of(plan.family),
              std::vector<int64_t>{kernel.tile.m, kernel.tile.n, kernel.step_k()}, plan.parts,
              plan.parts > 1 ? c10::IValue(name_of(kernel.split)) : c10::IValue());
}

void compile_plan(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto [plan, device] = explained(arguments_of(op, *stack));
  const Binary binary = compile(source_of(plan.kernel).text, device.architecture);
  const at::Tensor cubin = at::empty({static_cast<int64_t>(binary.cubin.size())}, at::kByte);
  std::copy(binary.cubin.begin(), binary.cubin.end(), cubin.mutable_data_ptr<uint8_t>());
  return_from(op, *stack, cubin, binary.log);
}

std::tuple<std::string, int64_t, int64_t> cache_info() {
  const CompileCounts counts = compile_counts();
  return {cache_directory().string(), counts.compiled, counts.loaded};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  const std::string parameters = gemm_parameters(GemmOp::gemm) + ", int arch=0";
  library.def(("_explain(" + parameters + ") -> (str, str, int[], int, str?)").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&explain>());
  library.def(("_compile(" + parameters + ") -> (Tensor, str)").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&compile_plan>());
  library.def("_cache_info() -> (str, int, int)", &cache_info);
}

}  // namespace tgemm
