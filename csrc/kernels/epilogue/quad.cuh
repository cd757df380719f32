// The epilogue of sums that come from memory. There a thread can take four neighbouring columns, and neighbouring
// threads the next four, so nothing needs rearranging.
#pragma once

#include "kernels/epilogue/arithmetic.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
using Quad = Vector<Sum<kSpec>, kQuad>;

template <Type kOut>
TGEMM_DEVICE void store_quad(const EpilogueParams& params, const Place& place, const Vector<PairBits<kOut>, 2>& pairs) {
  constexpr uint32_t kColumnsPerUnit = bits_of(kOut) == 4 ? 2 : 1;
  constexpr int kUnits = kQuad / kColumnsPerUnit;
  using Units = Vector<Bits<kOut>, kUnits>;
  auto* const out = Place{place.batch, place.row, place.column / kColumnsPerUnit}.in<Bits<kOut>>(params.out);
  if (params.out_in_quads && place.column + kQuad <= params.n) {
    *reinterpret_cast<Vector<PairBits<kOut>, 2>*>(out) = pairs;
    return;
  }
  const auto units = bit_cast<Units>(pairs);
#pragma unroll
  for (uint32_t i = 0; i < kUnits; ++i) {
    if (place.column + i * kColumnsPerUnit < params.n) out[i * params.out.column_stride] = units.at[i];
  }
}

// `sums` has a quad for each half. `column_terms(i, half)` gives the terms of the quad's column i.
template <EpilogueSpec kSpec, class Columns>
TGEMM_DEVICE void finish_quad(const EpilogueParams& params, const Place& place, const Quad<kSpec>* sums,
                              const RowTerms<kSpec>& row_terms, Columns column_terms) {
  using Math = Arithmetic<kSpec>;
  Vector<PairBits<kSpec.out>, 2> pairs;
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    typename Math::Input inputs[2][Math::kHalves];
#pragma unroll
    for (int element = 0; element < 2; ++element) {
#pragma unroll
      for (int half = 0; half < Math::kHalves; ++half) {
        const int i = 2 * pair + element;
        auto& input = inputs[element][half];
        input.sum = sums[half].at[i];
        input.column = column_terms(i, half);
        if constexpr (kSpec.has_c()) {
          const uint32_t column = min(place.column + i, params.n - 1) + half * params.n;
          input.c = load_at<kSpec.c, Term<kSpec>>(params.c, {place.batch, place.row, column});
        }
      }
    }
    pairs.at[pair] = Math::pair(params, row_terms, place.column + 2 * pair, inputs);
  }
  store_quad<kSpec.out>(params, place, pairs);
}

}  // namespace tgemm
