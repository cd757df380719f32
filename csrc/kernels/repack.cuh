// Copies an operand of any strides into aligned, K-major rows that end in zeros.
#pragma once

#include "abi/passes.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/element.cuh"

namespace tgemm {

template <RepackSpec kSpec>
TGEMM_DEVICE void repack(const RepackParams& params) {
  using Element = Unsigned<kSpec.element_bytes>;
  constexpr uint32_t kCount = kSpec.thread_bytes() / kSpec.element_bytes;
  using Piece = Vector<Element, kCount>;

  // Neighbouring lanes go the way in which the source's elements lie closest.
  const uint64_t index = static_cast<uint64_t>(blockIdx.x) * kRepackThreads + threadIdx.x;
  const uint32_t fast_size = kSpec.lanes_across_rows ? params.rows : params.pieces;
  const uint32_t slow_size = kSpec.lanes_across_rows ? params.pieces : params.rows;
  const auto fast = static_cast<uint32_t>(index % fast_size);
  const auto slow = static_cast<uint32_t>(index / fast_size % slow_size);
  const uint64_t matrix = index / fast_size / slow_size;
  const uint32_t row = kSpec.lanes_across_rows ? fast : slow;
  const uint32_t piece = kSpec.lanes_across_rows ? slow : fast;
  const uint32_t column = piece * kCount;
  const Element* const source =
      static_cast<const Element*>(params.source.data) + column / kRunUnits * params.run_stride +
      params.source.offset(params.batch.index(static_cast<uint32_t>(matrix)), row, column % kRunUnits);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= params.threads) return;

  Piece gathered{};
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) {
    if (column + i < params.columns) gathered.at[i] = source[i * params.source.column_stride];
  }
  using Words = Vector<uint32_t, sizeof(Piece) / 4>;
  static_cast<Words*>(params.target)[(matrix * params.rows + row) * params.pieces + piece] = bit_cast<Words>(gathered);
}

}  // namespace tgemm
