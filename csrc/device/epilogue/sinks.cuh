// The sinks that take a whole block of a row: gemm_quant's, and the reductions. A reduction leaves a partial result for
// each block, which is the same bits from every kernel, and passes/merge.cuh merges those of a row.
#pragma once

#include "device/epilogue/program.cuh"
#include "device/layout/fragment.h"

namespace tgemm {

// A block lies in the lanes that share a row of a fragment, or in a warp of quads.
constexpr int kFragmentLanes = kGroupColumns / 2;
static_assert(kScaleBlock == kWarpThreads * kQuad);

// Where a lane's value `i` is in its block.
template <int kLanes>
TGEMM_DEVICE uint32_t column_in_block(int i) {
  return kLanes == kFragmentLanes ? fragment_column(lane_index(), i / 2) + i % 2 : lane_index() * kQuad + i;
}

template <class Real>
TGEMM_DEVICE Real minus_infinity() {
  return bit_cast<float>(0xFF800000U);
}

// The greatest value and its column. NaN is greater than any number, and a tie goes to the lower column.
template <class Real>
struct alignas(2 * sizeof(Real)) Greatest {
  Real value;
  uint32_t column;

  // For one that lies further along the row.
  TGEMM_DEVICE void add_later(Greatest later) { replace_if(later.exceeds(value), later); }

  template <int kLanes>
  TGEMM_DEVICE void merge_lanes() {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const Greatest other{__shfl_xor_sync(~0U, value, distance), __shfl_xor_sync(~0U, column, distance)};
      const bool stays = exceeds(other.value);
      const bool yields = other.exceeds(value);
      replace_if(other.column < column ? !stays : yields, other);
    }
  }

 private:
  TGEMM_DEVICE bool exceeds(Real other) const { return !(value <= other) && !isnan(other); }

  TGEMM_DEVICE void replace_if(bool condition, Greatest other) {
    value = condition ? other.value : value;
    column = condition ? other.column : column;
  }
};

