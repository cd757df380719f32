// Loads and stores that C++ cannot spell.
#pragma once

#include "device/prelude.cuh"

namespace tgemm::ptx {

// From global to shared memory, without passing through registers. Unless `valid`, it reads nothing and writes zeros.
template <int kBytes>
TGEMM_DEVICE void copy_async(uint32_t target, const void* source, bool valid) {
#define TGEMM_COPY(cache)                                                       \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %3, 0; cp.async." cache    \
               ".shared.global.L2::128B [%0], [%1], %2, skip; }" ::"r"(target), \
               "l"(source), "n"(kBytes), "r"(static_cast<uint32_t>(valid))      \
               : "memory")
  // Only whole vectors can bypass L1.
  if constexpr (kBytes == kVectorBytes) TGEMM_COPY("cg");
  else TGEMM_COPY("ca");
#undef TGEMM_COPY
}

// The same for the first `bytes` of kBytes, with zeros after them.
template <int kBytes>
TGEMM_DEVICE void copy_async_prefix(uint32_t target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(kBytes),
               "r"(bytes)
               : "memory");
}

TGEMM_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kInFlight commits.
template <int kInFlight>
TGEMM_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i+7 give the row addresses of matrix i.
template <bool kTranspose>
TGEMM_DEVICE Bytes16 ldmatrix(uint32_t row_address) {
  Bytes16 matrices;
#define TGEMM_LDMATRIX(transpose)                                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 {%0, %1, %2, %3}, [%4];"          \
               : "=r"(matrices.at[0]), "=r"(matrices.at[1]), "=r"(matrices.at[2]), "=r"(matrices.at[3]) \
               : "r"(row_address)                                                                       \
               : "memory")
  if constexpr (kTranspose) TGEMM_LDMATRIX(".trans");
  else TGEMM_LDMATRIX("");
#undef TGEMM_LDMATRIX
  return matrices;
}

// The reverse of ldmatrix.
template <bool kTranspose>
TGEMM_DEVICE void stmatrix(uint32_t row_address, uint32_t m0, uint32_t m1, uint32_t m2, uint32_t m3) {
#define TGEMM_STMATRIX(transpose)                                                                                  \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" transpose ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address), \
               "r"(m0), "r"(m1), "r"(m2), "r"(m3)                                                                  \
               : "memory")
  if constexpr (kTranspose) TGEMM_STMATRIX(".trans");
  else TGEMM_STMATRIX("");
#undef TGEMM_STMATRIX
}

// The same shared-memory offset in the cluster's CTA `rank`.
TGEMM_DEVICE uint32_t cluster_address(uint32_t address, uint32_t rank) {
  uint32_t mapped = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

TGEMM_DEVICE Bytes16 load_from_cluster(uint32_t address) {
  Bytes16 bytes;
  asm volatile("ld.shared::cluster.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.at[0]), "=r"(bytes.at[1]), "=r"(bytes.at[2]), "=r"(bytes.at[3])
               : "r"(address)
               : "memory");
  return bytes;
}

// What these two touch is the first that L2 evicts.
TGEMM_DEVICE Bytes16 load_streaming(const Bytes16* source) {
  Bytes16 bytes;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bytes.at[0]), "=r"(bytes.at[1]), "=r"(bytes.at[2]), "=r"(bytes.at[3])
               : "l"(source));
  return bytes;
}

TGEMM_DEVICE void store_streaming(void* target, const Vector<uint32_t, 2>& words) {
  asm volatile("st.global.cs.v2.b32 [%0], {%1, %2};" ::"l"(target), "r"(words.at[0]), "r"(words.at[1]) : "memory");
}

TGEMM_DEVICE void prefetch_to_l2(const void* pointer) { asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer)); }

}  // namespace tgemm::ptx
