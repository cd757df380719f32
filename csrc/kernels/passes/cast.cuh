// Copies 16-bit values of any strides into contiguous float32.
#pragma once

#include "device/layout/element.cuh"
#include "device/ptx/barrier.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <CastSpec kSpec>
TGEMM_DEVICE void cast(const CastParams& params) {
  const uint64_t index = static_cast<uint64_t>(blockIdx.x) * kCastThreads + threadIdx.x;
  const uint64_t line = index / params.columns;
  const Coord coord{params.batch.index(static_cast<uint32_t>(line / params.rows)),
                    static_cast<uint32_t>(line % params.rows), static_cast<uint32_t>(index % params.columns)};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= params.elements) return;
  params.target[index] = decode<kSpec.source, float>(*coord.in<const Bits<kSpec.source>>(params.source));
}

}  // namespace tgemm
