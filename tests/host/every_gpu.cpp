// Compiles the planner's kernels for low-bit weights, groups, programs, swapped and thin products, and the passes
// around a layer of experts, for each architecture from Turing on. It runs with each NVRTC.
#include "clean_compile.h"
#include "core/program.h"
#include "menus.h"

namespace {

using namespace tgemm;

Problem with_int4_weight(Problem problem) {
  problem.b = {.type = Type::u4, .scale = Type::f16, .zero = Type::u8, .zero_major = Major::mn};
  return problem;
}

Problem as_experts(Problem problem) {
  problem.matrices = 8;
  problem.grouped = problem.a.gathered = problem.epilogue.gated = true;
  problem.epilogue.activation = Activation::silu;
  return problem;
}

Problem as_combining(Problem problem) {
  problem.matrices = problem.m;
  problem.grouped = problem.by_row = problem.combines = true;
  return problem;
}

Problem with_long_program(Problem problem) {
  const ProgramId id = program_named("v1;y;tensor 0;tensor 1;mul 0 1;sin 3;log1p 0;add 4 5;gelu 6;add 7 2");
  problem.epilogue.user = {id, {{Type::f32, Extent::column}, {Type::f16, Extent::tile}}};
  return problem;
}

Problem with_reductions(Problem problem) {
  problem.epilogue.user = {program_named("v2;y;store 0;logsumexp 0;min 0")};
  problem.epilogue.reductions = 2;
  return problem;
}

void compile_plan(const Problem& problem, int architecture) {
  const Plan plan = make_plan(problem, typical_device(architecture));
  expect_clean(plan.kind->source(plan.kernel), architecture);
}

void compile_for(int architecture) {
  const Family family = choose_family({Type::f16, Type::f16}, {}, architecture);
  for (const int rows : {4, 4096}) {
    Problem dense = plain_problem(family, Type::f16);
    dense.m = rows;
    dense.epilogue.out = Type::f16;
    for (const Problem& problem : {with_int4_weight(dense), as_experts(dense), as_experts(with_int4_weight(dense)),
                                   with_long_program(dense), with_reductions(dense)})
      compile_plan(problem, architecture);
    if (rows == 4) compile_plan(as_combining(with_int4_weight(dense)), architecture);
  }
  if (family == Family::sm90) {
    Problem swapped = plain_problem(family, Type::f16);
    swapped.epilogue.out = Type::f16;
    for (const MenuEntry& entry : kind_of(family, Swap::dense).menu()) {
      swapped.request = {.tile_m = entry.tile.m, .tile_n = entry.tile.n, .swapped = true, .splits = 1};
      compile_plan(swapped, architecture);
    }
    compile_plan(plain_problem(family, Type::f32), architecture);
  }
  Problem thin = plain_problem(Family::thin, Type::f32);
  thin.a.copy_bytes = thin.b.copy_bytes = kVectorBytes;
  for (const int rows : {1, 16}) {
    thin.m = rows;
    compile_plan(thin, architecture);
  }
  expect_clean(source_of(MergeSpec{Type::f32, SinkKind::min}), architecture);
  expect_clean(source_of(OrderSpec{false}), architecture);
  expect_clean(source_of(CombineSpec{Type::f16, 8}), architecture);
  for (const QuantizePass pass : {QuantizePass::short_row, QuantizePass::in_parts})
    expect_clean(source_of(QuantizeSpec{Type::f16, Type::e4m3, pass, true, 64}), architecture);
}

}  // namespace

int main() {
  for (const int architecture : {75, 80, 86, 89, 90, 100, 120}) compile_for(architecture);
}
