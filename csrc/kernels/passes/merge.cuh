// Merges the partial results that an epilogue's reduction has left for the blocks of each row. A warp takes a row, so
// the order depends on N alone.
#pragma once

#include "device/epilogue/sinks.cuh"
#include "device/ptx/barrier.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <MergeSpec kSpec>
class RowMerger {
 public:
  TGEMM_DEVICE static void run(const MergeParams& params) {
    const uint32_t line = blockIdx.x * (kMergeThreads / kWarpThreads) + warp_index();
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
      if (lane_index() == 0) *coord.in<int64_t>(params.indices) = greatest.column;
    } else if constexpr (kSpec.kind == SinkKind::logsumexp) {
      const Value shift = shift_for(merger.maximum());
      value = op::log(merger.sum([&](Value partial) { return op::exp(partial - shift); })) + shift;
    } else if constexpr (adds_up(kSpec.kind)) {
      value = merger.sum([](Value partial) { return partial; });
      if constexpr (kSpec.kind == SinkKind::mean) value /= static_cast<Value>(params.columns);
    } else {
      value = merger.maximum();
    }
    if (lane_index() == 0) *coord.in<Value>(params.values) = seeks_least(kSpec.kind) ? -value : value;
  }

 private:
  using Value = Number<kSpec.type>;

  TGEMM_DEVICE RowMerger(const Value* partials, uint32_t blocks) : partials_(partials), blocks_(blocks) {}

  // A lane's own, in order.
  template <class Partial, class Visit>
  TGEMM_DEVICE void for_each_partial(Visit visit) const {
#pragma unroll 8
    for (uint32_t block = lane_index(); block < blocks_; block += kWarpThreads)
      visit(reinterpret_cast<const Partial*>(partials_)[block]);
  }

  template <class Term>
  TGEMM_DEVICE Value sum(Term term) const {
    Value total = 0;
    for_each_partial<Value>([&](Value partial) { total += term(partial); });
    return sum_of_lanes<1, kWarpThreads>(total);
  }

  TGEMM_DEVICE Value maximum() const {
    auto most = minus_infinity<Value>();
    for_each_partial<Value>([&](Value partial) { most = op::maximum(most, partial); });
    return greatest_of_lanes<kWarpThreads>(most);
  }

  TGEMM_DEVICE Greatest<Value> greatest() const {
    Greatest<Value> most{minus_infinity<Value>(), 0};  // which is also the result for a row of those
    for_each_partial<Greatest<Value>>([&](Greatest<Value> partial) { most.add_later(partial); });
    most.template merge_lanes<kWarpThreads>();
    return most;
  }

  const Value* partials_;
  uint32_t blocks_;
};

}  // namespace tgemm
