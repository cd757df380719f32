#include "runtime/gemm.h"

#include "core/joining.h"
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
  const Plan plan =
      plan_for(problem_of(call, request, stream.gpu().architecture()), stream.gpu().name(), stream.facts());
  const std::array operands = repack_operands(stream, call, plan.kernel);
  const std::array scales = widen_block_scales(stream, call);
  if (call.grouping && (operands[1] || scales[1])) call.grouping->groups.settled = false;
  const bool needs_sums = call.epilogue.zero_a && call.tensors[kBSums].type == Type::none;
  const Workspace b_sums = needs_sums ? sum_columns_of_b(stream, call) : Workspace();
  run_plan(stream, call, plan);
}

// The product of `length` values of K from `first` on, less its zero point, in float32. It has no output yet.
GemmCall part_of_k(const GemmCall& call, int64_t first, int64_t length) {
  const EpilogueSpec plain{.accumulator = Type::i32, .out = Type::f32, .zero_a = call.epilogue.zero_a};
  GemmCall part{{.m = call.m, .n = call.n, .epilogue = plain}, min(length, call.k - first)};
  for (const BatchDim& dim : call.batch) part.batch.push_back({dim.size});
  for (const Slot slot : {kA, kB, kZeroA}) {
    part.tensors[slot] = call.tensors[slot];
    for (size_t i = 0; i < call.batch.size(); ++i) part.batch[i].stride[slot] = call.batch[i].stride[slot];
  }
  for (const Slot slot : {kA, kB}) {
    Matrix& bytes = part.tensors[slot];
    bytes.address += first / kRunUnits * bytes.run_stride.value_or(kRunUnits * operand_of(call, slot).k_stride);
  }
  return part;
}

// Where int32 could not hold the whole sums, each part of K is a product, and the epilogue's pass adds them.
void run_without_wrapping(Stream& stream, const GemmCall& whole, const Request& request) {
  if (whole.longest_sum == 0) return run_matrices(stream, whole, request);
  const int64_t length = whole.longest_sum / kCacheLine * kCacheLine;
  const int64_t parts = ceil_div(whole.k, length);
  const int64_t pitch = round_up(whole.n, kQuad);
  const auto part_bytes = [&](const Call& call) { return call.matrices() * call.m * pitch * bytes_of(Type::f32); };
  const auto too_big = [&](const Call& call) { return parts * part_bytes(call) > kWorkspaceLimit; };
  for_each_slice(whole, too_big, [&](const GemmCall& call) {
    const Workspace partials = stream.workspace(parts * part_bytes(call));
    ReduceCall reduce{call, parts, part_bytes(call) / bytes_of(Type::f32)};
    reduce.epilogue = on_float_sums(call.epilogue);
    reduce.tensors[kPartials] = {reinterpret_cast<uintptr_t>(partials.get()), Type::f32, pitch, 1};
    reduce.stack(kPartials, kOut, call.m * pitch);
    for (int64_t index = 0; index < parts; ++index) {
      GemmCall part = part_of_k(call, index * length, length);
      part.tensors[kOut] = reduce.tensors[kPartials];
      part.tensors[kOut].address += index * part_bytes(call);
      for (size_t i = 0; i < call.batch.size(); ++i) part.batch[i].stride[kOut] = reduce.batch[i].stride[kPartials];
      run_matrices(stream, part, request);
    }
    run_reduce(stream, reduce);
  });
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

// The partial results of `block_sums` are its result.
bool is_merged(const Call& call, int sink) {
  return program_of(call.epilogue.user.id).sinks[sink].kind != SinkKind::block_sums;
}

int64_t bytes_of_partials(const Call& call, int sink) {
  if (!is_merged(call, sink)) return 0;
  return call.matrices() * call.m * ceil_div(call.out_columns(), kScaleBlock) * words_of_partial(call, sink) *
         bytes_of(call.epilogue.reduced());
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
      if (!is_merged(call, sink)) continue;
      const Slot slot = sink_slot(sink);
      const int64_t words = words_of_partial(call, sink);
      const int64_t pitch = ceil_div(call.out_columns(), kScaleBlock) * words;
      partials.at(sink) = stream.workspace(bytes_of_partials(call, sink));
      into_partials.tensors[slot] = {reinterpret_cast<uintptr_t>(partials.at(sink).get()), spec.reduced(), pitch,
                                     words};
      into_partials.stack(slot, slot, call.m * pitch);
    }
    if (call.n > 0 && call.k > 0) run_without_wrapping(stream, into_partials, request);
    else if (call.n > 0) run_epilogue_alone(stream, into_partials);
    for (int sink = spec.stores; sink < spec.sinks(); ++sink) {
      if (is_merged(call, sink)) run_merge(stream, call, into_partials, sink);
    }
  });
}

void note_weights(const Stream& stream, const GemmCall& call) {
  if (stream.rehearses()) return;
  const Matrix& b = call.tensors[kB];
  note_captured_weight(stream.handle(), b.address);
  if (b.to_up != 0) note_captured_weight(stream.handle(), b.address + b.to_up * bytes_of(b.type));
}

}  // namespace

void run_gemm(Stream& stream, const GemmCall& whole, const Request& request) {
  note_weights(stream, whole);
  // Only a product's kernel finds the groups, and that of this family needs no tensor map of the empty operands.
  if (whole.grouping) return run_matrices(stream, whole, whole.k == 0 ? Request{.family = Family::simt} : request);
  if (whole.epilogue.reductions > 0) return run_with_reductions(stream, whole, request);
  if (whole.k == 0) return run_epilogue_alone(stream, whole);
  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || call.matrices() > kMaxIndex; };
  for_each_slice(whole, too_big, [&](const GemmCall& call) { run_without_wrapping(stream, call, request); });
}

void run_joined(Stream& stream, std::span<const GemmCall> calls, const Request& request) {
  const std::optional<Problem> problem = joined_problem(calls, request, stream.gpu().architecture());
  for (const GemmCall& call : calls) {
    if (problem) note_weights(stream, call);
    else run_gemm(stream, call, request);
  }
  if (problem) run_joined_plan(stream, calls, plan_for(*problem, stream.gpu().name(), stream.facts()));
}

}  // namespace tgemm
