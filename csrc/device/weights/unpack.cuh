// The first step of dequantising: from a row's stored bytes to one lane's codes, with no shuffled layout.
//
// Of the 32 bytes of K that an instruction takes from a row, lane c of a quad holds word c and word 4 + c. That is so
// for both operands of mma and for wgmma's register operand. Every lane of the quad reads the row's stored bytes, and
// picks its own with one prmt.
#pragma once

#include "core/spec.h"
#include "device/ptx/packed.cuh"

namespace tgemm {

using RowFragment = Vector<uint32_t, 2>;

constexpr uint32_t halves(uint32_t low, uint32_t high) { return low | high << 16; }
constexpr uint32_t both_halves(uint32_t bits) { return bits * 0x10001; }
constexpr uint32_t every_byte(uint32_t bits) { return bits * 0x01010101; }

// Four look-ups at once in a table of 16 bytes below 128, by the nibbles in the low half of `codes`. prmt reads 8
// entries, and gives 0 for a nibble whose top bit is set. The upper 8 entries count `upper_weight` times.
struct NibbleTable {
  uint64_t lower;
  uint64_t upper;
  uint32_t upper_weight = 1;
};

template <NibbleTable kTable>
class LookUp {
 public:
  TGEMM_DEVICE uint32_t operator()(uint32_t codes) const {
    return ptx::permute(lower_, kTable.lower >> 32, codes) +
           ptx::permute(upper_, kTable.upper >> 32, codes ^ 0x8888) * kTable.upper_weight;
  }

 private:
  // prmt takes one constant. ptxas would load a second one anew for each use, so it is hidden behind an unknown 0.
  uint32_t lower_ = static_cast<uint32_t>(kTable.lower) + threadIdx.y;
  uint32_t upper_ = static_cast<uint32_t>(kTable.upper) + threadIdx.y;
};

// To two codes a register, on the way to float16 or bfloat16. fp8 stays as it is stored. Any other code is already a
// number: the bfloat16 patterns 0 to 255 are n * 2^-133, and the float16 patterns from 0x6400 on are 1024 + n.
template <Type kStored, Type kHalf>
class PairUnpacker {
 public:
  // n = value * 2^-kUnit + kOffset, and the upper half holds it 2^kHighShift times.
  static constexpr bool kNibbles = is_integer(kStored) && bits_of(kStored) == 4;
  static constexpr int kUnit = kStored == Type::e2m1 ? -1 : 0;
  static constexpr int kOffset = kStored == Type::e2m1 ? 16 : is_signed_integer(kStored) << (bits_of(kStored) - 1);
  static constexpr int kHighShift = kNibbles ? 4 : 0;
  static constexpr uint32_t kOrigin = kHalf == Type::bf16 ? 0 : both_halves(0x6400);  // the pattern of n = 0

  using Stored = Vector<uint32_t, bits_of(kStored) / 2>;

  TGEMM_DEVICE PairUnpacker() {
    const uint32_t c = lane_index() % 4;
    if constexpr (kNibbles) selector_ = c * 0x1111;                             // byte c, everywhere
    else if constexpr (kStored == Type::e2m1) selector_ = c * 0x11 + 0x40;      // byte c of both words
    else if constexpr (kStored == Type::e4m3) selector_ = c * 0x2222 + 0x9180;  // bytes 2c and 2c + 1, sign-extended
    else selector_ = c * 0x2222 + 0x1100;                                       // the same two, each filling its half
  }

  TGEMM_DEVICE RowFragment operator()(const Stored& stored) const {
    if constexpr (kStored == Type::e2m1) {
      const uint32_t codes = e2m1_codes_(ptx::permute(stored.at[0], stored.at[1], selector_));
      constexpr uint32_t kOriginByte = kOrigin >> 8 & 0xFF;
      return {{ptx::permute(codes, kOriginByte, 0x4140), ptx::permute(codes, kOriginByte, 0x4342)}};
    } else {
      return {{pair(stored, 0), pair(stored, 1)}};
    }
  }

 private:
  TGEMM_DEVICE uint32_t pair(const Stored& stored, int i) const {
    if constexpr (kNibbles) {
      const uint32_t byte = ptx::permute(stored.at[i], 0, selector_);
      return ptx::and_xor(byte, 0x00F0000F, halves(kOffset, kOffset << 4) | kOrigin);
    } else {
      const uint32_t bytes = ptx::permute(stored.at[2 * i], stored.at[2 * i + 1], selector_);
      return is_fp8(kStored) ? bytes : ptx::and_xor(bytes, 0x00FF00FF, both_halves(kOffset) | kOrigin);
    }
  }

  uint32_t selector_;
  LookUp<NibbleTable{0x1C18161413121110, 0x04080A0C0D0E0F10}> e2m1_codes_;  // 16 + twice the value
};

// A pack of e4m7 is three vectors, laid out for the lanes (docs/operators.md). Lane c takes word c of each: the high
// nibbles of both instructions, and then the low bytes of each.
template <Type kHalf>
class PairUnpacker<Type::e4m7, kHalf> {
 public:
  struct Stored {
    uint32_t nibbles, bytes;
    bool is_second;  // of the pack's two instructions
  };

  // As bfloat16 whose top four exponent bits are 0.
  TGEMM_DEVICE RowFragment operator()(const Stored& stored) const {
    const uint32_t nibbles = stored.is_second ? stored.nibbles >> 4 | stored.nibbles << 28 : stored.nibbles;
    const uint32_t high = nibbles & every_byte(0x87);
    return {{ptx::permute(stored.bytes, high, 0x5140), ptx::permute(stored.bytes, high, 0x7362)}};
  }
};

// Where the low bytes of instruction `index` lie among a row's vectors of e4m7, and where their nibbles do.
constexpr int nibble_vector(int index) { return index / 2 * 3; }
constexpr int byte_vector(int index) { return nibble_vector(index) + 1 + index % 2; }

// From 4 bits to four codes in the low half of a register, on the way to fp8. They are prmt's selectors as they lie.
class QuadUnpacker {
 public:
  using Stored = Bytes16;

  TGEMM_DEVICE RowFragment operator()(const Stored& stored) const {
    return {{ptx::permute(stored.at[0], stored.at[1], selector_), ptx::permute(stored.at[2], stored.at[3], selector_)}};
  }

 private:
  uint32_t selector_ = lane_index() % 4 * 0x22 + 0x10;  // bytes 2c and 2c + 1
};

}  // namespace tgemm
