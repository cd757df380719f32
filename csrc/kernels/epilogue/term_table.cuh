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
      : columns_(static_cast<Word*>(memory)), rows_(columns_ + kColumns * Column::kCount) {}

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
  using Word = Unsigned<sizeof(Term<kSpec>)>;
  static constexpr int kOutColumns = kColumns / kSpec.halves();

  template <int kThreads, int kEntries, class Load>
  TGEMM_DEVICE static void put(Word* table, int thread, Load load) {
    using Terms = decltype(load(0));
    // Many terms leave no registers for several entries' loads at once.
    constexpr int kTogether = Terms::kCount <= 2 ? lesser(4, ceil_div(kEntries, kThreads)) : 1;
#pragma unroll 1
    for (int first = thread; first < kEntries; first += kTogether * kThreads) {
      Terms terms[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) terms[i] = load(min(first + i * kThreads, kEntries - 1));
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int entry = first + i * kThreads;
        Word* word = table + entry * Terms::kCount;
        if (entry < kEntries) terms[i].for_each_used([&]<class T>(T term) { *reinterpret_cast<T*>(word++) = term; });
      }
    }
  }

  template <class Terms>
  TGEMM_DEVICE static Terms get(const Word* table, int entry) {
    Terms terms{};
    const Word* word = table + entry * Terms::kCount;
    terms.for_each_used([&]<class T>(T& term) { term = *reinterpret_cast<const T*>(word++); });
    return terms;
  }

  Word* columns_;
  Word* rows_;
};

}  // namespace tgemm
