// The private operators behind explain(), tune(), warmup(), cache_info() and the command line.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "core/family.h"
#include "core/kernel_kinds.h"
#include "core/operands.h"
#include "core/plan_text.h"
#include "jit/disk_cache.h"
#include "runtime/graphs.h"
#include "runtime/plan_lookup.h"
#include "torch/current_stream.h"
#include "torch/dtypes.h"
#include "torch/joined.h"
#include "torch/matrices.h"
#include "torch/operators.h"
#include "torch/plain_batch.h"

namespace tgemm {
namespace {

class Planning {
 public:
  explicit Planning(c10::ArrayRef<c10::IValue> values) {
    auto [args, arch, block_quantized, costs] = read_planning_arguments(values);
    costs_ = std::move(costs);
    if (block_quantized) turn_into_gemm_quant(args);
    if (args.offsets.defined()) turn_into_grouped_gemm(args);
    else TORCH_CHECK(!args.a_rows.defined(), "tgemm: a_rows is given, expected offsets too");
    const Checked checked = check_gemm(args);
    TORCH_CHECK(arch || args.a.is_cuda(), "tgemm: a is on ", args.a.device(),
                " and arch is None, expected CUDA tensors or an arch such as 'sm_90'");
    device_ = arch ? typical_device(parse_architecture("arch", std::string(*arch)))
                   : stream_.emplace(args.a.device()).facts();
    if (!args.other_weights.empty()) {
      problem_ = problem_of_joined(args, device_.architecture);
      return;
    }
    const at::Tensor out = add_results(args, checked, at::empty({}, at::kMeta));
    GemmCall call = Matrices(args, out, checked).gemm_call();
    if (const std::optional<GemmArguments> plain = with_plain_batch(args, out, call))
      call = Matrices(*plain, out, checked).gemm_call();
    problem_ = problem_of(call, checked.request, device_.architecture);
  }

  const Problem& problem() const { return problem_; }
  const DeviceFacts& device() const { return device_; }
  std::span<const double> costs() const { return costs_; }
  Plan plan() {
    return stream_ ? plan_for(problem_, stream_->gpu().name(), stream_->facts()) : make_plan(problem_, device_);
  }

 private:
  static void turn_into_gemm_quant(GemmArguments& args) {
    TORCH_CHECK(!args.out_scale.defined() && !args.out_zero.defined() && !args.out_format && args.interleave == 0,
                "tgemm: block_quantized is given with out_scale, out_zero, out_format or interleave, expected "
                "gemm_quant's arguments");
    args.op = kGemmQuant;
    args.out_dtype = args.out_dtype.value_or(at::kFloat8_e4m3fn);
  }

  static void turn_into_grouped_gemm(GemmArguments& args) {
    const bool dense_only = args.c.defined() || args.zero_a.defined() || args.out_scale.defined() || args.a_format ||
                            args.out_format || args.interleave != 0 || args.split_k || args.split_k_mode;
    TORCH_CHECK(!dense_only, "tgemm: offsets is given with an argument that only gemm has, expected grouped_gemm's");
    args.op = quantizes(args.op) ? kGroupedQuant : kGrouped;
  }

