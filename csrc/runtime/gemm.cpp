#include "runtime/gemm.h"

#include "core/operands.h"
#include "core/program.h"
#include "kernels/passes/host.h"
#include "runtime/graphs.h"
#include "runtime/launch.h"
#include "runtime/plan_lookup.h"

namespace tgemm {
namespace {

// The column sums of b are one more product: a row of ones times b.
Workspace sum_columns_of_b(Stream& stream, GemmCall& call) {
  const int64_t pitch = round_up(call.n, kQuad);
  const Call own = call.along(kB);
  Workspace sums = stream.workspace(own.matrices() * pitch * int64_t{sizeof(int32_t)});
  const bool packed = bits_of(call.tensors[kB].type) == 4;
  const Workspace ones = stream.filled_workspace(call.k_units(kB), packed ? 0x11 : 1);
  const Matrix sums_matrix{reinterpret_cast<uintptr_t>(sums.get()), Type::i32, 0, 1};

  GemmCall product{{.m = 1, .n = call.n, .epilogue = {.accumulator = Type::i32, .out = Type::i32, .exact = true}},
                   call.k};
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

// The kernels take block scales in float32 alone.
std::array<Workspace, 2> widen_block_scales(Stream& stream, GemmCall& call) {
  const auto widen = [&](bool in_blocks, const CastCall& cast) {
    return in_blocks && cast.rows * cast.columns > 0 && call.tensors[cast.slot].type != Type::f32
               ? run_cast(stream, call, cast)
               : Workspace();
  };
  const int64_t blocks = ceil_div(call.k, kScaleBlock);
  return {widen(call.block_scales.a, {kScaleA, call.rows_of_a(), blocks}),
          widen(call.block_scales.b, {kScaleB, blocks, ceil_div(call.n, call.block_scales.segment)})};
}

void run_matrices(Stream& stream, GemmCall call, const Request& request) {
  const Family family = family_of(call, request, stream.gpu().architecture());
  const Plan plan = plan_for(problem_of(call, request, family), stream.gpu().name(), stream.facts());
  const std::array operands = repack_operands(stream, call, plan.kernel);
  const std::array scales = widen_block_scales(stream, call);
  if (call.grouping && (operands[1] || scales[1])) call.grouping->groups.settled = false;
  const bool needs_sums = call.epilogue.zero_a && call.tensors[kBSums].type == Type::none;
  const Workspace b_sums = needs_sums ? sum_columns_of_b(stream, call) : Workspace();
  run_plan(stream, call, plan);
}

// With K = 0 the sums are those of no partials at all, and a zero point has nothing to correct.
void run_epilogue_alone(Stream& stream, const Call& call) {
  ReduceCall reduce{call};
  reduce.epilogue.zero_a = false;
  run_reduce(stream, reduce);
}

// Of a reduction, for one block of a row: a value, and perhaps its column.
int64_t words_of_partial(const Call& call, int sink) {
  return has_index(program_of(call.epilogue.user.id).sinks[sink].kind) ? 2 : 1;
}

int64_t bytes_of_partials(const Call& call, int sink) {
  return call.matrices() * call.m * ceil_div(call.out_columns(), kScaleBlock) * words_of_partial(call, sink) *
         bytes_of(call.tensors[sink_slot(sink)].type);
}

// The product's kernel leaves a partial result for each block of a row, and a pass for each reduction merges them.
void run_with_reductions(Stream& stream, const GemmCall& whole, const Request& request) {
  constexpr int64_t kSmallWorkspace = 1 << 20;
  const EpilogueSpec& spec = whole.epilogue;
  const int64_t tenth_of_output = whole.matrices() * whole.m * whole.n * bytes_of(Type::bf16) / 10;
  const auto too_big = [&](const Call& call) {
    int64_t bytes = 0;
    for (int sink = spec.stores; sink < spec.sinks(); ++sink) bytes += bytes_of_partials(call, sink);
    return call.batch.size() > kBatchDims || call.matrices() * call.m > kMaxIndex ||
           bytes >= std::clamp(tenth_of_output, kSmallWorkspace, kWorkspaceLimit);
  };
  for_each_slice(whole, too_big, [&](const GemmCall& call) {
    GemmCall into_partials = call;
    std::array<Workspace, kMaxSinks> partials;
    for (int sink = spec.stores; sink < spec.sinks(); ++sink) {
      const Slot slot = sink_slot(sink);
      const int64_t words = words_of_partial(call, sink);
      const int64_t pitch = ceil_div(call.out_columns(), kScaleBlock) * words;
      partials.at(sink) = stream.workspace(bytes_of_partials(call, sink));
      into_partials.tensors[slot] = {reinterpret_cast<uintptr_t>(partials.at(sink).get()), call.tensors[slot].type,
                                     pitch, words};
      into_partials.stack(slot, slot, call.m * pitch);
    }
    if (call.n > 0 && call.k > 0) run_matrices(stream, into_partials, request);
    else if (call.n > 0) run_epilogue_alone(stream, into_partials);
    for (int sink = spec.stores; sink < spec.sinks(); ++sink) run_merge(stream, call, into_partials, sink);
  });
}

}  // namespace

void run_gemm(Stream& stream, const GemmCall& whole, const Request& request) {
  if (!stream.rehearses()) note_captured_weight(stream.handle(), whole.tensors[kB].address);
  // Only a product's kernel finds the groups, and that of this family needs no tensor map of the empty operands.
  if (whole.grouping) return run_matrices(stream, whole, whole.k == 0 ? Request{.family = Family::simt} : request);
  if (whole.epilogue.reductions > 0) return run_with_reductions(stream, whole, request);
  if (whole.k == 0) return run_epilogue_alone(stream, whole);
  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || call.matrices() > kMaxIndex; };
  for_each_slice(whole, too_big, [&](const GemmCall& call) { run_matrices(stream, call, request); });
}

}  // namespace tgemm
