// The atoms: for each family, a warp's product of two fragments.
#pragma once

#include "device/layout/element.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/number.cuh"
#include "kernels/multistage/lane_maps.h"

namespace tgemm {

template <Type kA, Type kB, bool kDp4a>
struct ScalarAtom {
  using Lanes = ScalarLanes;
  using Word = Unsigned<word_bytes(kA)>;
  using Fragment = Vector<Word, Lanes::kSide>;
  static constexpr int kPasses = kDp4a ? 1 : 8 * word_bytes(kA) / bits_of(kA);

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    return *reinterpret_cast<const Fragment*>(shared_memory + offset);
  }

  template <class Accum, class BFragment>
  TGEMM_DEVICE static void multiply(Accum* accumulators, const Fragment& a, const BFragment& b, int pass) {
#pragma unroll
    for (int row = 0; row < Lanes::kSide; ++row) {
#pragma unroll
      for (int i = 0; i < Lanes::kSide; ++i) {
        // Back and forth, so that each instruction shares an operand with the one before.
        const int column = row % 2 == 0 ? i : Lanes::kSide - 1 - i;
        Accum& sum = accumulators[row * Lanes::kSide + column];
        if constexpr (kA != kB && kB == Type::f32)
          sum = fma(unpack<kA, float>(a.at[row], pass), b.at[pass][column], sum);
        else multiply_words(sum, a.at[row], b.at[column], pass);
      }
    }
  }

 private:
  template <class Accum>
  TGEMM_DEVICE static void multiply_words(Accum& sum, Word a, Word b, int pass) {
    if constexpr (kDp4a) ptx::dp4a<kA, kB>(sum, a, b);
    else if constexpr (is_integer(kA)) sum = add(sum, unpack<kA, Accum>(a, pass) * unpack<kB, Accum>(b, pass));
    else sum = fma(unpack<kA, Accum>(a, pass), unpack<kB, Accum>(b, pass), sum);
  }
};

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

  template <class Accum>
  TGEMM_DEVICE static void multiply(Accum* accumulators, const Fragment& a, const Fragment& b, int pass) {
    ptx::wmma<kType>(accumulators, addend<kA>(a, pass).at, addend<kB>(b, pass).at);
  }

  template <class Accum>
  TGEMM_DEVICE static void store(const Accum* accumulators, Accum* target, int pitch) {
    ptx::wmma_store(accumulators, shared_address(target), pitch);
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

struct VoltaAtom {
  using Lanes = VoltaLanes;
  using Fragment = Bytes16;
  static constexpr int kPasses = 2;

  template <StageLayout kLayout, bool kIsB>
  TGEMM_DEVICE static Fragment load(int offset) {
    return *reinterpret_cast<const Fragment*>(shared_memory + offset);
  }

  TGEMM_DEVICE static void multiply(float* accumulators, const Fragment& a, const Fragment& b, int pass) {
    ptx::mma_four_8x8(accumulators, a.at + 2 * pass, b.at + 2 * pass);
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
    if constexpr (kA == Type::tf32) {
#pragma unroll
      for (uint32_t& bits : fragment.at) bits = ptx::round_to_tf32(bits);
    }
    return fragment;
  }

  template <class Accum>
  TGEMM_DEVICE static void multiply(Accum* accumulators, const Fragment& a, const Fragment& b, int pass) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      Accum* const upper = accumulators + fragment_register(group, 0, 0);
      if constexpr (!kTuring) {
        ptx::mma_16x8<kA, kB>(upper, a.at, b.at + 2 * group);
      } else if constexpr (kA == Type::f16) {
        ptx::mma_16x8_f16(upper, a.at + 2 * pass, b.at[2 * group + pass]);
      } else {
        ptx::mma_8x8<kA, kB>(upper, a.at[2 * pass], b.at[2 * group + pass]);
        ptx::mma_8x8<kA, kB>(accumulators + fragment_register(group, 1, 0), a.at[2 * pass + 1], b.at[2 * group + pass]);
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

  TGEMM_DEVICE static void multiply(double* accumulators, const Fragment& a, const Fragment& b, int /*pass*/) {
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      // Hopper runs the smaller instruction at half speed.
      if constexpr (kArchitecture >= 90) {
        ptx::mma_16x8_f64(accumulators + fragment_register(group, 0, 0), a.at, b.at[group]);
      } else {
        ptx::mma_8x8_f64(accumulators + fragment_register(group, 0, 0), a.at[0], b.at[group]);
        ptx::mma_8x8_f64(accumulators + fragment_register(group, 1, 0), a.at[1], b.at[group]);
      }
    }
  }
};

// An atom has
//   Lanes, which says what each lane reads and which accumulators it holds;
//   load, which reads a fragment from shared memory;
//   multiply, which adds one of kPasses parts of the product.
template <Family kFamily, Type kA, Type kB>
constexpr auto atom_of() {
  if constexpr (is_scalar(kFamily)) return ScalarAtom<kA, kB, kFamily == Family::dp4a>();
  else if constexpr (kFamily == Family::wmma) return WmmaAtom<kA, kB>();
  else if constexpr (kFamily == Family::sm70) return VoltaAtom();
  else if constexpr (kA == Type::f64) return DoubleMmaAtom();
  else return MmaAtom<kA, kB, kFamily == Family::sm75>();
}

}  // namespace tgemm
