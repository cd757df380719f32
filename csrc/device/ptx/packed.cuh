// Arithmetic on the two halves or the four bytes of a register.
#pragma once

#include "device/prelude.cuh"

namespace tgemm::ptx {

// Byte i of the result is the one of `low` and `high` that nibble i of `selector` names, or that byte's sign, spread,
// if the nibble's top bit is set.
TGEMM_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// (bits & mask) ^ flip. Given two constants, the compiler would take two instructions.
TGEMM_DEVICE uint32_t and_xor(uint32_t bits, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

template <Type kHalf>
TGEMM_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kHalf == Type::f16) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// sm_80 has no multiplication of bfloat16 but this one, which adds -0.
template <Type kHalf>
TGEMM_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
  return fma<kHalf>(a, b, 0x80008000);
}

// All ones, which is NaN, in each half where |a| is b. Both count as float16.
TGEMM_DEVICE uint32_t magnitudes_equal(uint32_t a, uint32_t b) {
  asm("{ .reg .b32 magnitude; abs.f16x2 magnitude, %0; set.eq.u32.f16x2 %0, magnitude, %1; }" : "+r"(a) : "r"(b));
  return a;
}

// |a - b| of each unsigned byte.
TGEMM_DEVICE uint32_t byte_distances(uint32_t a, uint32_t b) {
  asm("vabsdiff4.u32.u32.u32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0));
  return a;
}

}  // namespace tgemm::ptx
