// One warpgroup's product of 64 rows of a with a tile of b, both in shared memory.
#pragma once

#include "device/layout/element.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/sm90/spec.h"

namespace tgemm {

// An address in the CTA's shared memory, as descriptors count it.
struct TileAddress {
  uint32_t vectors;

  // In a cluster, the upper bits of an address name the CTA. The compiler cannot see through the shuffle, so it
  // keeps the result instead of working it out again between one k-tile's instructions and the next's.
  TGEMM_DEVICE static TileAddress at(uint32_t offset) {
    return {__shfl_sync(~0U, ((shared_address(shared_memory) & 0x3FFFF) + offset) / kVectorBytes, 0)};
  }

  TGEMM_DEVICE TileAddress after(uint32_t count, uint32_t bytes_each) const {
    return {vectors + count * (bytes_each / kVectorBytes)};
  }
};

// Describes a tile as TMA's swizzle of kRowBytes, 128 or 64, leaves it. Addresses and distances count 16 bytes.
template <Major kMajor, int kRowBytes = kSwizzleBytes>
struct Descriptor {
  static constexpr int kInstructions = kRowBytes / kWgmmaKBytes;

  // K-major: rows of K. MN-major: boxes of 64 values of K, each a row of 64 elements of M or N.
  static constexpr uint64_t kToNextBox = kMajor == Major::k ? 1 : mn_major_box(Type::f16) * kSwizzleBytes / 16;
  static constexpr uint64_t kToNextEightRows = 8 * kRowBytes / 16;
  static constexpr uint64_t kSwizzle = kRowBytes == kSwizzleBytes ? 1 : 2;
  static constexpr uint32_t kToNextInstruction = kMajor == Major::k ? 32 / 16 : 16 * kSwizzleBytes / 16;

  TGEMM_DEVICE static uint64_t of(TileAddress tile, int instruction) {
    const uint32_t low = tile.vectors + (kToNextBox << 16) + instruction * kToNextInstruction;
    return low | kToNextEightRows << 32 | kSwizzle << 62;
  }
};

// `Instruction` is the generated wrapper for this tile width and these types.
template <GemmSpec kSpec, class Instruction>
struct WgmmaAtom {
  using Accum = Number<accumulator_type(kSpec.a.type)>;
  static constexpr int kColumns = wgmma_columns(kSpec);
  static constexpr int kRegisters = kColumns / 2;
  using Fragment = Accum[kRegisters];

  // Starts `accumulators (+)= a @ b` over one k-tile.
  TGEMM_DEVICE static void start_k_tile(Fragment& accumulators, TileAddress a, TileAddress b, bool accumulate) {
    using A = Descriptor<kSpec.a.major>;
    using B = Descriptor<kSpec.b.major>;
#pragma unroll
    for (int i = 0; i < A::kInstructions; ++i)
      Instruction::start(accumulators, A::of(a, i), B::of(b, i), accumulate || i > 0);
  }
};

}  // namespace tgemm
