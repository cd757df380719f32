#pragma once

#include "kernels/atom/lane_maps.h"
#include "kernels/ptx/mma.cuh"

namespace tgemm {

// wmma cannot mix signed with unsigned bytes. An unsigned byte is u / 2 + u / 2 + u % 2, and those fit a signed one.
template <Type kA, Type kB>
struct WmmaAtom {
  using Lanes = OpaqueLanes;
  using Fragment = Vector<uint32_t, kA == Type::f16 ? 8 : 2>;
  static constexpr int kPasses = kA == kB ? 1 : 3;

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    constexpr int kStride = kLayout.pitch() / bytes_of(kA);
    Fragment fragment;
    ptx::wmma_load<kType, kIsB>(fragment.at, shared_address(shared_memory) + offset, kStride);
    return fragment;
  }

  template <class Sum>
  TGEMM_DEVICE static void multiply(Sum* sums, const Fragment& a, const Fragment& b, int pass) {
    ptx::wmma<kType>(sums, addend<kA>(a, pass).at, addend<kB>(b, pass).at);
  }

  template <class Sum>
  TGEMM_DEVICE static void store(const Sum* sums, Sum* target, int pitch) {
    ptx::wmma_store(sums, shared_address(target), pitch);
  }

 private:
  static constexpr Type kType = kA == kB ? kA : Type::i8;

  template <Type kOwn>
  TGEMM_DEVICE static Fragment addend(Fragment fragment, int pass) {
    if constexpr (kOwn != kType) {
#pragma unroll
      for (uint32_t& bytes : fragment.at) bytes = pass < 2 ? bytes >> 1 & 0x7F7F7F7FU : bytes & 0x01010101U;
    }
    return fragment;
  }
};

}  // namespace tgemm
