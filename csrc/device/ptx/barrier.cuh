// Synchronisation within a CTA, a cluster and a stream.
#pragma once

#include "device/prelude.cuh"

namespace tgemm::ptx {

TGEMM_DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

TGEMM_DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

TGEMM_DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` comes from cluster_address().
TGEMM_DEVICE void mbarrier_arrive_in_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

TGEMM_DEVICE void mbarrier_expect_bytes(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's copy_async calls so far have landed.
TGEMM_DEVICE void mbarrier_arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The same, for a thread whose plain stores must be seen too.
TGEMM_DEVICE void mbarrier_arrive_after_copies_and_stores(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
  mbarrier_arrive(barrier);
}

// Returns once the phase of this parity is complete. On a new barrier, parity 1 passes at once.
TGEMM_DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// __syncthreads for warps that reach it at different places in the code.
TGEMM_DEVICE void sync_cta() { asm volatile("barrier.sync 0;" ::: "memory"); }

template <int kBarrier, int kThreads>
TGEMM_DEVICE void sync_threads() {
  asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory");
}

TGEMM_DEVICE void sync_warpgroup(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kWarpgroupThreads) : "memory");
}

// One warpgroup waits until another has arrived.
TGEMM_DEVICE void sync_warpgroups(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * kWarpgroupThreads) : "memory");
}

TGEMM_DEVICE void arrive_for_warpgroup(uint32_t barrier) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * kWarpgroupThreads) : "memory");
}

// Also tells every thread whether any of them passed true.
template <int kBarrier, int kThreads>
TGEMM_DEVICE bool sync_threads_any(bool vote) {
  uint32_t any = 0;
  asm volatile(
      "{ .reg .pred vote, any; setp.ne.u32 vote, %1, 0;\n"
      "bar.red.or.pred any, %2, %3, vote; selp.u32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(static_cast<uint32_t>(vote)), "n"(kBarrier), "n"(kThreads)
      : "memory");
  return any != 0;
}

// Waits for the cluster's threads that have not exited. It orders no memory access.
TGEMM_DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// The same wait, after which each CTA sees what the others wrote to their own shared memory.
TGEMM_DEVICE void sync_cluster_shared_memory() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  // A full release would wait for a round trip to L2.
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster();
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// Programmatic dependent launch: a kernel starts early, and touches no global memory before this wait.
TGEMM_DEVICE void wait_for_previous_kernel() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

TGEMM_DEVICE void let_next_kernel_start() {
  if constexpr (kArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace tgemm::ptx
