// Copies an operand of any strides into aligned, K-major rows that end in zeros.
#pragma once

#include "device/layout/element.cuh"
#include "device/ptx/barrier.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <RepackSpec kSpec>
TGEMM_DEVICE void repack(const RepackJob& job, uint32_t cta) {
  using Element = Unsigned<kSpec.element_bytes>;
  constexpr uint32_t kCount = kSpec.thread_bytes() / kSpec.element_bytes;
  using Chunk = Vector<Element, kCount>;

  // Neighbouring lanes go the way in which the source's elements lie closest.
  const uint64_t index = static_cast<uint64_t>(cta) * kRepackThreads + threadIdx.x;
  const uint32_t fast_size = kSpec.lanes_across_rows ? job.rows : job.chunks;
  const uint32_t slow_size = kSpec.lanes_across_rows ? job.chunks : job.rows;
  const auto fast = static_cast<uint32_t>(index % fast_size);
  const auto slow = static_cast<uint32_t>(index / fast_size % slow_size);
  const uint64_t matrix = index / fast_size / slow_size;
  const uint32_t row = kSpec.lanes_across_rows ? fast : slow;
  const uint32_t chunk = kSpec.lanes_across_rows ? slow : fast;
  const uint32_t column = chunk * kCount;
  const Element* const source =
      static_cast<const Element*>(job.source.data) + column / kRunUnits * job.run_stride +
      job.source.offset(job.batch.index(static_cast<uint32_t>(matrix)), row, column % kRunUnits);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index >= job.threads) return;

  Chunk gathered{};
#pragma unroll
  for (uint32_t i = 0; i < kCount; ++i) {
    if (column + i < job.columns) gathered.at[i] = source[i * job.source.column_stride];
  }
  using Words = Vector<uint32_t, sizeof(Chunk) / 4>;
  static_cast<Words*>(job.target)[(matrix * job.rows + row) * job.chunks + chunk] = bit_cast<Words>(gathered);
}

template <RepackSpec kSpec>
TGEMM_DEVICE void repack(const RepackParams& params) {
  if (blockIdx.x < params.first_job_ctas) repack<kSpec>(params.jobs[0], blockIdx.x);
  else repack<kSpec>(params.jobs[1], blockIdx.x - params.first_job_ctas);
}

}  // namespace tgemm
