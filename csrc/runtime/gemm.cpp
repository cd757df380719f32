#include "runtime/gemm.h"

#include <numeric>

#include "core/family.h"
#include "kernels/sm90/tensor_map.h"
#include "runtime/launch.h"
#include "runtime/passes.h"
#include "runtime/plan_lookup.h"
#include "runtime/repack.h"

namespace tgemm {
namespace {

Family family_of(const Call& call, const Request& request, int architecture) {
  return choose_family({call.tensors[kA].type, call.epilogue.interleaved, call.block_scales.any()}, request,
                       architecture);
}

// The column sums of b are one more product: a row of ones times b.
c10::DataPtr sum_columns_of_b(Stream& stream, Call& call) {
  const int64_t pitch = round_up(call.n, kQuad);
  const Call own = call.along(kB);
  c10::DataPtr sums = Stream::workspace(own.matrices() * pitch * int64_t{sizeof(int32_t)});
  const bool packed = bits_of(call.tensors[kB].type) == 4;
  const c10::DataPtr ones = stream.filled_workspace(call.k_units(), packed ? 0x11 : 1);
  const Matrix sums_matrix{reinterpret_cast<uintptr_t>(sums.get()), Type::i32, 0, 1};

  Call product{
      .m = 1, .n = call.n, .k = call.k, .epilogue = {.accumulator = Type::i32, .out = Type::i32, .exact = true}};
  product.tensors[kA] = {reinterpret_cast<uintptr_t>(ones.get()), packed ? Type::i4 : Type::i8, 0, 1};
  product.tensors[kB] = call.tensors[kB];
  product.tensors[kOut] = sums_matrix;
  for (const BatchDim& dim : own.batch) product.batch.emplace_back(BatchDim{dim.size}).stride[kB] = dim.stride[kB];
  product.stack(kOut, kB, pitch);
  run_gemm(stream, product, {});

  call.tensors[kBSums] = sums_matrix;
  call.stack(kBSums, kB, pitch);
  return sums;
}

void run_matrices(Stream& stream, Call call, const Request& request) {
  const int architecture = stream.gpu().facts().architecture;
  const Family family = family_of(call, request, architecture);
  const std::array operands = repack_operands(stream, call, family);
  const auto as_float = [&](Slot slot, bool in_blocks) {
    return in_blocks && call.tensors[slot].type != Type::f32 ? widen_block_scales(stream, call, slot) : c10::DataPtr();
  };
  const std::array scales{as_float(kScaleA, call.block_scales.a), as_float(kScaleB, call.block_scales.b)};
  const bool needs_sums = call.epilogue.zero_a && call.tensors[kBSums].type == Type::none;
  const c10::DataPtr b_sums = needs_sums ? sum_columns_of_b(stream, call) : c10::DataPtr();
  run_plan(stream, call, plan_for(problem_of(call, request, architecture), stream.gpu()));
}

// With K = 0 the sums are those of no partials at all, and a zero point has nothing to correct.
void run_epilogue_alone(Stream& stream, Call call) {
  call.epilogue.zero_a = false;
  run_reduce(stream, call, 0);
}

}  // namespace

Problem problem_of(const Call& call, const Request& request, int architecture) {
  const Family family = family_of(call, request, architecture);
  const std::optional<OperandSpec> a = direct_layout(call, kA, family);
  const std::optional<OperandSpec> b = direct_layout(call, kB, family);
  // Only the pitch counts, so that a call's bits do not depend on where its tensors lie.
  const auto alignment = [&](Slot slot, const std::optional<OperandSpec>& direct) {
    const int64_t pitch = direct ? operand_lines(call, slot, direct->major).line_stride : 0;
    return static_cast<uint8_t>(std::gcd(pitch * bytes_of(call.tensors[slot].type), kCacheLine));
  };
  const auto positive = [](int64_t size) { return std::max<int64_t>(size, 1); };
  return {.matrices = positive(call.matrices()),
          .m = positive(call.m),
          .n = positive(call.n),
          .k_bytes = positive(call.k_bytes()),
          .family = family,
          .a = a.value_or(repacked_layout(call.tensors[kA].type, family)),
          .b = b.value_or(repacked_layout(call.tensors[kB].type, family)),
          .a_alignment = alignment(kA, a),
          .b_alignment = alignment(kB, b),
          .out_takes_tma = family == Family::sm90 && out_takes_tma(call),
          .block_scales = call.block_scales,
          .epilogue = call.epilogue,
          .request = request};
}

void run_gemm(Stream& stream, const Call& whole, const Request& request) {
  if (whole.k == 0) return run_epilogue_alone(stream, whole);
  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || call.matrices() > kMaxIndex; };
  whole.for_each_slice(too_big, [&](const Call& call) { run_matrices(stream, call, request); });
}

}  // namespace tgemm
