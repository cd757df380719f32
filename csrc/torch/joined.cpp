#include "torch/joined.h"

#include "core/joining.h"
#include "core/operands.h"
#include "runtime/gemm.h"
#include "torch/check_tools.h"
#include "torch/matrices.h"
#include "torch/operators.h"

namespace tgemm {
namespace {

// The call with one of its weights.
struct Part {
  GemmArguments args;
  Checked checked;
  at::Tensor out;
};

// `other_weights` has, for each further weight, those of these tensors that the first has.
constexpr std::array kWeightTensors{&GemmArguments::b, &GemmArguments::bias, &GemmArguments::scale_b,
                                    &GemmArguments::zero_b, &GemmArguments::scale_b2};

void check_halves(const std::vector<Part>& parts) {
  TGEMM_REQUIRE(parts.size() == 2 && same(parts[0].args.b.sym_sizes(), parts[1].args.b.sym_sizes()),
                "other_weights is given with a gated epilogue, expected one more weight of b's shape");
}

// Their outputs are on the device of `like`.
std::vector<Part> parts_of(const GemmArguments& args, const at::Tensor& like) {
  std::vector<Part> parts{{args}};
  for (auto next = args.other_weights.begin(); next != args.other_weights.end();) {
    GemmArguments& own = parts.emplace_back(Part{args}).args;
    for (const auto field : kWeightTensors) {
      if (!(args.*field).defined()) continue;
      TGEMM_REQUIRE(next != args.other_weights.end(), "other_weights has ", args.other_weights.size(),
                    " tensors, expected for each weight those of b, bias, scale_b, zero_b and scale_b2 that are given");
      own.*field = *next++;
    }
  }
  for (Part& part : parts) part.checked = check_gemm(part.args);
  const bool is_gated = parts[0].checked.epilogue.apart;
  if (is_gated) check_halves(parts);
  for (Part& part : parts)
    part.out = is_gated && parts[0].out.defined() ? parts[0].out : new_output(part.checked, like);
  return parts;
}

std::vector<GemmCall> calls_of(const std::vector<Part>& parts) {
  std::vector<GemmCall> calls;
  calls.reserve(parts.size());
  for (const Part& part : parts) calls.push_back(Matrices(part.args, part.out, part.checked).gemm_call());
  return calls;
}

// Each half of the sums comes from a product of its own, and `reduce` runs the rest of the epilogue.
void compute_halves_in_turn(const std::vector<Part>& parts) {
  const auto& [whole, checked, out] = parts[0];
  const at::ScalarType real = checked.a == Type::f64 ? at::kDouble : at::kFloat;
  const at::Tensor sums = new_tensor(checked.product.with_columns(checked.product.n), real, out);
  for (int half = 0; half < 2; ++half) {
    GemmArguments own = parts[half].args;
    own.other_weights = own.epilogue_args = {};
    own.activation = own.epilogue = std::nullopt;
    own.epilogue_numbers = {};
    own.out_dtype = real;
    compute_gemm(own, check_gemm(own), sums.chunk(2, -1)[half]);
  }
  const GemmArguments rest{.op = kReduce,
                           .partials = sums.unsqueeze(0),
                           .epilogue_args = whole.epilogue_args,
                           .activation = whole.activation,
                           .out_dtype = out.scalar_type(),
                           .epilogue = whole.epilogue,
                           .epilogue_numbers = whole.epilogue_numbers};
  compute_reduce(rest, check_reduce(rest), out);
}

void compute_gated(const std::vector<Part>& parts) {
  if (!parts[0].out.is_cpu()) {
    const std::vector<GemmCall> calls = calls_of(parts);
    const Request& request = parts[0].checked.request;
    CurrentStream stream(parts[0].out.device());
    if (const std::optional<GemmCall> both = with_up_apart(calls[0], calls[1], request, stream.gpu().architecture()))
      return run_gemm(stream, *both, request);
  }
  compute_halves_in_turn(parts);
}

void compute_each(const std::vector<Part>& parts) {
  if (std::ranges::all_of(parts, [](const Part& part) { return !part.out.is_cpu() && has_work(part.out); })) {
    CurrentStream stream(parts[0].out.device());
    return run_joined(stream, calls_of(parts), parts[0].checked.request);
  }
  for (const auto& [args, checked, out] : parts) {
    if (has_work(out)) compute_gemm(args, checked, out);
  }
}

}  // namespace

std::vector<at::Tensor> joined_results(const GemmArguments& args) {
  const std::vector<Part> parts = parts_of(args, args.a);
  if (parts[0].checked.epilogue.apart) {
    if (has_work(parts[0].out)) compute_gated(parts);
    return {parts[0].out};
  }
  compute_each(parts);
  std::vector<at::Tensor> results(parts.size());
  std::ranges::transform(parts, results.begin(), &Part::out);
  return results;
}

Problem problem_of_joined(const GemmArguments& args, int architecture) {
  const std::vector<Part> parts = parts_of(args, args.a.new_empty({}, at::kMeta));
  const std::vector<GemmCall> calls = calls_of(parts);
  const Request& request = parts[0].checked.request;
  std::optional<Problem> problem;
  if (!calls[0].epilogue.apart) problem = joined_problem(calls, request, architecture);
  else if (const std::optional<GemmCall> both = with_up_apart(calls[0], calls[1], request, architecture))
    problem = problem_of(*both, request, architecture);
  TGEMM_REQUIRE(problem, "other_weights makes several launches, expected weights that one kernel reads as they lie");
  return *problem;
}

}  // namespace tgemm
