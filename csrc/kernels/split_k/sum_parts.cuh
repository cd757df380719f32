#pragma once

#include "kernels/epilogue/quad.cuh"

namespace tgemm {

// Adds `load(part, i)` into sums[i], in the order of the parts: every split mode gives the same bits. The loads of
// kPartsAtOnce parts are in flight together.
template <int kPartsAtOnce, class Sum, int kCount, class Load>
TGEMM_DEVICE void sum_parts(Vector<Sum, kQuad> (&sums)[kCount], uint32_t parts, Load load) {
#pragma unroll
  for (auto& sum : sums) sum = {};
#pragma unroll 1
  for (uint32_t first = 0; first < parts; first += kPartsAtOnce) {
    Vector<Sum, kQuad> loaded[kPartsAtOnce][kCount] = {};
#pragma unroll
    for (int part = 0; part < kPartsAtOnce; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + part < parts) loaded[part][i] = load(first + part, i);
      }
    }
#pragma unroll
    for (int part = 0; part < kPartsAtOnce; ++part) {
#pragma unroll
      for (int i = 0; i < kCount * kQuad; ++i) {
        Sum& sum = sums[i / kQuad].at[i % kQuad];
        sum = add(sum, loaded[part][i / kQuad].at[i % kQuad]);
      }
    }
  }
}

}  // namespace tgemm
