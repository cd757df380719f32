#include "runtime/tensor_map.h"

#include <algorithm>
#include <bit>

#include "runtime/driver.h"

namespace tgemm {
namespace {

constexpr int64_t kStrideLimit = 1L << 40;

// A matrix as TMA sees it: `lines` runs of `length` contiguous elements.
struct Lines {
  int64_t length;
  int64_t element_stride;
  int64_t lines;
  int64_t line_stride;
};

Lines lines_of(const Operand& operand, int64_t k, Major major) {
  if (major == Major::k) return {k, operand.k_stride, operand.rows, operand.row_stride};
  return {operand.rows, operand.row_stride, k, operand.k_stride};
}

Lines out_lines(const Call& call) {
  const Matrix& out = call.tensors[kOut];
  const int64_t units = bits_of(out.type) == 4 ? ceil_div(call.out_columns(), 2) : call.out_columns();
  return {units, out.column_stride, call.m, out.row_stride};
}

bool is_addressable(const Call& call, Slot slot, const Lines& matrix) {
  const int64_t size = bytes_of(call.tensors[slot].type);
  const auto valid = [&](int64_t stride) { return stride * size % kVectorBytes == 0 && stride * size < kStrideLimit; };
  return call.tensors[slot].address % kVectorBytes == 0 && (matrix.length == 1 || matrix.element_stride == 1) &&
         (matrix.lines == 1 || (matrix.line_stride >= matrix.length && valid(matrix.line_stride))) &&
         std::all_of(call.batch.begin(), call.batch.end(),
                     [&](const BatchDim& dim) { return valid(dim.stride[slot]); });
}

TensorMap encode(const Call& call, Slot slot, const Lines& matrix, int box_bytes, int box_lines) {
  constexpr std::array kTypeBySize{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                   CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  constexpr std::array kSwizzleByVectors{CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                         CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
  constexpr int kRank = 2 + kBatchDims;
  const auto size = static_cast<unsigned>(bytes_of(call.tensors[slot].type));
  const auto line_bytes = static_cast<cuuint64_t>(matrix.lines == 1 ? round_up(matrix.length * size, kVectorBytes)
                                                                    : matrix.line_stride * size);
  std::array<cuuint64_t, kRank> sizes{static_cast<cuuint64_t>(matrix.length), static_cast<cuuint64_t>(matrix.lines), 1,
                                      1, 1};
  std::array<cuuint64_t, kRank - 1> strides{line_bytes, line_bytes, line_bytes, line_bytes};
  for (size_t i = 0; i < call.batch.size(); ++i) {
    // A broadcast dimension keeps size 1, and the kernel masks its coordinate.
    if (call.batch[i].stride[slot] == 0) continue;
    sizes[2 + i] = call.batch[i].size;
    strides[1 + i] = call.batch[i].stride[slot] * size;
  }
  const std::array<cuuint32_t, kRank> box{box_bytes / size, static_cast<cuuint32_t>(box_lines), 1, 1, 1};
  const std::array<cuuint32_t, kRank> every_element{1, 1, 1, 1, 1};

  CUtensorMap map;
  TGEMM_DRIVER(cuTensorMapEncodeTiled, &map, kTypeBySize.at(std::countr_zero(size)), kRank,
               reinterpret_cast<void*>(call.tensors[slot].address), sizes.data(), strides.data(), box.data(),
               every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
               kSwizzleByVectors.at(std::countr_zero(static_cast<unsigned>(box_bytes / kVectorBytes))),
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

Operand operand_of(const Call& call, Slot slot) {
  const Matrix& matrix = call.tensors[slot];
  if (slot == kA) return {call.m, matrix.row_stride, matrix.column_stride};
  return {call.n, matrix.column_stride, matrix.row_stride};
}

std::optional<Major> direct_major(const Call& call, Slot slot) {
  const Operand operand = operand_of(call, slot);
  if (is_addressable(call, slot, lines_of(operand, call.k, Major::k))) return Major::k;
  // wgmma transposes 16-bit types alone. The boxes of a gated weight's up half must start on 16 bytes too.
  const bool up_aligned = slot == kA || !call.epilogue.gated || call.out_columns() * 2 % kVectorBytes == 0;
  const bool transposable = bits_of(call.tensors[slot].type) == 16 && up_aligned;
  if (transposable && is_addressable(call, slot, lines_of(operand, call.k, Major::mn))) return Major::mn;
  return std::nullopt;
}

bool out_takes_tma(const Call& call) {
  const Lines lines = out_lines(call);
  return is_addressable(call, kOut, lines) && lines.length * bytes_of(call.epilogue.out) % kVectorBytes == 0;
}

TensorMap operand_map(const Call& call, Slot slot, Major major, int box_rows) {
  return encode(call, slot, lines_of(operand_of(call, slot), call.k, major), kStepBytes, box_rows);
}

TensorMap out_map(const Call& call, int panel_row_bytes) {
  return encode(call, kOut, out_lines(call), panel_row_bytes, kStripRows);
}

}  // namespace tgemm
