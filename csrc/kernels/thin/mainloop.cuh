// One thread's slice of a product, from global memory straight into its registers.
#pragma once

#include "device/epilogue/quad.cuh"
#include "kernels/thin/spec.h"

namespace tgemm {

// kRows x kDepth values of an operand, seen as rows of K. They are read in copies along whichever is contiguous.
template <OperandSpec kOperand, int kRows, int kDepth>
class ThinFragment {
 public:
  using Element = Bits<kOperand.type>;

  // `pitch` is the stride of the other dimension. What lies past `rows` or `depth` is not read, and counts as zero.
  TGEMM_DEVICE void load(const Element* corner, int64_t pitch, uint32_t rows, uint32_t depth) {
#pragma unroll
    for (uint32_t line = 0; line < kLines; ++line) {
#pragma unroll
      for (uint32_t first = 0; first < kLength; first += kWidth) {
        const bool inside = kAlongK ? line < rows && first < depth : line < depth && first < rows;
        const auto* const source = reinterpret_cast<const Copy*>(corner + line * pitch + first);
        copies_[line][first / kWidth] = inside ? *source : Copy{};
      }
    }
  }

  template <class Value>
  TGEMM_DEVICE Value at(int row, int k) const {
    const int along = kAlongK ? k : row;
    const auto copy = bit_cast<Vector<Element, kWidth>>(copies_[kAlongK ? row : k][along / kWidth]);
    return decode<kOperand.type, Value>(copy.at[along % kWidth]);
  }

 private:
  static constexpr bool kAlongK = kOperand.major == Major::k;
  static constexpr int kLines = kAlongK ? kRows : kDepth;
  static constexpr int kLength = kAlongK ? kDepth : kRows;
  static constexpr int kWidth = kOperand.copy_bytes / sizeof(Element);
  using Copy = Unsigned<kOperand.copy_bytes>;

  Copy copies_[kLines][kLength / kWidth];
};

// The slices of a team take the steps of K in turn.
template <GemmSpec kSpec>
class ThinMainloop {
 public:
  static constexpr int kRows = kSpec.tile.m;
  static constexpr int kHalves = kSpec.epilogue.halves();
  using Value = Accum<kSpec.epilogue>;
  using Accumulator = Value[kRows][kHalves * kQuad];

  TGEMM_DEVICE ThinMainloop(const StridedParams& params, const WorkTile& work, int slice) : params_(params) {
    constexpr uint32_t kKTile = kSpec.k_tile();
    const OutCoord origin = origin_of(params.gemm.epilogue, work);
    const uint32_t first = work.first_k_tile * kKTile + slice * kDepth;
    k_left_ = static_cast<int32_t>(min((work.first_k_tile + work.k_tiles) * kKTile, params.gemm.k) - first);
    rows_ = origin.rows_left();
    columns_ = params.gemm.epilogue.n - origin.column;
    a_ = Coord{origin.batch, origin.row, 0}.in<const typename A::Element>(params.a) + first * a_k_stride();
    b_ = Coord{origin.batch, origin.column * kColumnStep, 0}.in<const typename B::Element>(params.b) +
         first * k_stride();
  }

  TGEMM_DEVICE void multiply(Accumulator& accumulator) {
    constexpr int kAtOnce = thin_steps_at_once(kSpec);
    clear(accumulator);
#pragma unroll 1
    while (k_left_ >= (kAtOnce - 1) * kStride + kDepth) steps<kAtOnce>(accumulator, kDepth);
#pragma unroll 1
    while (k_left_ > 0) steps<1>(accumulator, k_left_);
  }

 private:
  static constexpr int kDepth = kSpec.tile.k;
  static constexpr int kStride = kSpec.tile.slices * kDepth;
  static constexpr Halving kHalving = kSpec.epilogue.halving();
  static constexpr int kColumnStep = kHalving == Halving::alternating ? 2 : 1;
  static constexpr bool kAlongK = kSpec.b.major == Major::k;
  using A = ThinFragment<kSpec.a, 1, kDepth>;
  using B = ThinFragment<kSpec.b, kQuad, kDepth>;

  // Of b. One is known to be 1, which makes offsets along it constants.
  TGEMM_DEVICE int64_t k_stride() const { return kAlongK ? 1 : params_.b.column_stride; }
  TGEMM_DEVICE int64_t n_stride() const { return kAlongK ? params_.b.row_stride : 1; }

  TGEMM_DEVICE int64_t a_k_stride() const { return kSpec.a.major == Major::k ? 1 : params_.a.column_stride; }

  // b comes from device memory, so all its loads start first. a is small, and mostly waits in L1.
  template <int kSteps>
  TGEMM_DEVICE void steps(Accumulator& accumulator, uint32_t depth) {
    B b[kSteps][kHalves];
#pragma unroll
    for (int64_t step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int64_t to_half = product_column(kHalving, 0, half, params_.gemm.epilogue.n) * n_stride();
        b[step][half].load(b_ + to_half + step * kStride * k_stride(), kAlongK ? kColumnStep * n_stride() : k_stride(),
                           columns_, depth);
      }
    }
#pragma unroll
    for (int64_t i = 0; i < kSteps * kRows; ++i) {
      const int64_t step = i / kRows;
      const int64_t row = i % kRows;
      A a;
      a.load(a_ + row * params_.a.row_stride + step * kStride * a_k_stride(), a_k_stride(),
             static_cast<uint32_t>(row) < rows_ ? 1 : 0, depth);
      add_products(accumulator[row], a, b[step]);
    }
    a_ += kSteps * kStride * a_k_stride();
    b_ += kSteps * kStride * k_stride();
    k_left_ -= kSteps * kStride;
  }

  TGEMM_DEVICE static void add_products(Value (&sums)[kHalves * kQuad], const A& a, const B (&b)[kHalves]) {
#pragma unroll
    for (int k = 0; k < kSpec.tile.k; ++k) {
      const auto left = a.template at<Value>(0, k);
#pragma unroll
      for (int column = 0; column < kHalves * kQuad; ++column) {
        const auto right = b[column / kQuad].template at<Value>(column % kQuad, k);
        if constexpr (is_integer(kSpec.a.type)) sums[column] = add(sums[column], left * right);
        else sums[column] = fma(left, right, sums[column]);
      }
    }
  }

  const StridedParams& params_;
  const typename A::Element* a_;  // at this thread's next step
  const typename B::Element* b_;
  int32_t k_left_;
  uint32_t rows_;  // from the tile's corner to the output's edge
  uint32_t columns_;
};

}  // namespace tgemm
