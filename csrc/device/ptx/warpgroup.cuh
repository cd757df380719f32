// Ordering of wgmma, and the register budget of a warpgroup. The instruction itself names every accumulator
// register, so kernels/sm90/source.cpp writes its wrapper for each shape.
#pragma once

#include "device/prelude.cuh"

namespace tgemm::ptx {

TGEMM_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

TGEMM_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kInFlight>
TGEMM_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// Keeps the compiler from moving a use of an accumulator above the wait that completes it.
TGEMM_DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
TGEMM_DEVICE void fence_operand(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// Makes the compiler finish computing a register operand before the wgmma_fence that precedes its use.
TGEMM_DEVICE void fence_operand(Bytes16& fragment) {
#pragma unroll
  for (uint32_t& value : fragment.at) asm volatile("" : "+r"(value)::"memory");
}

template <class T, int kCount>
TGEMM_DEVICE void fence_operand(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) fence_operand(value);
}

template <int kRegisters>
TGEMM_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TGEMM_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of the warp.
TGEMM_DEVICE bool elect_lane() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace tgemm::ptx
