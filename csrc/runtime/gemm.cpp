#include "runtime/gemm.h"

#include <c10/util/hash.h>

#include <vector>

#include "runtime/passes.h"
#include "runtime/sm90_launch.h"
#include "runtime/tensor_map.h"

namespace tgemm {
namespace {

// Each thread remembers recent plans, in a table of fixed size where a new plan replaces an old one.
Plan remembered_plan(const Problem& problem, const DeviceFacts& device) {
  struct Memo {
    Problem problem;
    DeviceFacts device;
    Plan plan;
  };
  constexpr size_t kMemos = 509;
  thread_local std::vector<Memo> memos(kMemos);
  const EpilogueSpec& epilogue = problem.epilogue;
  const size_t hash = c10::get_hash(problem.matrices, problem.m, problem.n, problem.k, problem.a, epilogue.out,
                                    epilogue.activation, epilogue.bias, epilogue.c);
  Memo& memo = memos[hash % kMemos];
  if (memo.problem != problem || memo.device != device) memo = {problem, device, make_plan(problem, device)};
  return memo.plan;
}

// The column sums of b are one more product: a row of ones times b.
c10::DataPtr sum_columns_of_b(Stream& stream, Call& call) {
  const int64_t pitch = round_up(call.n, kQuad);
  const Call own = call.along(kB);
  c10::DataPtr sums = Stream::workspace(own.matrices() * pitch * int64_t{sizeof(int32_t)});
  const c10::DataPtr ones = stream.filled_workspace(call.k, 1);
  const Matrix sums_matrix{reinterpret_cast<uintptr_t>(sums.get()), Type::i32, 0, 1};

  Call product{
      .m = 1, .n = call.n, .k = call.k, .epilogue = {.accumulator = Type::i32, .out = Type::i32, .exact = true}};
  product.tensors[kA] = {reinterpret_cast<uintptr_t>(ones.get()), Type::i8, 0, 1};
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
  const c10::DataPtr a_copy = direct_major(call, kA) ? c10::DataPtr() : repack_operand(stream, call, kA);
  const c10::DataPtr b_copy = direct_major(call, kB) ? c10::DataPtr() : repack_operand(stream, call, kB);
  const bool needs_sums = call.epilogue.zero_a && call.tensors[kBSums].type == Type::none;
  const c10::DataPtr b_sums = needs_sums ? sum_columns_of_b(stream, call) : c10::DataPtr();
  run_sm90(stream, call, remembered_plan(problem_of(call, request), stream.gpu().facts()));
}

// With K = 0 the sums are those of no partials at all, and a zero point has nothing to correct.
void run_epilogue_alone(Stream& stream, Call call) {
  call.epilogue.zero_a = false;
  run_reduce(stream, call, 0);
}

}  // namespace

Problem problem_of(const Call& call, const Request& request) {
  const auto positive = [](int64_t size) { return std::max<int64_t>(size, 1); };
  return {.matrices = positive(call.matrices()),
          .m = positive(call.m),
          .n = positive(call.n),
          .k = positive(call.k),
          .a = call.tensors[kA].type,
          .b = call.tensors[kB].type,
          .a_major = direct_major(call, kA).value_or(Major::k),
          .b_major = direct_major(call, kB).value_or(Major::k),
          .out_takes_tma = out_takes_tma(call),
          .epilogue = call.epilogue,
          .request = request};
}

void run_gemm(Stream& stream, const Call& whole, const Request& request) {
  if (whole.k == 0) return run_epilogue_alone(stream, whole);
  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || call.matrices() > kMaxIndex; };
  whole.for_each_slice(too_big, [&](const Call& call) { run_matrices(stream, call, request); });
}

}  // namespace tgemm
