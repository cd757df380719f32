// Block scales on their way through the pipeline.
#pragma once

#include "core/spec.h"
#include "device/layout/element.cuh"
#include "device/ptx/memory.cuh"

namespace tgemm {

// A tile's scales for one block of K, in shared memory. They travel through the pipeline with the operands, so the
// math never waits for them.
template <GemmSpec kSpec>
class ScaleTable {
 public:
  static constexpr int kSegment = kSpec.block_scales.segment;
  static constexpr int kRows = kSpec.row_scales();
  static constexpr int kSegments = kSpec.column_scales();

  TGEMM_DEVICE explicit ScaleTable(int offset) : scales_(reinterpret_cast<float*>(shared_memory + offset)) {}

  // The entries are the rows, then the segments.
  template <bool kAsync>
  TGEMM_DEVICE void set(int entry, const float* scale, bool exists) const {
    if constexpr (kAsync) ptx::copy_async<sizeof(float)>(shared_address(scales_ + entry), scale, exists);
    else scales_[entry] = exists ? *scale : 0;
  }

  TGEMM_DEVICE float of_row(int row) const { return kRows > 0 ? scales_[row] : 1; }

  // `column` counts through both halves of a gated tile.
  TGEMM_DEVICE float of_column(uint32_t column) const { return kSegments > 0 ? scales_[kRows + column / kSegment] : 1; }

 private:
  float* scales_;
};

// One thread's pointers to its share of a tile's scales. They move to the next block of K by additions alone, because
// on Hopper the loader shares a warp scheduler with consumers, and each of its instructions holds one up.
template <GemmSpec kSpec, int kThreads>
class ScaleSource {
 public:
  // Columns past the edge repeat the last.
  TGEMM_DEVICE ScaleSource(const GemmParams& params, const OutCoord& tile, uint32_t block, int thread)
      : scale_a_(params.epilogue.views[kScaleA]),
        scale_b_(params.epilogue.views[kScaleB]),
        thread_(thread),
        rows_left_(static_cast<int>(tile.rows_left()) - thread),
        of_first_row_(Coord{tile.batch, kGathers ? 0 : tile.row + thread, block}.in<const float>(scale_a_)) {
#pragma unroll
    for (int first = 0; kGathers && first < Table::kRows; first += kThreads) {
      sources_[first / kThreads] =
          first < rows_left_ ? params.epilogue.a_rows.source(tile.row + thread + first) : RowMap::kNone;
    }
    constexpr int kOutColumns = kSpec.out_columns();
    constexpr Halving kHalving = kSpec.epilogue.halving();
    const uint32_t n = params.epilogue.n;
#pragma unroll
    for (int i = 0; i < kOwnSegments; ++i) {
      const int in_tile = (i * kThreads + thread) * Table::kSegment;
      const uint32_t column =
          product_column(kHalving, min(tile.column + in_tile % kOutColumns, n - 1), in_tile / kOutColumns, n);
      const Coord coord{tile.batch, block, params.scale_b_columns.divide(column).quotient};
      of_segments_[i] = coord.in<const float>(scale_b_) + to_half(kHalving, in_tile / kOutColumns, scale_b_);
    }
  }

  template <bool kAsync>
  TGEMM_DEVICE void copy_to(const ScaleTable<kSpec>& table) const {
    const float* of_row = of_first_row_;
#pragma unroll
    for (int first = 0; first < Table::kRows; first += kThreads, of_row += kThreads * scale_a_.row_stride) {
      if (!has_share(first, Table::kRows)) continue;
      if constexpr (kGathers) {
        const uint32_t source = sources_[first / kThreads];
        table.template set<kAsync>(first + thread_, of_first_row_ + source * scale_a_.row_stride,
                                   source != RowMap::kNone);
      } else {
        table.template set<kAsync>(first + thread_, of_row, first < rows_left_);
      }
    }
#pragma unroll
    for (int first = 0; first < Table::kSegments; first += kThreads) {
      if (has_share(first, Table::kSegments))
        table.template set<kAsync>(Table::kRows + first + thread_, of_segments_[first / kThreads], true);
    }
  }

  TGEMM_DEVICE void next_block() {
    of_first_row_ += scale_a_.column_stride;
#pragma unroll
    for (const float*& of_segment : of_segments_) of_segment += scale_b_.row_stride;
  }

 private:
  using Table = ScaleTable<kSpec>;
  static constexpr bool kGathers = kSpec.a.gathered;
  static constexpr int kOwnSegments = ceil_div(Table::kSegments, kThreads);

  TGEMM_DEVICE bool has_share(int first, int count) const {
    return first + kThreads <= count || first + thread_ < count;
  }

  const View& scale_a_;
  const View& scale_b_;
  int thread_;
  int rows_left_;
  const float* of_first_row_;
  uint32_t sources_[max(ceil_div(Table::kRows, kThreads), 1)];  // the rows of a, if they are gathered
  const float* of_segments_[max(kOwnSegments, 1)]{};
};

}  // namespace tgemm