  std::optional<CurrentStream> stream_;
  DeviceFacts device_;
  Problem problem_;
  std::vector<double> costs_;
};

void explain(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Plan plan = Planning(arguments_of(op, *stack)).plan();
  const GemmSpec& kernel = plan.kernel;
  const Tile tile = plan.tile();
  return_from(op, *stack, to_text(plan), name_of(kernel.family), std::vector<int64_t>{tile.m, tile.n, tile.k},
              plan.splits, plan.splits > 1 ? c10::IValue(name_of(kernel.split_mode)) : c10::IValue());
}

void compile_plan(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Planning planning(arguments_of(op, *stack));
  const Plan plan = planning.plan();
  const Source source = plan.kind->source(plan.kernel);
  const Binary binary = compile(source.text, planning.device().architecture);
  const at::Tensor cubin = at::empty({static_cast<int64_t>(binary.cubin.size())}, at::kByte);
  std::copy(binary.cubin.begin(), binary.cubin.end(), cubin.mutable_data_ptr<uint8_t>());
  return_from(op, *stack, cubin, binary.log, source.shared_bytes);
}

// The problem's text, and each candidate's text and modelled time.
void list_candidates(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Planning planning(arguments_of(op, *stack));
  std::vector<std::string> texts;
  std::vector<double> times;
  const std::vector<Plan> plans = candidates(planning.problem(), planning.device());
  for (const Plan& plan : plans) {
    const bool takes_costs = plan.kind->microseconds == plans.front().kind->microseconds;
    texts.push_back(to_text(plan));
    times.push_back(microseconds_of(planning.problem(), plan, planning.device(),
                                    takes_costs ? planning.costs() : std::span<const double>()));
  }
  return_from(op, *stack, to_text(planning.problem()), texts, times);
}

void set_tuned_plans(std::string file, const std::vector<std::string>& gpus, const std::vector<std::string>& problems,
                     const std::vector<std::string>& plans) {
  TunedPlans tuned{.file = std::move(file)};
  for (size_t i = 0; i < plans.size(); ++i) tuned.by_gpu_and_problem[gpus.at(i)][problems.at(i)] = parse_plan(plans[i]);
  use_tuned_plans(std::move(tuned));
}

std::vector<std::string> families_on(int64_t architecture) {
  std::vector<std::string> names;
  for (size_t i = 0; i < kFamilyNames.size(); ++i) {
    if (runs_on(static_cast<Family>(i), static_cast<int>(architecture))) names.emplace_back(kFamilyNames.at(i));
  }
  return names;
}

// Each tile of a kind of kernel, as hints.
std::vector<std::string> menu_of(std::string_view name, bool grouped) {
  const std::span<const KernelKind> kinds = kernel_kinds();
  const auto kind = std::find_if(kinds.begin(), kinds.end(), [&](const KernelKind& row) { return row.name == name; });
  TORCH_CHECK(kind != kinds.end(), "tgemm: no kind of kernel is named ", name);
  std::vector<std::string> hints;
  for (const MenuEntry& entry : grouped ? kind->grouped_menu() : kind->menu())
    hints.push_back(to_text(entry.tile, *kind));
  return hints;
}

// Each activation's name, and that of its gated form or "".
std::tuple<std::vector<std::string>, std::vector<std::string>> activations() {
  return {{kActivationNames.begin() + 1, kActivationNames.end()},
          {kGatedActivationNames.begin() + 1, kGatedActivationNames.end()}};
}

bool is_in_a_graph(const at::Tensor& weight) {
  if (!weight.is_cuda()) return false;
  const auto first = reinterpret_cast<uintptr_t>(weight.storage().data());
  return graph_holds_weight(first, first + weight.storage().nbytes());
}

// For a GPU of this machine, by its index, or for a typical one of an architecture.
void start_rehearsal(int64_t device, std::optional<std::string> arch) {
  Gpu& gpu = arch ? Gpu::absent(parse_architecture("arch", *arch)) : Gpu::at(static_cast<int>(device));
  rehearsal.emplace(Rehearsal{gpu, {}});
}

// What rehearsals have left to do. Python's threads share it out.
struct {
  std::mutex mutex;
  Gpu::Jobs jobs;
} backlog;

// Gives how many jobs it added.
int64_t end_rehearsal() {
  const std::lock_guard lock(backlog.mutex);
  const int64_t before = std::ssize(backlog.jobs);
  backlog.jobs.merge(rehearsal.value().jobs);
  rehearsal.reset();
  return std::ssize(backlog.jobs) - before;
}

void prepare_kernel() {
  std::unique_lock lock(backlog.mutex);
  if (backlog.jobs.empty()) return;
  const auto job = backlog.jobs.extract(backlog.jobs.begin());
  lock.unlock();
  job.mapped()();
}

std::tuple<std::string, int64_t, int64_t> cache_info() {
  const CompileCounts counts = compile_counts();
  return {cache_directory().string(), counts.compiled, counts.loaded};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  const std::string parameters = planning_parameters();
  library.def(("_explain(" + parameters + ") -> (str, str, int[], int, str?)").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&explain>());
  library.def(("_compile(" + parameters + ") -> (Tensor, str, int)").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&compile_plan>());
  library.def(("_candidates(" + parameters + ") -> (str, str[], float[])").c_str(),
              torch::CppFunction::makeFromBoxedFunction<&list_candidates>());
  library.def("_set_tuned_plans(str file, str[] gpus, str[] problems, str[] plans) -> ()", &set_tuned_plans);
  library.def("_start_rehearsal(int device, str? arch) -> ()", &start_rehearsal);
  library.def("_end_rehearsal() -> int", &end_rehearsal);
  library.def("_prepare_kernel() -> ()", &prepare_kernel);
  library.def("_families(int architecture) -> str[]", &families_on);
  library.def("_menu(str kind, bool grouped=False) -> str[]", &menu_of);
  library.def("_activations() -> (str[], str[])", &activations);
  library.def("_is_in_a_graph(Tensor weight) -> bool", &is_in_a_graph);
  library.def("_search_count() -> int", &search_count);
  library.def("_nvrtc_version() -> int", [] { return int64_t{nvrtc_version()}; });
  library.def("_cache_info() -> (str, int, int)", &cache_info);
}

}  // namespace tgemm
