// Row and column broadcasts: the scales, bias and zero points that an epilogue needs once a row or once a column.
#pragma once

#include "device/epilogue/spec.h"
#include "device/layout/element.cuh"
#include "device/scheduler/schedule.h"

namespace tgemm {

template <EpilogueSpec kSpec>
using Real = Select<kSpec.accumulator == Type::f64, double, float>;

// What the products add up in.
template <EpilogueSpec kSpec>
using Accum = Number<kSpec.accumulator>;

// What a scale or a bias is held in.
template <EpilogueSpec kSpec>
using Broadcast = Select<kSpec.exact, int32_t, Real<kSpec>>;

template <EpilogueSpec kSpec>
TGEMM_DEVICE Broadcast<kSpec> as_broadcast(const Factor& factor) {
  if constexpr (kSpec.exact) return factor.i32;
  else if constexpr (kSpec.accumulator == Type::f64) return factor.f64;
  else return factor.f32;
}

TGEMM_DEVICE OutCoord origin_of(const EpilogueParams& params, const WorkTile& work) {
  return {{params.batch.index(work.matrix), work.row, work.column}, work.row_end};
}

template <Type kType, class Value>
TGEMM_DEVICE Value load_at(const View& view, const Coord& coord) {
  return decode<kType, Value>(*coord.in<const Bits<kType>>(view));
}

// One value for the whole tensor is a row broadcast whose stride is 0.
template <EpilogueSpec kSpec>
struct RowBroadcasts {
  static constexpr int kCount = kSpec.row_broadcasts();

  Broadcast<kSpec> scale;  // alpha * scale_a
  Broadcast<kSpec> inverse_out_scale;
  int32_t zero_a;
  int32_t out_zero;

  // A row past the edge takes the last row's broadcasts, and is never stored.
  TGEMM_DEVICE static RowBroadcasts load(const EpilogueParams& params, const OutCoord& out) {
    using T = Broadcast<kSpec>;
    const Coord coord{out.batch, min(out.row, out.row_end - 1), 0};
    RowBroadcasts broadcasts{as_broadcast<kSpec>(params.alpha), 1, 0, 0};
    if constexpr (kSpec.scale_a != Type::none) broadcasts.scale *= load_at<kSpec.scale_a, T>(params.scale_a, coord);
    if constexpr (kSpec.has_row_out_scale()) {
      broadcasts.inverse_out_scale = 1 / load_at<kSpec.out_scale, T>(params.out_scale, coord);
    }
    if constexpr (kSpec.zero_a) broadcasts.zero_a = *coord.in<const int32_t>(params.zero_a);
    if constexpr (kSpec.out_zero) broadcasts.out_zero = *static_cast<const int32_t*>(params.out_zero.data);
    return broadcasts;
  }

  template <class Visit>
  TGEMM_DEVICE void for_each_used(Visit visit) {
    if constexpr (kSpec.has_row_scale()) visit(scale);
    if constexpr (kSpec.has_row_out_scale()) visit(inverse_out_scale);
    if constexpr (kSpec.zero_a) visit(zero_a);
    if constexpr (kSpec.out_zero) visit(out_zero);
  }
};

template <EpilogueSpec kSpec>
struct ColumnBroadcasts {
  static constexpr int kCount = kSpec.column_broadcasts();

  Broadcast<kSpec> scale;
  Broadcast<kSpec> bias;
  Broadcast<kSpec> inverse_out_scale;
  int32_t b_sum;

