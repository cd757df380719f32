#include "runtime/repack.h"

#include "core/operands.h"

namespace tgemm {
namespace {

struct Copy {
  c10::DataPtr memory;
  RepackSpec spec{};
  RepackJob job{};
  int64_t blocks = 0;
};

Copy replace_by_copy(Call& call, Slot slot) {
  const Operand operand = operand_of(call, slot);
  const Call own = call.along(slot);
  Matrix& matrix = call.tensors[slot];
  const int size = bytes_of(matrix.type);
  const RepackSpec spec{static_cast<uint8_t>(size), operand.rows > 1 && operand.row_stride < operand.k_stride};

  // Long rows start on a cache line, which TMA loads fastest.
  const int64_t row_bytes =
      round_up(call.k_bytes(), call.k_bytes() > 4L * kKTileBytes ? kKTileBytes : spec.thread_bytes());
  const int64_t bytes = own.matrices() * operand.rows * row_bytes;
  c10::DataPtr memory = Stream::workspace(bytes);
  const RepackJob job{.source = rows_of_k(own, slot),
                      .target = memory.get(),
                      .batch = own.batch_shape(),
                      .run_stride = matrix.run_stride.value_or(kRunUnits * operand.k_stride),
                      .rows = static_cast<uint32_t>(operand.rows),
                      .columns = static_cast<uint32_t>(call.k_units()),
                      .chunks = static_cast<uint32_t>(row_bytes / spec.thread_bytes()),
                      .threads = static_cast<uint64_t>(bytes / spec.thread_bytes())};

  const int64_t pitch = row_bytes / size;
  matrix = {reinterpret_cast<uintptr_t>(memory.get()), matrix.type, slot == kA ? pitch : 1, slot == kA ? 1 : pitch};
  matrix.padded = true;
  call.stack(slot, slot, operand.rows * pitch);
  return {std::move(memory), spec, job, ceil_div(bytes / spec.thread_bytes(), kRepackThreads)};
}

void launch(Stream& stream, const Copy& first, const Copy& second) {
  if (first.blocks == 0) return;
  RepackParams params{{first.job, second.job}, static_cast<uint32_t>(first.blocks)};
  stream.launch(stream.gpu().kernel(first.spec), {first.blocks + second.blocks, kRepackThreads}, &params);
}

}  // namespace

std::array<c10::DataPtr, 2> repack_operands(Stream& stream, Call& call, Family family) {
  Copy a = direct_layout(call, kA, family) ? Copy() : replace_by_copy(call, kA);
  Copy b = direct_layout(call, kB, family) ? Copy() : replace_by_copy(call, kB);
  if (a.spec == b.spec) {
    launch(stream, a, b);
  } else {
    launch(stream, a, {});
    launch(stream, b, {});
  }
  return {std::move(a.memory), std::move(b.memory)};
}

}  // namespace tgemm
