// Compiles the passes, which no plan exposes.
#include "clean_compile.h"

using namespace tgemm;

void compile_passes(int architecture) {
  const auto clean = [&](const auto& spec) { expect_clean(source_of(spec), architecture); };
  for (const Type sum : {Type::f32, Type::i32, Type::f64}) {
    clean(ReduceSpec{{.accumulator = sum, .out = sum, .exact = sum == Type::i32}});
    clean(ReduceSpec{{.accumulator = sum,
                      .out = Type::u4,
                      .c = Type::e4m3,
                      .bias = Type::bf16,
                      .scale_a = Type::f32,
                      .scale_b = Type::f16,
                      .out_scale = Type::f32,
                      .activation = Activation::gelu,
                      .gated = true,
                      .zero_a = sum == Type::i32,
                      .out_zero = true}});
  }
  clean(ReduceSpec{{.accumulator = Type::f32, .out = Type::e4m3, .gated = true, .quantize = true}});
  for (const SinkKind kind : {SinkKind::mean, SinkKind::amin, SinkKind::max, SinkKind::logsumexp}) {
    for (const Type type : {Type::f32, Type::f64}) clean(MergeSpec{type, kind});
  }
  clean(CastSpec{Type::bf16});
  for (const bool flag : {false, true}) {
    clean(OrderSpec{flag});
    clean(CombineSpec{flag ? Type::bf16 : Type::f64, static_cast<uint8_t>(flag ? 8 : 1)});
    clean(RepackSpec{1, flag});
    if (architecture == 90) clean(SplitSpec{flag});
    clean(RepackSpec{8, flag});
    clean(QuantizeSpec{Type::bf16, Type::e4m3, QuantizePass::block, flag});
    clean(QuantizeSpec{Type::f16, Type::i8, QuantizePass::tile, flag});
    clean(QuantizeSpec{Type::bf16, Type::i8, QuantizePass::row, flag});
    clean(QuantizeSpec{Type::bf16, Type::i8, QuantizePass::short_row, flag, 8});
    clean(QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::short_row, flag, 128});
    clean(QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::in_parts, flag});
    clean(QuantizeSpec{Type::f16, Type::e5m2, QuantizePass::in_parts, flag});
  }
}

int main() {
  for (const int architecture : {75, 90}) compile_passes(architecture);
}
