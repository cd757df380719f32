#include "torch/matrices.h"

#include "torch/dtypes.h"

namespace tgemm {

namespace {

Grouping grouping_of(const GemmArguments& args) {
  Grouping grouping{{.indices = indices_of(args.offsets),
                     .count = static_cast<uint32_t>(args.offsets.numel()),
                     .matrices = static_cast<uint32_t>(args.b.size(0)),
                     .by_row = args.repeats != 0,
                     .zeroes_rest = args.repeats == 0}};
  const auto rows = static_cast<uint32_t>(args.a.size(0));
  if (args.repeats != 0) grouping.a_rows = RowMap{.repeats = Divisor::of(args.repeats), .a_rows = rows};
  if (args.a_rows.defined()) grouping.a_rows = RowMap{.indices = indices_of(args.a_rows), .a_rows = rows};
  return grouping;
}

}  // namespace

Indices indices_of(const at::Tensor& tensor) {
  return {tensor.is_meta() ? nullptr : tensor.const_data_ptr(), tensor.dim() == 1 ? tensor.stride(0) : 1,
          tensor.scalar_type() == at::kLong};
}

Matrices::Matrices(const GemmArguments& args, const at::Tensor& out, const Checked& checked) : checked_(checked) {
  set(kOut, out);
  if (checked.epilogue.has_c()) set(kC, args.c);
  set(kBias, args.bias);
  set(kScaleA, args.scale_a);
  set(kScaleB, args.scale_b);
  set(kScaleB2, args.scale_b2);
  set(kZeroB, args.zero_b);
  set(kZeroA, args.zero_a);
  set(kBSums, args.b_sums);
  set(kOutScale, args.out_scale);
  set(kOutZero, args.out_zero);
  for (size_t i = 0; i < args.epilogue_args.size(); ++i) set(tensor_slot(static_cast<int>(i)), args.epilogue_args[i]);
  for (const auto& [slot, result] : args.results) set(slot, result);
  set(kA, args.a);
  set(kB, args.b);
  // The partials' leading dimension lies beyond the batch, so as a matrix they are the first of them.
  set(kPartials, args.partials);
  if (is_grouped(args.op)) grouped_ = &args;
}

std::pair<int64_t, int64_t> Matrices::dimension(Slot slot, int64_t from_end) const {
  const at::Tensor& tensor = *tensors_[slot];
  if (slot == kB && is_interleaved(slot) && from_end < 2) from_end = 1 - from_end;  // it is [runs, N, K]
  const bool like_result = slot == kOut || slot == kC || (slot >= kFirstTensor && slot < kA) || slot >= kFirstIndices ||
                           (slot == kOutScale && checked_.epilogue.quantize);
  const bool by_row = slot == kZeroA || (slot == kScaleA && !checked_.block_scales.a);
  const bool has_rows = slot == kA || like_result ? checked_.product.has_rows : slot != kBSums;
  const bool has_columns = slot == kB || like_result ? checked_.product.has_columns : tensor.dim() != 1 || !by_row;
  if ((from_end == 0 && !has_columns) || (from_end == 1 && !has_rows)) return {1, 0};
  const int64_t lacking = int{from_end > 0 && !has_columns} + int{from_end > 1 && !has_rows};
  const int64_t index = tensor.dim() - 1 - (from_end - lacking);
  if (index < 0 || tensor.sizes()[index] == 1) return {1, 0};
  return {tensor.sizes()[index], tensor.strides()[index]};
}

Views Matrices::views() const {
  Views views;
  for (int index = 0; index < kSlots; ++index) {
    const auto slot = static_cast<Slot>(index);
    if (tensors_[slot] == nullptr || slot == kPartials) continue;  // there may be none to take a view of
    const auto rank = static_cast<int64_t>(checked_.product.batch.size()) + (is_interleaved(slot) ? 3 : 2);
    std::vector<int64_t> sizes(rank);
    std::vector<int64_t> strides(rank);
    for (int64_t i = 0; i < rank; ++i) std::tie(sizes[i], strides[i]) = dimension(slot, rank - 1 - i);
    views[slot] = tensors_[slot]->as_strided(sizes, strides);
  }
  return views;
}

Call Matrices::call() const {
  const ProductShape& product = checked_.product;
  Call call{.m = product.m.expect_int(),
            .n = product.n.expect_int(),
            .epilogue = checked_.epilogue,
            .alpha = checked_.alpha,
            .beta = checked_.beta,
            .numbers = checked_.numbers,
            .norm = checked_.norm};
  for (auto size = product.batch.rbegin(); size != product.batch.rend(); ++size)
    call.batch.push_back({size->expect_int()});
  for (int index = 0; index < kSlots; ++index) {
    const auto slot = static_cast<Slot>(index);
    if (tensors_[slot] == nullptr) continue;
    const at::Tensor& tensor = *tensors_[slot];
    const uintptr_t address = tensor.is_meta() ? tensor.storage_offset() * tensor.element_size()
                                               : reinterpret_cast<uintptr_t>(slot == kOut ? tensor.mutable_data_ptr()
                                                                                          : tensor.const_data_ptr());
    const Type type = slot == kA                                 ? checked_.a
                      : slot == kB                               ? checked_.b
                      : slot == kOut && call.epilogue.stores > 0 ? call.epilogue.out
                      : tensor.scalar_type() == at::kLong        ? Type::f64  // of indices, only the size counts
                      : tensor.scalar_type() == at::kBool        ? Type::u8
                                                                 : scale_type_of(tensor.scalar_type());
    call.tensors[slot] = {address, type, dimension(slot, 1).second, dimension(slot, 0).second};
    if (is_interleaved(slot)) call.tensors[slot].run_stride = dimension(slot, 2).second;
    int64_t from_end = 2;
    for (BatchDim& dim : call.batch) dim.stride[slot] = dimension(slot, from_end++).second;
  }
  call.tensors[kOut].padded = checked_.pads_rows;
  if (grouped_ != nullptr) call.grouping = grouping_of(*grouped_);
  else call.simplify();
  return call;
}

GemmCall Matrices::gemm_call() const {
  return {call(), checked_.product.k.expect_int(), checked_.block_scales, checked_.group, checked_.longest_sum};
}

}  // namespace tgemm
