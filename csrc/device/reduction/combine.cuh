// Adds a token's weighted rows in the order of its pairs, so that the bits do not depend on who adds, or when.
#pragma once

#include "device/epilogue/convert.cuh"
#include "device/scheduler/groups.h"

namespace tgemm {

template <class Real>
TGEMM_DEVICE Real pair_weight(const Combine& combine, uint32_t pair) {
  const auto as = [&]<Type kType>() {
    return decode<kType, Real>(static_cast<const Bits<kType>*>(combine.weights)[pair]);
  };
  switch (combine.weight_type) {
    case Type::f32: return as.template operator()<Type::f32>();
    case Type::bf16: return as.template operator()<Type::bf16>();
    case Type::f16: return as.template operator()<Type::f16>();
    default: return as.template operator()<Type::f64>();
  }
}

// kCount columns of one token, which must be aligned to their size.
template <Type kType, int kCount>
TGEMM_DEVICE void combine_columns(const Combine& combine, uint32_t token, uint32_t column) {
  using Real = Number<kType>;
  using Elements = Vector<Bits<kType>, kCount>;
  using Words = Unsigned<sizeof(Elements)>;
  constexpr uint32_t kAtOnce = 8;
  const uint32_t top_k = combine.top_k.value;
  const auto at = [&](uint32_t row) { return (uint64_t{row} * combine.columns + column) / kCount; };
  Real sums[kCount]{};
#pragma unroll 1
  for (uint32_t first = 0; first < top_k; first += kAtOnce) {
    Words rows[kAtOnce];
    Real weights[kAtOnce];
    bool counts[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      // The row of a pair without an expert exists, whatever it holds, so no load waits for the id.
      const uint32_t pair = token * top_k + min(first + i, top_k - 1);
      counts[i] = first + i < top_k && static_cast<uint64_t>(combine.ids[pair]) < combine.experts;
      weights[i] = pair_weight<Real>(combine, pair);
      rows[i] = static_cast<const Words*>(combine.rows)[at(combine.places == nullptr ? pair : combine.places[pair])];
    }
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce * kCount; ++i) {
      const uint32_t pair = i / kCount;
      const auto value = decode<kType, Real>(bit_cast<Elements>(rows[pair]).at[i % kCount]);
      if (counts[pair]) sums[i % kCount] = fma(weights[pair], value, sums[i % kCount]);
    }
  }
  Elements result;
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    result.at[i] = bit_cast<Vector<Bits<kType>, 2>>(convert_pair<kType>(sums[i], sums[i])).at[0];
  static_cast<Words*>(combine.out)[at(token)] = bit_cast<Words>(result);
}

}  // namespace tgemm
