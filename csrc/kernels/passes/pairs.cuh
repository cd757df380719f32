// The passes around a layer of experts: its (token, expert) pairs into the experts' order, and their results back into
// a row for each token.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/reduction/combine.cuh"
#include "kernels/passes/spec.h"

namespace tgemm {

// Replaces each of `count` values by the sum of those before it.
TGEMM_DEVICE void exclusive_scan(uint32_t* values, uint32_t count) {
  __shared__ uint32_t of_warp[kOrderThreads / kWarpThreads];
  const auto across_warp = [](uint32_t value) {
    return inclusive_scan(value, [](uint32_t a, uint32_t b) { return a + b; });
  };
  const uint32_t share = ceil_div(count, kOrderThreads);
  const uint32_t first = min(threadIdx.x * share, count);
  const uint32_t end = min(first + share, count);
  uint32_t own = 0;
  for (uint32_t i = first; i < end; ++i) own += values[i];
  const uint32_t in_warp = across_warp(own);
  if (lane_index() == kWarpThreads - 1) of_warp[threadIdx.x / kWarpThreads] = in_warp;
  __syncthreads();
  const uint32_t total = of_warp[lane_index()];
  uint32_t before = __shfl_sync(~0U, across_warp(total) - total, threadIdx.x / kWarpThreads) + in_warp - own;
  for (uint32_t i = first; i < end; ++i) {
    const uint32_t value = values[i];
    values[i] = before;
    before += value;
  }
  __syncthreads();
}

// A counting sort, in which a CTA takes a chunk of pairs. Several chunks first count theirs, in a launch of its own.
// Pairs without an expert come last. The order inside an expert's rows varies, and no result depends on it.
template <OrderSpec kSpec>
TGEMM_DEVICE void order_pairs(const OrderParams& params) {
  __shared__ uint32_t starts[kMaxExperts + 1];
  __shared__ uint32_t in_earlier_chunks[kMaxExperts + 1];
  const uint32_t buckets = params.experts + 1;
  const auto for_each_bucket = [&](auto visit) {
    for (uint32_t bucket = threadIdx.x; bucket < buckets; bucket += kOrderThreads) visit(bucket);
  };
  const auto for_each_pair = [&](auto visit) {
#pragma unroll
    for (uint32_t i = 0; i < kOrderHeld; ++i) {
      const uint32_t pair = (blockIdx.x * kOrderHeld + i) * kOrderThreads + threadIdx.x;
      if (pair < params.pairs) visit(i, pair);
    }
  };
  for_each_bucket([&](uint32_t bucket) { starts[bucket] = in_earlier_chunks[bucket] = 0; });
  __syncthreads();
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();

  uint32_t bucket_of[kOrderHeld];
  uint32_t rank_of[kOrderHeld];
  for_each_pair([&](uint32_t i, uint32_t pair) { bucket_of[i] = min<uint64_t>(params.ids[pair], params.experts); });
  for_each_pair([&](uint32_t i, uint32_t /*pair*/) { rank_of[i] = atomicAdd(starts + bucket_of[i], 1); });
  __syncthreads();
  if constexpr (kSpec.only_counts) {
    for_each_bucket([&](uint32_t bucket) { params.counts[blockIdx.x * buckets + bucket] = starts[bucket]; });
  } else {
    if (gridDim.x > 1) {
      for (uint32_t i = threadIdx.x; i < gridDim.x * buckets; i += kOrderThreads) {
        const uint32_t chunk = i / buckets;
        if (chunk != blockIdx.x) atomicAdd(starts + i % buckets, params.counts[i]);
        if (chunk < blockIdx.x) atomicAdd(in_earlier_chunks + i % buckets, params.counts[i]);
      }
      __syncthreads();
    }
    exclusive_scan(starts, buckets);
    for_each_pair([&](uint32_t i, uint32_t pair) {
      const uint32_t place = starts[bucket_of[i]] + in_earlier_chunks[bucket_of[i]] + rank_of[i];
      params.places[pair] = static_cast<int32_t>(place);
      params.tokens[place] = static_cast<int32_t>(params.top_k.divide(pair).quotient);
    });
    if (blockIdx.x > 0) return;
    for_each_bucket([&](uint32_t bucket) {
      if (bucket > 0) params.ends[bucket - 1] = static_cast<int32_t>(starts[bucket]);
    });
    if (threadIdx.x < params.clear_count) params.to_clear[threadIdx.x] = 0;
  }
}

template <CombineSpec kSpec>
TGEMM_DEVICE void combine_pairs(const CombineParams& params) {
  const uint32_t index = blockIdx.x * kCombineThreads + threadIdx.x;
  const auto [token, run] = params.runs_per_row.divide(index);
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (index < params.runs) combine_columns<kSpec.type, kSpec.run>(params.combine, token, run * kSpec.run);
}

}  // namespace tgemm