// Over the lanes that are kFirst, 2 kFirst and so on apart, below kEnd.
template <int kFirst, int kEnd, class Real, class Merge>
TGEMM_DEVICE Real merge_lanes(Real value, Merge merge) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2)
    value = merge(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

template <int kFirst, int kEnd, class Real>
TGEMM_DEVICE Real sum_of_lanes(Real value) {
  return merge_lanes<kFirst, kEnd>(value, [](Real a, Real b) { return a + b; });
}

template <int kLanes, class Real>
TGEMM_DEVICE Real greatest_of_lanes(Real value) {
  return merge_lanes<1, kLanes>(value, [](Real a, Real b) { return op::maximum(a, b); });
}

// What is subtracted before exp, so that nothing overflows.
template <class Real>
TGEMM_DEVICE Real shift_for(Real greatest) {
  return isinf(greatest) ? 0 : greatest;
}

// Each of these classes is given a lane's values of a block in order, and `nothing()` for those past the edge. Then the
// whole warp asks for the block's result.

// One tree for both layouts. Its levels add the columns that are 1, 8, 16, 32, 64, 2 and 4 apart.
template <class Real, int kLanes>
class BlockSum {
 public:
  TGEMM_DEVICE static Real nothing() { return 0; }

  TGEMM_DEVICE void add(int i, Real value) {
    if constexpr (kLanes == kFragmentLanes) {
      // As in counting, each carry adds two subtrees.
#pragma unroll
      for (int level = 0; level <= kLevels; ++level) {
        if (i % (1 << level) != (1 << level) - 1) continue;
        if ((i >> level) % 2 == 1) value += sums_[level];
        else ptx::settle(sums_[level] = value);
      }
    } else {
      sums_[i / 2] = i % 2 == 0 ? value : sums_[i / 2] + value;
    }
  }

  TGEMM_DEVICE Real result(uint32_t /*first_column*/) const {
    if constexpr (kLanes == kFragmentLanes) return sum_of_lanes<1, kLanes>(sums_[kLevels]);
    else return sum_of_lanes<1, 2>(sum_of_lanes<2, kLanes>(sums_[0]) + sum_of_lanes<2, kLanes>(sums_[1]));
  }

 private:
  static constexpr int kLevels = 5;

  Real sums_[kLevels + 1]{};
};

template <class Real, int kLanes>
class BlockMaximum {
 public:
  TGEMM_DEVICE static Real nothing() { return minus_infinity<Real>(); }
  TGEMM_DEVICE void add(int i, Real value) { ptx::settle(greatest_ = i == 0 ? value : op::maximum(greatest_, value)); }
  TGEMM_DEVICE Real result(uint32_t /*first_column*/) const { return greatest_of_lanes<kLanes>(greatest_); }

 private:
  Real greatest_{};
};

// It finds the greatest value first and then its column, as one running comparison would be a chain of slow steps.
template <class Real, int kLanes>
class BlockGreatest {
 public:
  TGEMM_DEVICE static Real nothing() { return minus_infinity<Real>(); }

  TGEMM_DEVICE void add(int i, Real value) {
    values_[i] = value;
    maximum_.add(i, value);
  }

  TGEMM_DEVICE Greatest<Real> result(uint32_t first_column) const {
    const Real greatest = maximum_.result(first_column);
    const uint32_t own = isnan(greatest) ? first_with([](Real x) { return isnan(x); })
                                         : first_with([&](Real x) { return x == greatest; });
    const uint32_t column = own == kValues ? kScaleBlock : column_in_block<kLanes>(own);
    return {greatest, first_column + merge_lanes<1, kLanes>(column, [](uint32_t a, uint32_t b) { return min(a, b); })};
  }

 private:
  static constexpr int kValues = kScaleBlock / kLanes;

  template <class Condition>
  TGEMM_DEVICE uint32_t first_with(Condition holds) const {
    uint32_t first = kValues;
#pragma unroll
    for (int i = kValues - 1; i >= 0; --i) first = holds(values_[i]) ? i : first;
    return first;
  }

  Real values_[kValues]{};
  BlockMaximum<Real, kLanes> maximum_;
};

template <class Real, int kLanes>
class BlockLogSumExp {
 public:
  TGEMM_DEVICE static Real nothing() { return minus_infinity<Real>(); }

  TGEMM_DEVICE void add(int i, Real value) {
    values_[i] = value;
    maximum_.add(i, value);
  }

  TGEMM_DEVICE Real result(uint32_t first_column) const {
    const Real shift = shift_for(maximum_.result(first_column));
    BlockSum<Real, kLanes> sum;
#pragma unroll
    for (int i = 0; i < kScaleBlock / kLanes; ++i) sum.add(i, op::exp(values_[i] - shift));
    return op::log(sum.result(first_column)) + shift;
  }

 private:
  Real values_[kScaleBlock / kLanes]{};
  BlockMaximum<Real, kLanes> maximum_;
};

// Its result is the block's scale, by which `pair` then quantises.
template <Type kQuantized, int kLanes>
class BlockQuantizer {
 public:
  TGEMM_DEVICE static float nothing() { return 0; }
  TGEMM_DEVICE void add(int i, float value) { values_[i] = value; }

  TGEMM_DEVICE float result(uint32_t /*first_column*/) {
    uint32_t largest = 0;
#pragma unroll
    for (const float value : values_) largest = max(largest, magnitude_bits(value));
    scale_ = DynamicScale<kQuantized>(max_of_lanes<kLanes>(largest));
    return scale_.value();
  }

  TGEMM_DEVICE PairBits<kQuantized> pair(int index) const {
    return scale_.quantize(values_[2 * index], values_[2 * index + 1]);
  }

 private:
  float values_[kScaleBlock / kLanes]{};
  DynamicScale<kQuantized> scale_{0};
};

// All such sinks of an epilogue, from kIndex on, for one row.
template <EpilogueSpec kSpec, int kLanes, int kIndex = (kSpec.quantize ? 0 : kSpec.stores),
          bool kHasAny = (kIndex < kSpec.sinks())>
class BlockSinks {
 public:
  // `column` is the output's.
  TGEMM_DEVICE void add(const EpilogueParams& params, int i, uint32_t column, const Outputs<kSpec>& outputs) {
    using Given = decltype(Sink::nothing());
    const auto value = static_cast<Given>(outputs.at[kIndex]);
    sink_.add(i, column < params.n ? (seeks_least(kKind) ? -value : value) : Sink::nothing());
    others_.add(params, i, column, outputs);
  }

  // The whole warp calls it, also the lanes that are past the edge. `block` is where the lane's row of it starts.
  TGEMM_DEVICE void finish(const EpilogueParams& params, const OutCoord& block) {
    using Result = decltype(sink_.result(0));
    const Result result = sink_.result(block.column);
    if (lane_index() % kLanes == 0 && block.has_row() && block.column < params.n) {
      const View& view = params.views[kSpec.quantize ? kOutScale : sink_slot(kIndex)];
      *reinterpret_cast<Result*>(block.scale_block().in<decltype(Sink::nothing())>(view)) = result;
    }
    others_.finish(params, block);
  }

  TGEMM_DEVICE PairBits<kSpec.out> quantized_pair(int index) const { return sink_.pair(index); }

 private:
  static constexpr SinkKind kKind = Program<kSpec>::kSinks[kIndex];

  using Extreme = Select<has_index(kKind), BlockGreatest<Real<kSpec>, kLanes>, BlockMaximum<Real<kSpec>, kLanes>>;
  using Reduction = Select<kKind == SinkKind::logsumexp, BlockLogSumExp<Real<kSpec>, kLanes>,
                           Select<adds_up(kKind), BlockSum<Real<kSpec>, kLanes>, Extreme>>;
  using Sink = Select<kKind == SinkKind::quantize, BlockQuantizer<kSpec.out, kLanes>, Reduction>;

  Sink sink_;
  BlockSinks<kSpec, kLanes, kIndex + 1> others_;
};

template <EpilogueSpec kSpec, int kLanes, int kIndex>
class BlockSinks<kSpec, kLanes, kIndex, false> {
 public:
  TGEMM_DEVICE void add(const EpilogueParams& /*params*/, int /*i*/, uint32_t /*column*/,
                        const Outputs<kSpec>& /*outputs*/) {}
  TGEMM_DEVICE void finish(const EpilogueParams& /*params*/, const OutCoord& /*block*/) {}
};

}  // namespace tgemm
