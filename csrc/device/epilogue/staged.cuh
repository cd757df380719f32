// An Epilogue for accumulators of any layout. They pass through shared memory, a round of rows at a time, which turns
// them into the quads that the arithmetic and the reductions work on. The slices of a sliced tile are added there too.
#pragma once

#include "device/reduction/quads.cuh"

namespace tgemm {

// `store(first_row, rows)` writes this thread's accumulators of kRows rows from `first_row` on, kPitch apart, to its
// slice's part of `rows`.
template <GemmSpec kSpec, int kRows, int kPitch, class Store>
class StagedEpilogue {
 public:
  static constexpr int kStagedRows = kRows;
  static constexpr int kStagedPitch = kPitch;
  using Value = Accum<kSpec.epilogue>;

  TGEMM_DEVICE StagedEpilogue(void* staging, Store store) : rows_(static_cast<Value*>(staging)), store_(store) {}

  template <class Visit>
  TGEMM_DEVICE void stage(const OutTile<kSpec>& tile, Visit visit) const {
    constexpr uint32_t kTileRows = kSpec.tile.m;
#pragma unroll 1
    for (uint32_t first_row = 0; first_row < kTileRows; first_row += kRows) {
      if (first_row > 0 && !tile.origin.moved(first_row, 0).has_row()) break;
      sync_consumer<kSpec>();
      store_(first_row, rows_);
      sync_consumer<kSpec>();
      add_slices();
      visit(first_row, static_cast<const Value*>(rows_));
    }
  }

  TGEMM_DEVICE void finish(const OutTile<kSpec>& tile) const {
    stage(tile, [&](uint32_t first_row, const Value* /*rows*/) {
      finish_rows<kSpec, kRows>(tile, first_row, {}, [&](uint32_t /*split*/, uint32_t row, int half, uint32_t column) {
        return quad(row, half, column);
      });
    });
  }

  template <class Stride>
  TGEMM_DEVICE void write_partials(const OutTile<kSpec>& tile, const PartialTile<Value, Stride>& target) const {
    stage(tile, [&](uint32_t first_row, const Value* /*rows*/) {
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < kRows * kRowQuads; i += kThreads) {
        const uint32_t row = i / kRowQuads;
        const int half = i % kRowQuads * kQuad / kOutColumns;
        const uint32_t column = i * kQuad % kOutColumns;
        const OutCoord coord = tile.origin.moved(first_row + row, column);
        if (!coord.has_row() || coord.column >= tile.params.epilogue.n) continue;
        *reinterpret_cast<Sums*>(target.data + (first_row + row) * target.row_stride + half * target.half_stride +
                                 column) = quad(row, half, column);
      }
    });
  }

  TGEMM_DEVICE void write_for_reduce(const OutTile<kSpec>& tile) const {
    write_partials(tile, in_workspace(tile, tile.work.split));
  }

 private:
  using Sums = Quad<kSpec.epilogue>;
  static constexpr uint32_t kThreads = kSpec.tile.threads();
  static constexpr uint32_t kOutColumns = kSpec.out_columns();
  static constexpr uint32_t kRowQuads = kSpec.tile.n / kQuad;

  TGEMM_DEVICE Sums quad(uint32_t row, int half, uint32_t column) const {
    return *reinterpret_cast<const Sums*>(rows_ + row * kPitch + half * kOutColumns + column);
  }

  // The slices lie one after another, and the first ends up with the total.
  TGEMM_DEVICE void add_slices() const {
    constexpr int kSlices = kSpec.tile.slices;
    if constexpr (kSlices > 1) {
      constexpr uint32_t kSliceQuads = kRows * kPitch / kQuad;
      auto* const quads = reinterpret_cast<Sums*>(rows_);
#pragma unroll 1
      for (uint32_t i = threadIdx.x; i < kRows * kRowQuads; i += kThreads) {
        const uint32_t at = i / kRowQuads * (kPitch / kQuad) + i % kRowQuads;
        Sums total[1];
        sum_splits<kSlices>(total, kSlices, [&](uint32_t slice, int /*i*/) { return quads[slice * kSliceQuads + at]; });
        quads[at] = total[0];
      }
      sync_consumer<kSpec>();
    }
  }

  Value* rows_;
  Store store_;
};

}  // namespace tgemm
