// The tensor memory accelerator: boxes of a five-dimensional tensor, between global and shared memory.
#pragma once

#include "device/prelude.cuh"
#include "kernels/sm90/spec.h"

namespace tgemm::ptx {

struct Box {
  uint32_t inner;
  uint32_t outer;
  BatchIndex batch;
};

#define TGEMM_BOX(box) \
  "r"((box).inner), "r"((box).outer), "r"((box).batch.at[0]), "r"((box).batch.at[1]), "r"((box).batch.at[2])

TGEMM_DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Not evict_normal: under that policy, reads of one line by many SMs at once are far slower (docs/architecture.md).
TGEMM_DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t policy = 0;
  if (evict_first) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(policy));
  }
  return policy;
}

TGEMM_DEVICE void tma_load(uint32_t target, const TensorMap& map, const Box& box, uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(target),
      "l"(&map), TGEMM_BOX(box), "r"(barrier), "l"(policy)
      : "memory");
}

// Delivers the box, and counts its bytes, at the same offsets in each CTA of the cluster that has a bit in `ranks`.
TGEMM_DEVICE void tma_multicast(uint32_t target, const TensorMap& map, const Box& box, uint32_t barrier, uint16_t ranks,
                                uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8, %9;" ::"r"(target),
      "l"(&map), TGEMM_BOX(box), "r"(barrier), "h"(ranks), "l"(policy)
      : "memory");
}

TGEMM_DEVICE void tma_store(const TensorMap& map, const Box& box, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4, %5}], [%6];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      TGEMM_BOX(box), "r"(source)
      : "memory");
}

#undef TGEMM_BOX

// Counts as a store for tma_store_wait.
TGEMM_DEVICE void tma_store_nothing() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest kInFlight stores of this thread have read their shared memory.
template <int kInFlight>
TGEMM_DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kInFlight) : "memory");
}

// Makes this thread's shared-memory writes visible to TMA.
TGEMM_DEVICE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tgemm::ptx
