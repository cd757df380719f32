#include "core/operands.h"

#include "core/family.h"
#include "kernels/sm90/tensor_map.h"

namespace tgemm {
namespace {

// The scalar families transpose a K-major operand on its way, a word at a time.
int widest_copy(Type type, Family family, Major major) {
  return is_scalar(family) && major == Major::k ? word_bytes(type) : kVectorBytes;
}

// Whether the lines, and each half of a gated weight, are made of whole, aligned pieces of `bytes`.
bool comes_in_chunks(const Call& call, Slot slot, Major major, int bytes) {
  const Matrix& matrix = call.tensors[slot];
  const Lines lines = operand_lines(call, slot, major);
  const auto aligned = [&](int64_t elements) { return elements * bytes_of(matrix.type) % bytes == 0; };
  const int halves = slot == kB && major == Major::mn ? call.epilogue.halves() : 1;
  return (lines.length == 1 || lines.element_stride == 1) && (matrix.padded || aligned(lines.length / halves)) &&
         matrix.address % bytes == 0 && aligned(lines.line_stride) && aligned(matrix.run_stride.value_or(0)) &&
         std::all_of(call.batch.begin(), call.batch.end(),
                     [&](const BatchDim& dim) { return aligned(dim.stride[slot]); });
}

// 0 if the family cannot copy it that way.
int copy_bytes(const Call& call, Slot slot, Family family, Major major) {
  const Matrix& matrix = call.tensors[slot];
  if (family == Family::sm90) {
    // The boxes of a gated weight's up half must start on 16 bytes too.
    const bool up_aligned = slot == kA || major == Major::k || !call.epilogue.gated ||
                            call.out_columns() * bytes_of(matrix.type) % kVectorBytes == 0;
    return up_aligned && !matrix.run_stride && tma_addresses(call, slot, operand_lines(call, slot, major))
               ? kVectorBytes
               : 0;
  }
  for (int bytes = widest_copy(matrix.type, family, major); bytes >= word_bytes(matrix.type); bytes /= 2) {
    if (comes_in_chunks(call, slot, major, bytes)) return bytes;
  }
  return 0;
}

}  // namespace

Operand operand_of(const Call& call, Slot slot) {
  const Matrix& matrix = call.tensors[slot];
  if (slot == kA) return {call.m, matrix.row_stride, matrix.column_stride};
  return {call.n, matrix.column_stride, matrix.row_stride};
}

View rows_of_k(const Call& call, Slot slot) {
  View view = call.view(slot);
  if (slot == kB) std::swap(view.row_stride, view.column_stride);
  return view;
}

Lines operand_lines(const Call& call, Slot slot, Major major) {
  const Operand operand = operand_of(call, slot);
  if (major == Major::k) return {call.k_units(), operand.k_stride, operand.rows, operand.row_stride};
  return {operand.rows, operand.row_stride, call.k_units(), operand.k_stride};
}

std::optional<OperandSpec> direct_layout(const Call& call, Slot slot, Family family) {
  const Matrix& matrix = call.tensors[slot];
  for (const Major major : {Major::k, Major::mn}) {
    if (major == Major::mn && !transposes(family, matrix.type)) break;
    if (const int bytes = copy_bytes(call, slot, family, major)) {
      return OperandSpec{matrix.type, major, static_cast<uint8_t>(bytes), matrix.run_stride.has_value()};
    }
  }
  return std::nullopt;
}

OperandSpec repacked_layout(Type type, Family family) {
  return {type, Major::k, static_cast<uint8_t>(widest_copy(type, family, Major::k))};
}

}  // namespace tgemm
