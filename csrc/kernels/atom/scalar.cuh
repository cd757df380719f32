// simt and dp4a: each thread multiplies four words of a with four words of b.
#pragma once

#include "kernels/atom/lane_maps.h"
#include "kernels/ptx/mma.cuh"
#include "kernels/tile/element.cuh"

namespace tgemm {

template <Type kA, Type kB, bool kDp4a>
struct ScalarAtom {
  using Lanes = ScalarLanes;
  using Word = Unsigned<word_bytes(kA)>;
  using Fragment = Vector<Word, Lanes::kSide>;
  static constexpr int kPasses = kDp4a ? 1 : 8 * word_bytes(kA) / bits_of(kA);

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    return *reinterpret_cast<const Fragment*>(shared_memory + offset);
  }

  template <class Sum>
  TGEMM_DEVICE static void multiply(Sum* sums, const Fragment& a, const Fragment& b, int pass) {
#pragma unroll
    for (int row = 0; row < Lanes::kSide; ++row) {
#pragma unroll
      for (int i = 0; i < Lanes::kSide; ++i) {
        // Back and forth, so that each instruction shares an operand with the one before.
        const int column = row % 2 == 0 ? i : Lanes::kSide - 1 - i;
        multiply_words(sums[row * Lanes::kSide + column], a.at[row], b.at[column], pass);
      }
    }
  }

 private:
  template <class Sum>
  TGEMM_DEVICE static void multiply_words(Sum& sum, Word a, Word b, int pass) {
    if constexpr (kDp4a) ptx::dp4a<kA, kB>(sum, a, b);
    else if constexpr (is_integer(kA)) sum = add(sum, unpack<kA, Sum>(a, pass) * unpack<kB, Sum>(b, pass));
    else sum = fma(unpack<kA, Sum>(a, pass), unpack<kB, Sum>(b, pass), sum);
  }
};

}  // namespace tgemm
