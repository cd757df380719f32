// Row and column broadcasts: the values that an epilogue needs once a row or once a column.
#pragma once

#include "device/epilogue/program.cuh"
#include "device/scheduler/schedule.h"

namespace tgemm {

TGEMM_DEVICE OutCoord origin_of(const EpilogueParams& params, const WorkTile& work) {
  return {{params.batch.index(work.matrix), work.row, work.column}, work.row_end};
}

// A row or column past the edge takes the last one's, and is never stored. One value for a whole tensor is a row
// broadcast whose stride is 0.
template <EpilogueSpec kSpec>
TGEMM_DEVICE auto load_row(const EpilogueParams& params, const OutCoord& out) {
  return Program<kSpec>::Row::load(params, {out.batch, min(out.row, out.row_end - 1), 0});
}

template <EpilogueSpec kSpec>
TGEMM_DEVICE auto load_column(const EpilogueParams& params, const BatchIndex& batch, uint32_t column) {
  return Program<kSpec>::Column::load(params, {batch, 0, min(column, params.n - 1)});
}

// One tile's broadcasts in shared memory. They are fetched and decoded once, during the tile's math, so that the
// epilogue never waits for global memory and need not know their types and strides.
template <EpilogueSpec kSpec, int kRows, int kOutColumns>
class BroadcastTable {
 public:
  using Row = typename Program<kSpec>::Row;
  using Column = typename Program<kSpec>::Column;
  static_assert(Row::kWords == kSpec.needs.row_words && Column::kWords == kSpec.needs.column_words);

  // NOLINTNEXTLINE(readability-non-const-parameter): it is written through the casts
  TGEMM_DEVICE explicit BroadcastTable(uint8_t* memory)
      : columns_(reinterpret_cast<Column*>(memory)),
        rows_(reinterpret_cast<Row*>(memory + kOutColumns * Column::kWords * sizeof(Accum<kSpec>))) {}

  template <int kThreads>
  TGEMM_DEVICE void fill(const EpilogueParams& params, const OutCoord& tile, int thread) const {
    put<kThreads, kOutColumns>(columns_, thread,
                               [&](int i) { return load_column<kSpec>(params, tile.batch, tile.column + i); });
    put<kThreads, kRows>(rows_, thread, [&](int i) { return load_row<kSpec>(params, tile.moved(i, 0)); });
  }

  TGEMM_DEVICE Row row(int row) const { return Row::kWords > 0 ? rows_[row] : Row{}; }
  TGEMM_DEVICE Column column(int column) const { return Column::kWords > 0 ? columns_[column] : Column{}; }

 private:
  template <int kThreads, int kEntries, class Broadcasts, class Load>
  TGEMM_DEVICE static void put(Broadcasts* table, int thread, Load load) {
    if constexpr (Broadcasts::kWords > 0) {
      // Many broadcasts leave no registers for several entries' loads at once.
      constexpr int kTogether = Broadcasts::kWords <= 2 ? min(4, ceil_div(kEntries, kThreads)) : 1;
#pragma unroll 1
      for (int first = thread; first < kEntries; first += kTogether * kThreads) {
        Broadcasts broadcasts[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) broadcasts[i] = load(min(first + i * kThreads, kEntries - 1));
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          if (first + i * kThreads < kEntries) table[first + i * kThreads] = broadcasts[i];
        }
      }
    }
  }

  Column* columns_;
  Row* rows_;
};

}  // namespace tgemm
