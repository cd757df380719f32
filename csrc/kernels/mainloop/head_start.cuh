#pragma once

#include "abi/sm90.h"
#include "kernels/ptx/memory.cuh"

namespace tgemm {

// Keeps device memory busy while barriers are set up and tensor maps are fetched. L2 is coherent, so this need not
// wait for the kernel before, and is shared, so a block need not ask for its own tiles.
TGEMM_DEVICE void prefetch_heads(const Sm90Params& params) {
  // Warps 2 and 3, and 6 and 7, have no other work yet.
  constexpr uint32_t kThreads = kWarpgroupThreads / 2;
  const uint32_t warpgroup = threadIdx.x / kWarpgroupThreads;
  const uint32_t thread = threadIdx.x % kWarpgroupThreads - kThreads;
  if (warpgroup >= 2 || thread >= kThreads) return;
  const Head& head = params.heads[warpgroup];
#pragma unroll 1
  for (uint32_t i = blockIdx.x * kThreads + thread; i < head.pieces; i += gridDim.x * kThreads) {
    const auto [lines, piece] = head.line_pieces.divide(i);
    const auto [group, line] = head.group_lines.divide(lines);
    ptx::prefetch_to_l2(head.data + group * head.group_stride + line * head.line_stride + piece * kStepBytes);
  }
}

}  // namespace tgemm
