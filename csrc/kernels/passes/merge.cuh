// Merges the partial results that an epilogue's reduction has left for the blocks of each row. A warp takes a row, or a
// CTA a long one, so the order depends on N alone.
#pragma once

#include "device/epilogue/sinks.cuh"
#include "device/ptx/barrier.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <MergeSpec kSpec>
class RowMerger {
 public:
  TGEMM_DEVICE static void run(const MergeParams& params) {
    const uint32_t line = blockIdx.x * (kMergeThreads / kRowThreads) + threadIdx.x / kRowThreads;
    const auto [matrix, row] = params.rows.divide(line);
    const Coord coord{params.batch.index(matrix), row, 0};
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();
    if (line >= params.lines) return;

    const RowMerger merger(coord.in<const Value>(params.partials), ceil_div(params.columns, kScaleBlock));
    Value value = 0;
    if constexpr (has_index(kSpec.kind)) {
      const Greatest<Value> greatest = merger.greatest();
      value = greatest.value;
      if (threadIdx.x % kRowThreads == 0) *coord.in<int64_t>(params.indices) = greatest.column;
      if constexpr (!has_value(kSpec.kind)) return;
    } else if constexpr (kSpec.kind == SinkKind::logsumexp) {
      const Value shift = shift_for(merger.maximum());
      value = op::log(merger.sum([&](Value partial) { return op::exp(partial - shift); })) + shift;
    } else if constexpr (adds_up(kSpec.kind)) {
      value = merger.sum([](Value partial) { return partial; });
      if constexpr (kSpec.kind == SinkKind::mean) value /= static_cast<Value>(params.columns);
    } else {
      value = merger.maximum();
    }
    if (threadIdx.x % kRowThreads == 0) *coord.in<Value>(params.values) = seeks_least(kSpec.kind) ? -value : value;
  }

 private:
  using Value = Number<kSpec.type>;
  static constexpr uint32_t kRowThreads = kSpec.row_warps * kWarpThreads;

  TGEMM_DEVICE RowMerger(const Value* partials, uint32_t blocks) : partials_(partials), blocks_(blocks) {}

  // A thread's own, in order.
  template <class Partial, class Visit>
  TGEMM_DEVICE void for_each_partial(Visit visit) const {
#pragma unroll 8
    for (uint32_t block = threadIdx.x % kRowThreads; block < blocks_; block += kRowThreads)
      visit(reinterpret_cast<const Partial*>(partials_)[block]);
  }

  // `of_warp` merges the values of a warp's lanes.
  template <class T, class OfWarp>
  TGEMM_DEVICE static T of_row(T own, T nothing, OfWarp of_warp) {
    own = of_warp(own);
    if constexpr (kSpec.row_warps == 1) return own;
    __shared__ T of_warps[kSpec.row_warps];
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpThreads] = own;
    __syncthreads();
    return of_warp(lane_index() < kSpec.row_warps ? of_warps[lane_index()] : nothing);
  }

  template <class Term>
  TGEMM_DEVICE Value sum(Term term) const {
    Value total = 0;
    for_each_partial<Value>([&](Value partial) { total += term(partial); });
    return of_row(total, Value{0}, [](Value own) { return sum_of_lanes<1, kWarpThreads>(own); });
  }

  TGEMM_DEVICE Value maximum() const {
    auto most = minus_infinity<Value>();
    for_each_partial<Value>([&](Value partial) { most = op::maximum(most, partial); });
    return of_row(most, minus_infinity<Value>(), [](Value own) { return greatest_of_lanes<kWarpThreads>(own); });
  }

  TGEMM_DEVICE Greatest<Value> greatest() const {
    const Greatest<Value> nothing{minus_infinity<Value>(), 0};  // which is also the result for a row of those
    Greatest<Value> most = nothing;
    for_each_partial<Greatest<Value>>([&](Greatest<Value> partial) { most.add_later(partial); });
    return of_row(most, nothing, [](Greatest<Value> own) {
      own.template merge_lanes<kWarpThreads>();
      return own;
    });
  }

  const Value* partials_;
  uint32_t blocks_;
};

}  // namespace tgemm
