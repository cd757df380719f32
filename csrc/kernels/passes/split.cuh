// Writes float32 rows of any strides as bfloat16 terms, in whole runs that end in zeros. It can gather them too.
#pragma once

#include "device/layout/element.cuh"
#include "device/layout/terms.cuh"
#include "device/ptx/barrier.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

template <SplitSpec kSpec>
TGEMM_DEVICE void split(const SplitParams& params) {
  constexpr uint32_t kPairs = kSplitValues / 2;
  const uint32_t index = blockIdx.x * kSplitThreads + threadIdx.x;
  // Neighbouring runs go the way in which the source's elements lie closest.
  const auto [above, fast] = (kSpec.runs_across_rows ? params.rows : params.runs).divide(index / kSplitRunLanes);
  const auto [matrix, slow] = (kSpec.runs_across_rows ? params.runs : params.rows).divide(above);
  const uint32_t row = kSpec.runs_across_rows ? fast : slow;
  const uint32_t run = kSpec.runs_across_rows ? slow : fast;
  const uint32_t vector = index % kSplitRunLanes;
  const uint32_t column = run * kTermRun + vector * kSplitValues;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  const bool exists = index < params.threads;
  const uint32_t source_row = exists ? params.a_rows.source(row) : RowMap::kNone;
  Vector<float, kSplitValues> values{};
  if (source_row != RowMap::kNone) {
    const float* const source = Coord{params.batch.index(matrix), source_row, column}.in<const float>(params.source);
    if (params.in_vectors && column + kSplitValues <= params.columns) {
      values = *reinterpret_cast<const decltype(values)*>(source);
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kSplitValues; ++i) {
        if (column + i < params.columns) values.at[i] = source[i * params.source.column_stride];
      }
    }
  }

  TermRange range;
#pragma unroll
  for (const float value : values.at) range.add(value);
  const uint32_t lanes_outside = __ballot_sync(~0U, !range.holds_all());
  const bool is_outside = (lanes_outside >> (lane_index() - vector)) % (1U << kSplitRunLanes) != 0;

  Bytes16 terms[kTerms];
#pragma unroll
  for (uint32_t i = 0; i < kPairs; ++i) {
    const TermPair pair = is_outside ? TermPair::verbatim(values.at[i], values.at[kPairs + i])
                                     : TermPair::split(values.at[i], values.at[kPairs + i], range.rounding());
#pragma unroll
    for (int term = 0; term < kTerms; ++term) terms[term].at[i] = pair.words[term];
  }
  const HighTerms high(terms[kHigh]);
  const bool leans = high.leans();
  const bool is_wide = high.is_wide();
  if (vector == 0 && !is_outside) {
    const TermPair first{{terms[kHigh].at[0], terms[kMiddle].at[0], terms[kLow].at[0]}};
    const TermPair marked = first.marked((leans ? kLeans : 0) | (leans && is_wide ? kLeansAndIsWide : 0));
    terms[kMiddle].at[0] = marked.words[kMiddle];
    terms[kLow].at[0] = marked.words[kLow];
  }
  if (!exists) return;
  const uint32_t runs_before = (matrix * params.rows.value + row) * params.runs.value + run;
#pragma unroll
  for (int term = 0; term < kTerms; ++term)
    static_cast<Bytes16*>(params.target)[(runs_before * kTerms + term) * kSplitRunLanes + vector] = terms[term];
}

}  // namespace tgemm
