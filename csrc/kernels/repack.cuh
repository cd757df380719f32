// Copies an operand of any strides into aligned, K-major rows that end in zeros.
#pragma once

#include "abi/passes.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/element.cuh"

namespace tgemm {

template <RepackSpec kSpec>
TGEMM_DEVICE void repack(const RepackJob& job, uint32_t block) {
  using Element = Unsigned<kSpec.element_bytes>;
  constexpr uint32_t kCount = kSpec.thread_bytes() / kSpec.element_bytes;
  using Piece = Vector<Element, kCount>;

  // Neighbouring lanes go the way in which the source's elements lie closest.
  const uint64_t index = static_cast<uint64_t>(block) * kRepackThreads + threadIdx.x;
  const uint32_t fast_size = kSpec.lanes_across_rows ? job.rows : job.pieces;
  const uint32_t slow_size = kSpec.lanes_across_rows ? job.pieces : job.rows;
  const auto fast = static_cast<uint32_t>(index % fast_size);
  const auto slow = static_cast<uint32_t>(index / fast_size % slow_size);
  const uint64_t matrix = index / fast_size / slow_size;
  const uint32_t row = kSpec.lanes_across_rows ? fast : slow;
  const uint32_t piece = kSpec.lanes_across_rows ? slow : fast;
  const uint32_t column = piece * kCount;
  const Element* const source =
      static_cast<const Element*>(job.source.data) + column / kRunUnits * job.run_stride +
      job.source.offset(job.batch.index(static_cast<uint32_t>(matrix)), row, column % kRunUnits);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= job.threads) return;

  Piece gathered{};
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) {
    if (column + i < job.columns) gathered.at[i] = source[i * job.source.column_stride];
  }
  using Words = Vector<uint32_t, sizeof(Piece) / 4>;
  static_cast<Words*>(job.target)[(matrix * job.rows + row) * job.pieces + piece] = bit_cast<Words>(gathered);
}

template <RepackSpec kSpec>
TGEMM_DEVICE void repack(const RepackParams& params) {
  if (blockIdx.x < params.first_job_blocks) repack<kSpec>(params.jobs[0], blockIdx.x);
  else repack<kSpec>(params.jobs[1], blockIdx.x - params.first_job_blocks);
}

}  // namespace tgemm