  // `half` is 1 for the up column of a gated output column.
  TGEMM_DEVICE static ColumnBroadcasts load(const EpilogueParams& params, const BatchIndex& batch, uint32_t column,
                                            int half) {
    using T = Broadcast<kSpec>;
    const Coord in_out{batch, 0, min(column, params.n - 1)};
    const Coord in_product{batch, 0, in_out.column + half * params.n};
    ColumnBroadcasts broadcasts{};
    broadcasts.scale = 1;
    if constexpr (kSpec.scale_b != Type::none) broadcasts.scale = load_at<kSpec.scale_b, T>(params.scale_b, in_product);
    if constexpr (kSpec.scale_b2 != Type::none)
      broadcasts.scale *= load_at<kSpec.scale_b2, T>(params.scale_b2, in_product);
    if constexpr (kSpec.has_bias()) broadcasts.bias = load_at<kSpec.bias, T>(params.bias, in_product);
    if constexpr (kSpec.has_column_out_scale()) {
      broadcasts.inverse_out_scale = 1 / load_at<kSpec.out_scale, T>(params.out_scale, in_out);
    }
    if constexpr (kSpec.zero_a) broadcasts.b_sum = *in_product.in<const int32_t>(params.b_sums);
    return broadcasts;
  }

  template <class Visit>
  TGEMM_DEVICE void for_each_used(Visit visit) {
    if constexpr (kSpec.has_column_scale()) visit(scale);
    if constexpr (kSpec.has_bias()) visit(bias);
    if constexpr (kSpec.has_column_out_scale()) visit(inverse_out_scale);
    if constexpr (kSpec.zero_a) visit(b_sum);
  }
};

// One tile's broadcasts in shared memory. They are fetched and decoded once, during the tile's math, so that the
// epilogue never waits for global memory and need not know their types and strides.
template <EpilogueSpec kSpec, int kRows, int kColumns>
class BroadcastTable {
 public:
  using Row = RowBroadcasts<kSpec>;
  using Column = ColumnBroadcasts<kSpec>;

  TGEMM_DEVICE explicit BroadcastTable(void* memory)
      : columns_(static_cast<Word*>(memory)), rows_(columns_ + kColumns * Column::kCount) {}

  template <int kThreads>
  TGEMM_DEVICE void fill(const EpilogueParams& params, const OutCoord& tile, int thread) const {
    put<kThreads, kColumns>(columns_, thread, [&](int i) {
      return Column::load(params, tile.batch, tile.column + i % kOutColumns, i / kOutColumns);
    });
    put<kThreads, kRows>(rows_, thread, [&](int i) { return Row::load(params, tile.moved(i, 0)); });
  }

  TGEMM_DEVICE Row row(int row) const { return get<Row>(rows_, row); }
  TGEMM_DEVICE Column column(int column, int half) const { return get<Column>(columns_, half * kOutColumns + column); }

 private:
  using Word = Unsigned<sizeof(Broadcast<kSpec>)>;
  static constexpr int kOutColumns = kColumns / kSpec.halves();

  template <int kThreads, int kEntries, class Load>
  TGEMM_DEVICE static void put(Word* table, int thread, Load load) {
    using Broadcasts = decltype(load(0));
    // Many broadcasts leave no registers for several entries' loads at once.
    constexpr int kTogether = Broadcasts::kCount <= 2 ? min(4, ceil_div(kEntries, kThreads)) : 1;
#pragma unroll 1
    for (int first = thread; first < kEntries; first += kTogether * kThreads) {
      Broadcasts broadcasts[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) broadcasts[i] = load(min(first + i * kThreads, kEntries - 1));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int entry = first + i * kThreads;
        Word* word = table + entry * Broadcasts::kCount;
        if (entry < kEntries)
          broadcasts[i].for_each_used([&]<class T>(T broadcast) { *reinterpret_cast<T*>(word++) = broadcast; });
      }
    }
  }

  template <class Broadcasts>
  TGEMM_DEVICE static Broadcasts get(const Word* table, int entry) {
    Broadcasts broadcasts{};
    const Word* word = table + entry * Broadcasts::kCount;
    broadcasts.for_each_used([&]<class T>(T& broadcast) { broadcast = *reinterpret_cast<const T*>(word++); });
    return broadcasts;
  }

  Word* columns_;
  Word* rows_;
};

}  // namespace tgemm
