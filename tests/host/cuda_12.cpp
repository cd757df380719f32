// Compiles with the NVRTC of PyTorch's cu128 wheels, for GPUs that CUDA 13 has dropped and for those that it has not.
#include "clean_compile.h"
#include "menus.h"

using namespace tgemm;

void compile_family(Family family, Type type, int architecture) {
  for_each_tile(plain_problem(family, type), architecture,
                [&](const Plan& plan) { expect_clean(plan.kind->source(plan.kernel), architecture); });
}

void compile_int4_weight(Family family, Type inputs, int architecture) {
  Problem problem = plain_problem(family, inputs);
  problem.b = {.type = Type::i4, .scale = Type::f16};
  problem.epilogue.out = Type::f16;
  for_each_tile(problem, architecture,
                [&](const Plan& plan) { expect_clean(plan.kind->source(plan.kernel), architecture); });
}

int main() {
  expect(nvrtc_version() == 1208, "NVRTC is", nvrtc_version());
  compile_family(Family::sm90, Type::bf16, 90);
  compile_family(Family::sm90, Type::i8, 90);
  compile_int4_weight(Family::sm90, Type::f16, 90);
  compile_int4_weight(Family::sm90, Type::e4m3, 90);
  compile_int4_weight(Family::sm80, Type::f16, 86);
  compile_family(Family::sm70, Type::f16, 70);
  compile_family(Family::wmma, Type::f16, 70);
  compile_family(Family::wmma, Type::i8, 72);
  compile_family(Family::dp4a, Type::i8, 70);
  compile_family(Family::dp4a, Type::u8, 61);
  compile_family(Family::simt, Type::f32, 61);
  expect_clean(source_of(ReduceSpec{{.accumulator = Type::f32, .out = Type::bf16, .activation = Activation::gelu}}),
               61);
  expect_clean(source_of(QuantizeSpec{Type::f16, Type::i8, QuantizePass::row, true}), 61);
  expect_clean(source_of(RepackSpec{1, true}), 61);

  // This NVRTC knows neither GPU, but code for their major version runs on them.
  for (const auto& [gpu, target] : {std::pair{103, "'sm_100'"}, std::pair{121, "'sm_120'"}}) {
    const std::string log = compile(source_of(RepackSpec{1, true}).text, gpu).log;
    expect(log.find(target) != std::string::npos, log);
  }
}
