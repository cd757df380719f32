#include "core/call.h"

#include <algorithm>

namespace tgemm {
namespace {

bool continues(const BatchDim& inner, const BatchDim& outer) {
  return std::equal(
      inner.stride.begin(), inner.stride.end(), outer.stride.begin(),
      [&](int64_t inner_stride, int64_t outer_stride) { return inner_stride * inner.size == outer_stride; });
}

Factor factor_of(double value, bool exact) {
  return {value, static_cast<float>(value), exact ? static_cast<int32_t>(value) : 0};
}

}  // namespace

int64_t Call::matrices() const {
  int64_t count = 1;
  for (const BatchDim& dim : batch) count *= dim.size;
  return count;
}

bool Call::batch_continues_rows() const {
  if (batch.empty() || batch[0].size * m > kMaxIndex) return false;
  for (int slot = 0; slot < kSlots; ++slot) {
    const int64_t stride = batch[0].stride[slot];
    const bool by_columns = belongs_to_columns(slot) || (slot == kOutScale && epilogue.out_scale_by_column);
    if (by_columns ? stride != 0 : m != 1 && stride != m * tensors[slot].row_stride) return false;
  }
  return true;
}

void Call::simplify() {
  decltype(batch) merged;
  for (const BatchDim& dim : batch) {
    if (dim.size == 1) continue;
    if (!merged.empty() && continues(merged.back(), dim)) {
      merged.back().size *= dim.size;
    } else {
      merged.push_back(dim);
    }
  }
  batch = std::move(merged);

  if (!batch_continues_rows()) return;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (m == 1 && !belongs_to_columns(slot)) tensors[slot].row_stride = batch[0].stride[slot];
  }
  m *= batch[0].size;
  batch.erase(batch.begin());
}

bool Call::rows_aligned(Slot slot, int64_t bytes) const {
  const Matrix& matrix = tensors[slot];
  const auto aligned = [&](int64_t stride) { return stride * bytes_of(matrix.type) % bytes == 0; };
  return matrix.address % bytes == 0 && aligned(matrix.row_stride) && aligned(matrix.run_stride.value_or(0)) &&
         std::all_of(batch.begin(), batch.end(), [&](const BatchDim& dim) { return aligned(dim.stride[slot]); });
}

AddressRange Call::range_of(Slot slot, int64_t rows, int64_t columns) const {
  const Matrix& matrix = tensors[slot];
  if (matrix.type == Type::none) return {};
  int64_t last = (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride;
  for (const BatchDim& dim : batch) last += (dim.size - 1) * dim.stride[slot];
  return {matrix.address, matrix.address + (last + 1) * bytes_of(matrix.type)};
}

Call Call::along(Slot slot) const {
  Call call = *this;
  call.batch.clear();
  std::copy_if(batch.begin(), batch.end(), std::back_inserter(call.batch),
               [&](const BatchDim& dim) { return dim.stride[slot] != 0; });
  return call;
}

void Call::stack(Slot slot, Slot like, int64_t elements) {
  for (BatchDim& dim : batch) {
    const bool changes = dim.stride[like] != 0;
    dim.stride[slot] = changes ? elements : 0;
    if (changes) elements *= dim.size;
  }
}

View Call::view(Slot slot) const {
  const Matrix& matrix = tensors[slot];
  View view{reinterpret_cast<void*>(matrix.address),
            matrix.row_stride,
            matrix.column_stride,
            {matrix.run_stride.value_or(0)},
            matrix.to_up};
  for (size_t i = 0; i < batch.size(); ++i) view.batch_stride[i] = batch[i].stride[slot];
  return view;
}

BatchShape Call::batch_shape() const {
  const auto size = [&](size_t i) { return i < batch.size() ? Divisor::of(batch[i].size) : Divisor{}; };
  return {size(0), size(1)};
}

EpilogueParams Call::epilogue_params() const {
  const int quad_bytes = min(kQuad * bits_of(epilogue.out) / 8, kVectorBytes);
  EpilogueParams params{.batch = batch_shape(),
                        .n = static_cast<uint32_t>(out_columns()),
                        .out_in_quads = tensors[kOut].column_stride == 1 && rows_aligned(kOut, quad_bytes),
                        .alpha = factor_of(alpha, epilogue.exact),
                        .beta = factor_of(beta, epilogue.exact),
                        .a_rows = grouping ? grouping->a_rows.value_or(RowMap{}) : RowMap{},
                        .norm = norm};
  for (int index = 0; index < kA; ++index) {
    const auto slot = static_cast<Slot>(index);
    const Matrix& matrix = tensors[slot];
    if (matrix.type == Type::none) continue;
    params.views[slot] = view(slot);
    const bool up_aligned = !epilogue.gated || out_columns() * bytes_of(matrix.type) % kVectorBytes == 0;
    if (matrix.column_stride == 1 && up_aligned && rows_aligned(slot, kVectorBytes)) params.in_vectors |= 1U << slot;
  }
  std::copy(numbers.begin(), numbers.end(), params.numbers_f64);
  std::copy(numbers.begin(), numbers.end(), params.numbers_f32);
  return params;
}

void Call::keep_half(bool second) {
  const bool by_rows = batch.empty();
  int64_t& size = by_rows ? m : batch.back().size;
  const int64_t first = by_rows ? round_up(size / 2, kSliceRows) : size / 2;
  size = second ? size - first : first;
  for (int slot = 0; second && slot < kSlots; ++slot) {
    const int64_t row_stride = belongs_to_columns(slot) ? 0 : tensors[slot].row_stride;
    const int64_t stride = by_rows ? row_stride : batch.back().stride[slot];
    tensors[slot].address += first * stride * bytes_of(tensors[slot].type);
  }
  if (!by_rows && size == 1) batch.pop_back();
}

}  // namespace tgemm
