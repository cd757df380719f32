// What device code would otherwise take from the standard library.
#pragma once

#include "core/types.h"

#define TGEMM_DEVICE __device__ __forceinline__

// Lets a kernel take the address of its argument without copying it.
#if __CUDA_ARCH__ >= 700
#define TGEMM_ARGUMENT const __grid_constant__
#else
#define TGEMM_ARGUMENT const
#endif

namespace tgemm {

constexpr int kArchitecture = __CUDA_ARCH__ / 10;
constexpr int kNvrtcVersion = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__;

extern __shared__ __align__(1024) uint8_t shared_memory[];

template <bool kFirst, class First, class Second>
struct Selection {
  using type = First;
};

template <class First, class Second>
struct Selection<false, First, Second> {
  using type = Second;
};

template <bool kFirst, class First, class Second>
using Select = typename Selection<kFirst, First, Second>::type;

template <class To, class From>
TGEMM_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Aligned so that it moves in accesses of up to 16 bytes.
template <class T, int kCount>
struct alignas(min<int>(sizeof(T) * kCount, kVectorBytes)) Vector {
  T at[kCount];
};

using Bytes16 = Vector<uint32_t, 4>;

template <class T, int kRows, int kColumns>
TGEMM_DEVICE void clear(T (&values)[kRows][kColumns]) {
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i) values[i / kColumns][i % kColumns] = 0;
}

TGEMM_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpThreads); }

// The shuffle tells the compiler that the value is the same across the warp.
TGEMM_DEVICE int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / kWarpThreads), 0); }

// Joins each lane's value with those of all lanes below it. The whole warp calls it.
template <class Join>
TGEMM_DEVICE uint32_t inclusive_scan(uint32_t value, Join join) {
#pragma unroll
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const uint32_t below = __shfl_up_sync(~0U, value, distance);
    if (lane_index() >= distance) value = join(value, below);
  }
  return value;
}

TGEMM_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace tgemm
