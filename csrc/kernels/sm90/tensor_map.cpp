#include "kernels/sm90/tensor_map.h"

#include <algorithm>
#include <bit>

#include "runtime/driver.h"

namespace tgemm {
namespace {

constexpr int64_t kStrideLimit = 1L << 40;

Lines out_lines(const Call& call) {
  const Matrix& out = call.tensors[kOut];
  const int64_t units = bits_of(out.type) == 4 ? ceil_div(call.out_columns(), 2) : call.out_columns();
  return {units, out.column_stride, call.m, out.row_stride};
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

  // wgmma would cut a float32's last bits off. This type makes TMA round them.
  const bool tf32 = slot != kOut && call.tensors[slot].type == Type::f32;
  CUtensorMap map;
  TGEMM_DRIVER(cuTensorMapEncodeTiled, &map,
               tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : kTypeBySize.at(std::countr_zero(size)), kRank,
               reinterpret_cast<void*>(call.tensors[slot].address), sizes.data(), strides.data(), box.data(),
               every_element.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
               kSwizzleByVectors.at(std::countr_zero(static_cast<unsigned>(box_bytes / kVectorBytes))),
               CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

bool tma_addresses(const Call& call, Slot slot, const Lines& matrix) {
  const int64_t size = bytes_of(call.tensors[slot].type);
  const auto valid = [&](int64_t stride) { return stride * size % kVectorBytes == 0 && stride * size < kStrideLimit; };
  return call.tensors[slot].address % kVectorBytes == 0 && (matrix.length == 1 || matrix.element_stride == 1) &&
         (matrix.lines == 1 || (matrix.line_stride >= matrix.length && valid(matrix.line_stride))) &&
         std::all_of(call.batch.begin(), call.batch.end(),
                     [&](const BatchDim& dim) { return valid(dim.stride[slot]); });
}

bool out_takes_tma(const Call& call) {
  const Lines lines = out_lines(call);
  return tma_addresses(call, kOut, lines) && lines.length * bytes_of(call.epilogue.out) % kVectorBytes == 0;
}

TensorMap operand_map(const Call& call, Slot slot, Major major, int box_rows) {
  return encode(call, slot, operand_lines(call, slot, major), kKTileBytes, box_rows);
}

TensorMap out_map(const Call& call, int staging_row_bytes) {
  return encode(call, kOut, out_lines(call), staging_row_bytes, kSubtileRows);
}

}  // namespace tgemm
