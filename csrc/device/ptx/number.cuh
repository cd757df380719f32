// Conversions and fast functions. Where two values are packed, `low` takes the low bits.
#pragma once

#include "device/prelude.cuh"

namespace tgemm::ptx {

TGEMM_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

TGEMM_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within two units in the last place, and without the subroutine that a correctly rounded division has.
TGEMM_DEVICE float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TGEMM_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

TGEMM_DEVICE float coarse_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A vector store wants its values in neighbouring registers, as a wide load or a wgmma leaves an FMA's other operand.
// Then the two share a register bank, which slows the FMA. Storing this copy lets ptxas put the sum elsewhere.
// It adds zero, because a move would be optimised away.
TGEMM_DEVICE float in_another_register(float sum) {
  asm("add.f32 %0, %0, 0f00000000;" : "+f"(sum));
  return sum;
}

// Has the value worked out here. The compiler would otherwise put that off until its use, and hold all its inputs.
template <class T>
TGEMM_DEVICE void settle(T& value) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+d"(value));
  else if constexpr (static_cast<T>(0.5) == 0) asm volatile("" : "+r"(value));
  else asm volatile("" : "+f"(value));
}

TGEMM_DEVICE float f16_to_float(uint16_t bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

TGEMM_DEVICE uint16_t e4m3_to_f16(uint16_t bits) {
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bits));
  return static_cast<uint16_t>(pair);
}

TGEMM_DEVICE int32_t saturate_to_int32(int64_t value) {
  int32_t narrow = 0;
  asm("cvt.sat.s32.s64 %0, %1;" : "=r"(narrow) : "l"(value));
  return narrow;
}

TGEMM_DEVICE uint16_t float_to_f16(float value) {
  uint16_t bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

TGEMM_DEVICE uint32_t round_to_tf32(uint32_t float_bits) {
  asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(float_bits));
  return float_bits;
}

TGEMM_DEVICE uint32_t pack_f16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TGEMM_DEVICE uint32_t pack_bf16(float low, float high) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

TGEMM_DEVICE uint16_t pack_e4m3(float low, float high) {
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

TGEMM_DEVICE uint16_t pack_e5m2(float low, float high) {
  uint16_t pair = 0;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

TGEMM_DEVICE uint16_t pack_saturated_i8(int32_t low, int32_t high) {
  uint32_t pair = 0;
  asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(high), "r"(low));
  return static_cast<uint16_t>(pair);
}

TGEMM_DEVICE uint16_t pack_saturated_u8(int32_t low, int32_t high) {
  uint32_t pair = 0;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(pair) : "r"(high), "r"(low));
  return static_cast<uint16_t>(pair);
}

}  // namespace tgemm::ptx
