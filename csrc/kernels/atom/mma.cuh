// sm70, sm75 and sm80: 16 x 16 sums from mma instructions.
#pragma once

#include "kernels/atom/lane_maps.h"
#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/number.cuh"

namespace tgemm {

struct VoltaAtom {
  using Lanes = VoltaLanes;
  using Fragment = Bytes16;
  static constexpr int kPasses = 2;

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    return *reinterpret_cast<const Fragment*>(shared_memory + offset);
  }

  TGEMM_DEVICE static void multiply(float* sums, const Fragment& a, const Fragment& b, int pass) {
    ptx::mma_four_8x8(sums, a.at + 2 * pass, b.at + 2 * pass);
  }
};

// Turing's instructions take half as much of K as Ampere's, and its integer ones half as many rows.
template <Type kA, Type kB, bool kTuring>
struct MmaAtom {
  using Lanes = MmaLanes;
  using Fragment = Bytes16;
  static constexpr int kPasses = kTuring ? 2 : 1;

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    Fragment fragment = ptx::ldmatrix<kLayout.major == Major::mn>(shared_address(shared_memory) + offset);
    if constexpr (kA == Type::f32) {
#pragma unroll
      for (uint32_t& bits : fragment.at) bits = ptx::round_to_tf32(bits);
    }
    return fragment;
  }

  template <class Sum>
  TGEMM_DEVICE static void multiply(Sum* sums, const Fragment& a, const Fragment& b, int pass) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      Sum* const upper = sums + fragment_register(group, 0, 0);
      if constexpr (!kTuring) {
        ptx::mma_16x8<kA, kB>(upper, a.at, b.at + 2 * group);
      } else if constexpr (kA == Type::f16) {
        ptx::mma_16x8_f16(upper, a.at + 2 * pass, b.at[2 * group + pass]);
      } else {
        ptx::mma_8x8<kA, kB>(upper, a.at[2 * pass], b.at[2 * group + pass]);
        ptx::mma_8x8<kA, kB>(sums + fragment_register(group, 1, 0), a.at[2 * pass + 1], b.at[2 * group + pass]);
      }
    }
  }
};

struct DoubleMmaAtom {
  using Lanes = DoubleMmaLanes;
  using Fragment = Vector<double, 2>;
  static constexpr int kPasses = 1;

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    constexpr int kBelow = kLayout.offset({8, 0});
    const auto at = [](int byte) { return *reinterpret_cast<const double*>(shared_memory + byte); };
    return {{at(offset), at(offset + kBelow)}};
  }

  TGEMM_DEVICE static void multiply(double* sums, const Fragment& a, const Fragment& b, int /*pass*/) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      // Hopper runs the smaller instruction at half speed.
      if constexpr (kArchitecture >= 90) {
        ptx::mma_16x8_f64(sums + fragment_register(group, 0, 0), a.at, b.at[group]);
      } else {
        ptx::mma_8x8_f64(sums + fragment_register(group, 0, 0), a.at[0], b.at[group]);
        ptx::mma_8x8_f64(sums + fragment_register(group, 1, 0), a.at[1], b.at[group]);
      }
    }
  }
};

}  // namespace tgemm
