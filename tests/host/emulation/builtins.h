// What NVRTC has built in, for a host compiler. It serves kernels without tensor cores, whose threads all meet the same
// shuffles and barriers in the same order.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call these by their global names

#include <cstdint>
#include <cstring>

namespace emulation {

// Runs `thread(params)` for each thread of each CTA.
void run_grid(unsigned ctas, unsigned threads, unsigned shared_bytes, void (*thread)(void*), void* params);

// Lets all other threads of the CTA come as far, and gives what the one `lanes` away passed.
uint64_t exchange(uint64_t bits, unsigned lanes);

struct Index {
  unsigned x;
};

}  // namespace emulation

extern emulation::Index threadIdx, blockIdx;

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __CUDA_ARCH__ 700
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes)
#define __launch_bounds__(...)

inline void __syncthreads() { emulation::exchange(0, 0); }

template <class T>
T __shfl_xor_sync(unsigned /*mask*/, T value, int lanes) {
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof(T));
  bits = emulation::exchange(bits, lanes);
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// Shared headers name these, and no emulated kernel calls them.
template <class T>
T __shfl_sync(unsigned mask, T value, int lane);
template <class T>
T __shfl_up_sync(unsigned mask, T value, int lanes);
uint64_t __cvta_generic_to_shared(const void* pointer);
int __float2int_rn(float value);
float __double2float_rz(double value);
// NOLINTEND(bugprone-reserved-identifier)

template <class T>
T rsqrt(T x);
template <class T>
T sinpi(T x);
template <class T>
T cospi(T x);

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

namespace tgemm::ptx {

inline float f16_to_float(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const int significand = (bits & 1023) + (exponent > 0 ? 1024 : 0);
  const float magnitude = exponent == 31 ? NAN : ldexpf(static_cast<float>(significand), max(exponent, 1) - 25);
  return bits >> 15 != 0 ? -magnitude : magnitude;
}

inline int32_t saturate_to_int32(int64_t value) {
  return static_cast<int32_t>(min<int64_t>(max<int64_t>(value, INT32_MIN), INT32_MAX));
}

template <class T>
void settle(T& value);
float exp2(float x);
float reciprocal(float x);
float divide(float a, float b);
float min_or_nan(float a, float b);
float coarse_tanh(float x);
uint16_t e4m3_to_f16(uint16_t bits);
uint16_t float_to_f16(float value);
uint32_t pack_f16(float low, float high);
uint32_t pack_bf16(float low, float high);
uint16_t pack_e4m3(float low, float high);
uint16_t pack_e5m2(float low, float high);
uint16_t pack_saturated_i8(int32_t low, int32_t high);
uint16_t pack_saturated_u8(int32_t low, int32_t high);

}  // namespace tgemm::ptx
