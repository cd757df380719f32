// Compiles for GPUs that CUDA 13 has dropped. It is linked against CUDA 12's NVRTC.
#include "clean_compile.h"
#include "multistage_kernels.h"

using namespace tgemm;

void compile_family(Family family, Type type, int architecture) {
  for_each_tile(plain_problem(family, type), architecture,
                [&](const GemmSpec& spec) { expect_clean(spec, architecture); });
}

int main() {
  expect(nvrtc_version() / 100 == 12, "NVRTC is", nvrtc_version());
  compile_family(Family::sm70, Type::f16, 70);
  compile_family(Family::wmma, Type::f16, 70);
  compile_family(Family::wmma, Type::i8, 72);
  compile_family(Family::dp4a, Type::i8, 70);
  compile_family(Family::dp4a, Type::u8, 61);
  compile_family(Family::simt, Type::f32, 61);
  expect_clean(ReduceSpec{{.accumulator = Type::f32, .out = Type::bf16, .activation = Activation::gelu}}, 61);
  expect_clean(QuantizeSpec{Type::f16, Type::i8, QuantizePass::row, true}, 61);
  expect_clean(RepackSpec{1, true}, 61);
}
