#include "runtime/passes.h"

#include <algorithm>

#include "runtime/tensor_map.h"

namespace tgemm {
namespace {

int64_t quads_of(const Call& call) { return call.matrices() * call.m * ceil_div(call.out_columns(), kQuad); }

}  // namespace

void run_reduce(Stream& stream, const Call& whole, int64_t part_stride) {
  const Kernel& kernel = stream.gpu().kernel(ReduceSpec{whole.epilogue});

  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || quads_of(call) > kMaxIndex; };
  whole.for_each_slice(too_big, [&](const Call& call) {
    const int64_t size = bytes_of(call.epilogue.accumulator);
    const int64_t half_stride = call.epilogue.gated ? call.out_columns() * call.tensors[kA].column_stride : 0;
    const bool in_quads = call.tensors[kA].column_stride == 1 && call.rows_aligned(kA, kVectorBytes) &&
                          part_stride * size % kVectorBytes == 0 && half_stride * size % kVectorBytes == 0;
    ReduceParams params{.partials = {call.view(kA), part_stride, half_stride, static_cast<uint32_t>(call.k), in_quads},
                        .epilogue = call.epilogue_params(),
                        .quads_per_row = Divisor::of(ceil_div(call.out_columns(), kQuad)),
                        .rows = Divisor::of(call.m),
                        .quads = static_cast<uint32_t>(quads_of(call))};
    stream.launch(kernel, {ceil_div(quads_of(call), kReduceThreads), kReduceThreads}, &params);
  });
}

c10::DataPtr repack_operand(Stream& stream, Call& call, Slot slot) {
  const Operand operand = operand_of(call, slot);
  const Call own = call.along(slot);
  Matrix& matrix = call.tensors[slot];
  const int size = bytes_of(matrix.type);
  const RepackSpec spec{static_cast<uint8_t>(size), operand.rows > 1 && operand.row_stride < operand.k_stride};

  // Long rows start on a cache line, which TMA loads fastest.
  const int64_t row_bytes = round_up(call.k * size, call.k * size > 4L * kStepBytes ? kStepBytes : spec.thread_bytes());
  const int64_t bytes = own.matrices() * operand.rows * row_bytes;
  c10::DataPtr copy = Stream::workspace(bytes);
  RepackParams params{.source = own.view(slot),
                      .target = copy.get(),
                      .batch = own.batch_shape(),
                      .rows = static_cast<uint32_t>(operand.rows),
                      .columns = static_cast<uint32_t>(call.k),
                      .pieces = static_cast<uint32_t>(row_bytes / spec.thread_bytes()),
                      .threads = static_cast<uint64_t>(bytes / spec.thread_bytes())};
  params.source.row_stride = operand.row_stride;
  params.source.column_stride = operand.k_stride;
  stream.launch(stream.gpu().kernel(spec), {ceil_div(bytes / spec.thread_bytes(), kRepackThreads), kRepackThreads},
                &params);

  const int64_t pitch = row_bytes / size;
  matrix = {reinterpret_cast<uintptr_t>(copy.get()), matrix.type, slot == kA ? pitch : 1, slot == kA ? 1 : pitch};
  call.stack(slot, slot, operand.rows * pitch);
  return copy;
}

void run_quantize(Stream& stream, const QuantizeCall& call) {
  constexpr int64_t kPerThread = int64_t{kQuantizeHeld} * kQuantizeRun;
  constexpr int64_t kTensorSegment = 256 * kPerThread;
  const Matrix& x = call.x;
  const int64_t length = call.by_row ? call.length : kTensorSegment;
  const int64_t segments = call.by_row ? call.rows : ceil_div(call.length, kTensorSegment);
  const int64_t threads = std::min<int64_t>(round_up(ceil_div(length, kPerThread), kWarpThreads), kQuantizeMaxThreads);
  const bool in_vectors = x.column_stride == 1 && call.length % kQuantizeRun == 0 && x.address % kVectorBytes == 0 &&
                          x.row_stride * bytes_of(x.type) % kVectorBytes == 0;

  const c10::DataPtr tensor_max = call.by_row ? c10::DataPtr() : stream.filled_workspace(sizeof(uint32_t), 0);
  QuantizeParams params{.x = reinterpret_cast<const void*>(x.address),
                        .q = reinterpret_cast<uint8_t*>(call.q.address),
                        .scale = call.scale,
                        .tensor_max = static_cast<uint32_t*>(tensor_max.get()),
                        .segment_stride = call.by_row ? x.row_stride : kTensorSegment * x.column_stride,
                        .element_stride = x.column_stride,
                        .segment_length = length,
                        .elements = call.rows * call.length};
  const auto run = [&](QuantizePass pass) {
    const QuantizeSpec spec{x.type, call.q.type, pass, in_vectors};
    stream.launch(stream.gpu().kernel(spec), {segments, static_cast<int>(threads)}, &params);
  };
  if (call.by_row) return run(QuantizePass::row);
  run(QuantizePass::tensor_max);
  run(QuantizePass::tensor_apply);
}

}  // namespace tgemm
