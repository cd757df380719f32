#pragma once

#include "kernels/epilogue/terms.cuh"

namespace tgemm {

// One tile's terms in shared memory. They are fetched and decoded once, during the tile's math, so that the epilogue
// never waits for global memory and need not know their types and strides.
template <EpilogueSpec kSpec, int kRows, int kColumns>
class TermTable {
 public:
  using Row = RowTerms<kSpec>;
  using Column = ColumnTerms<kSpec>;

  TGEMM_DEVICE explicit TermTable(void* memory)
      : columns_(static_cast<uint32_t*>(memory)), rows_(columns_ + kColumns * Column::kCount) {}

  template <int kThreads>
  TGEMM_DEVICE void fill(const EpilogueParams& params, const Place& tile, int thread) const {
    put<kThreads, kColumns>(columns_, thread, [&](int i) {
      return Column::load(params, tile.batch, tile.column + i % kOutColumns, i / kOutColumns);
    });
    put<kThreads, kRows>(rows_, thread, [&](int i) { return Row::load(params, tile.batch, tile.row + i); });
  }

  TGEMM_DEVICE Row row(int row) const { return get<Row>(rows_, row); }
  TGEMM_DEVICE Column column(int column, int half) const { return get<Column>(columns_, half * kOutColumns + column); }

 private:
  static constexpr int kOutColumns = kColumns / kSpec.halves();

  template <int kThreads, int kEntries, class Load>
  TGEMM_DEVICE static void put(uint32_t* table, int thread, Load load) {
    using Terms = decltype(load(0));
    // Many terms leave no registers for several entries' loads at once.
    constexpr int kTogether = Terms::kCount <= 2 ? ceil_div(kEntries, kThreads) : 1;
#pragma unroll 1
    for (int first = thread; first < kEntries; first += kTogether * kThreads) {
      Terms terms[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) terms[i] = load(min(first + i * kThreads, kEntries - 1));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int entry = first + i * kThreads;
        uint32_t* word = table + entry * Terms::kCount;
        if (entry < kEntries) terms[i].for_each_used([&](auto term) { *word++ = bit_cast<uint32_t>(term); });
      }
    }
  }

  template <class Terms>
  TGEMM_DEVICE static Terms get(const uint32_t* table, int entry) {
    Terms terms{};
    const uint32_t* word = table + entry * Terms::kCount;
    terms.for_each_used([&]<class T>(T& term) { term = bit_cast<T>(*word++); });
    return terms;
  }

  uint32_t* columns_;
  uint32_t* rows_;
};

}  // namespace tgemm
