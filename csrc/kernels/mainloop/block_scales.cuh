#pragma once

#include "abi/gemm.h"
#include "kernels/ptx/memory.cuh"
#include "kernels/tile/place.cuh"

namespace tgemm {

// A tile's scales for one block of K, in shared memory. They travel through the pipeline with the operands, so the
// math never waits for them.
template <GemmSpec kSpec>
class ScaleTable {
 public:
  static constexpr int kSegment = kSpec.block_scales.segment;

  TGEMM_DEVICE explicit ScaleTable(int offset) : scales_(reinterpret_cast<float*>(shared_memory + offset)) {}

  // Rows and columns past the edge take the last one's scale.
  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const Place& tile, uint32_t block, int thread) const {
    const EpilogueParams& epilogue = params.epilogue;
    copy<kThreads, kAsync, kRows>(scales_, thread, [&](int row) {
      return Place{tile.batch, min(tile.row + row, epilogue.m - 1), block}.in<const float>(epilogue.scale_a);
    });
    copy<kThreads, kAsync, kSegments>(scales_ + kRows, thread, [&](int segment) {
      const uint32_t in_half = min(tile.column + segment * kSegment % kOutColumns, epilogue.n - 1);
      const uint32_t column = in_half + segment * kSegment / kOutColumns * epilogue.n;
      return Place{tile.batch, block, params.scale_b_columns.divide(column).quotient}.in<const float>(epilogue.scale_b);
    });
  }

  TGEMM_DEVICE float of_row(int row) const { return kRows > 0 ? scales_[row] : 1; }

  // `column` counts through both halves of a gated tile.
  TGEMM_DEVICE float of_column(uint32_t column) const { return kSegments > 0 ? scales_[kRows + column / kSegment] : 1; }

 private:
  static constexpr int kRows = kSpec.row_scales();
  static constexpr int kSegments = kSpec.column_scales();
  static constexpr int kOutColumns = kSpec.out_columns();

  template <int kThreads, bool kAsync, int kCount, class Source>
  TGEMM_DEVICE static void copy(float* target, int thread, Source source) {
#pragma unroll
    for (int first = 0; first < kCount; first += kThreads) {
      const int i = first + thread;
      if (first + kThreads > kCount && i >= kCount) return;
      if constexpr (kAsync) ptx::copy_async<sizeof(float)>(shared_address(target + i), source(i), true);
      else target[i] = *source(i);
    }
  }

  float* scales_;
};

}  // namespace tgemm
