#pragma once

#include "abi/gemm.h"
#include "kernels/ptx/memory.cuh"
#include "kernels/tile/place.cuh"

namespace tgemm {

// Where one of kThreads finds its share of a tile's scales.
template <GemmSpec kSpec, int kThreads>
class ScaleSource {
 public:
  static constexpr int kRowLoads = ceil_div(kSpec.row_scales(), kThreads);
  static constexpr int kLoads = kRowLoads + ceil_div(kSpec.column_scales(), kThreads);

  TGEMM_DEVICE ScaleSource(const GemmParams& params, const Place& tile, int thread)
      : params_(params), tile_(tile), thread_(thread) {}

  // Calls visit(load, entry of the table, address, whether it exists). Columns past the edge repeat the last.
  template <class Visit>
  TGEMM_DEVICE void for_each(uint32_t block, Visit visit) const {
    const EpilogueParams& epilogue = params_.epilogue;
    const float* of_row = Place{tile_.batch, tile_.row + thread_, block}.in<const float>(epilogue.scale_a);
    const auto rows_left = static_cast<int>(epilogue.m - tile_.row) - thread_;
#pragma unroll
    for (int first = 0; first < kRows; first += kThreads, of_row += kThreads * epilogue.scale_a.row_stride) {
      if (first + kThreads <= kRows || first + thread_ < kRows)
        visit(first / kThreads, first + thread_, of_row, first < rows_left);
    }
#pragma unroll
    for (int first = 0; first < kSegments; first += kThreads) {
      const int in_tile = (first + thread_) * kSpec.block_scales.segment;
      const uint32_t column =
          min(tile_.column + in_tile % kOutColumns, epilogue.n - 1) + in_tile / kOutColumns * epilogue.n;
      const Place place{tile_.batch, block, params_.scale_b_columns.divide(column).quotient};
      if (first + kThreads <= kSegments || first + thread_ < kSegments)
        visit(kRowLoads + first / kThreads, kRows + first + thread_, place.in<const float>(epilogue.scale_b), true);
    }
  }

 private:
  static constexpr int kRows = kSpec.row_scales();
  static constexpr int kSegments = kSpec.column_scales();
  static constexpr int kOutColumns = kSpec.out_columns();

  const GemmParams& params_;
  Place tile_;
  int thread_;
};

// A tile's scales for one block of K, in shared memory. They travel through the pipeline with the operands, so the
// math never waits for them.
template <GemmSpec kSpec>
class ScaleTable {
 public:
  static constexpr int kSegment = kSpec.block_scales.segment;

  TGEMM_DEVICE explicit ScaleTable(int offset) : scales_(reinterpret_cast<float*>(shared_memory + offset)) {}

  template <bool kAsync, class Source>
  TGEMM_DEVICE void fill(const Source& source, uint32_t block) const {
    source.for_each(block, [&](int /*load*/, int entry, const float* scale, bool exists) {
      if constexpr (kAsync) ptx::copy_async<sizeof(float)>(shared_address(scales_ + entry), scale, exists);
      else set(entry, exists ? *scale : 0);
    });
  }

  TGEMM_DEVICE void set(int entry, float scale) const { scales_[entry] = scale; }

  TGEMM_DEVICE float of_row(int row) const { return kRows > 0 ? scales_[row] : 1; }

  // `column` counts through both halves of a gated tile.
  TGEMM_DEVICE float of_column(uint32_t column) const { return kSegments > 0 ? scales_[kRows + column / kSegment] : 1; }

 private:
  static constexpr int kRows = kSpec.row_scales();
  static constexpr int kSegments = kSpec.column_scales();
  float* scales_;
};

}  // namespace tgemm
