#pragma once

#include "abi/gemm.h"
#include "kernels/split_k/sum_parts.cuh"

namespace tgemm {

// Sliced-K: the warps of a block split each stage's K. `sums` holds kRows of each slice, one slice after another,
// and the first ends up with the total.
template <GemmSpec kSpec, int kRows, int kPitch>
TGEMM_DEVICE void add_slices(Sum<kSpec.epilogue>* sums) {
  constexpr int kSlices = kSpec.tile.slices;
  if constexpr (kSlices > 1) {
    constexpr uint32_t kQuads = kRows * kPitch / kQuad;
    constexpr uint32_t kRowQuads = kSpec.tile.n / kQuad;
    constexpr uint32_t kThreads = kSpec.tile.team_threads();
    auto* const quads = reinterpret_cast<Quad<kSpec.epilogue>*>(sums);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < kRows * kRowQuads; i += kThreads) {
      const uint32_t quad = i / kRowQuads * (kPitch / kQuad) + i % kRowQuads;
      Quad<kSpec.epilogue> total[1];
      sum_parts<kSlices>(total, kSlices, [&](uint32_t slice, int /*i*/) { return quads[slice * kQuads + quad]; });
      quads[quad] = total[0];
    }
    __syncthreads();
  }
}

}  // namespace tgemm
