// From an operand's stored bits to the registers of a matrix instruction, with no shuffled layout.
//
// Of the 32 bytes of K that an instruction takes from a row, lane c of a quad holds word c and word 4 + c. That is so
// for both operands of mma and for wgmma's register operand. Every lane of the quad reads the row's stored bytes, and
// picks its own with one prmt.
#pragma once

#include "core/spec.h"
#include "device/epilogue/convert.cuh"
#include "device/ptx/packed.cuh"

namespace tgemm {

using RowFragment = Vector<uint32_t, 2>;

// `whole` x 2^`exponent`, which must be exact and normal in this 16-bit type.
constexpr uint32_t half_bits(Type type, int whole, int exponent = 0) {
  if (whole == 0) return 0;
  const int fraction_bits = type == Type::f16 ? 10 : 7;
  uint32_t significand = whole < 0 ? -whole : whole;
  for (; significand < 1U << fraction_bits; significand *= 2) --exponent;
  const uint32_t field = exponent + fraction_bits + (type == Type::f16 ? 15 : 127);
  return (whole < 0 ? 0x8000 : 0) | field << fraction_bits | (significand - (1U << fraction_bits));
}

constexpr uint32_t halves(uint32_t low, uint32_t high) { return low | high << 16; }
constexpr uint32_t both_halves(uint32_t bits) { return bits * 0x10001; }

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

// To float16 or bfloat16. With kScaled it gives (value - zero) * scale, rounded once, and otherwise value - zero.
// All results are too small by the power of two kUnbias, which the accumulators make up for.
//
// A masked code is already a number: the bfloat16 patterns 0 to 255 are n * 2^-133, and the float16 patterns from
// 0x6400 on are 1024 + n. One FMA of two values at a time then subtracts the zero point, and often scales as well.
template <OperandSpec kOperand, bool kScaled>
class HalfDequantizer {
  static constexpr Type kStored = kOperand.type;
  static constexpr Type kHalf = kOperand.mma_type;
  static constexpr Type kScale = kScaled ? kOperand.scale : Type::none;
  static constexpr Type kZero = kOperand.zero;
  static constexpr bool kBf16 = kHalf == Type::bf16;

  // code = (value * 2^-kUnit + kOffset), and the upper half holds it 2^kHighShift times.
  static constexpr bool kNibbles = is_integer(kStored) && bits_of(kStored) == 4;
  static constexpr int kUnit = kStored == Type::e2m1 ? -1 : 0;
  static constexpr int kOffset = kStored == Type::e2m1 ? 16 : is_signed_integer(kStored) << (bits_of(kStored) - 1);
  static constexpr int kHighShift = kNibbles ? 4 : 0;

  enum class Route : uint8_t {
    fused,       // the first FMA scales too. That is exact only if the zero point is a power of two.
    multiply,    // by a scale that the type holds, if there is one
    two_terms,   // bfloat16 holds a float16 scale as the sum of two
    two_powers,  // float16 holds a bfloat16 scale once the first FMA has taken over some of its exponent
    in_float32,
  };

  // Then the difference can have nine bits.
  static constexpr bool kWideZero =
      kBf16 && ((kZero == Type::u8 && is_signed_integer(kStored)) || (kZero == Type::i8 && kStored == Type::u8));

  static constexpr Route route() {
    const bool held = kScale == kHalf || kScale == Type::e4m3 || (kScale == Type::e8m0 && kBf16);
    if (kWideZero || (kBf16 && kStored == Type::e5m2)) return Route::in_float32;
    if (held && kBf16 && kZero == Type::none && !is_fp8(kStored)) return Route::fused;
    if (held || kScale == Type::none) return Route::multiply;
    if (kScale == Type::f16 && bits_of(kStored) == 4) return Route::two_terms;
    return kBf16 || kScale == Type::f32 || is_fp8(kStored) ? Route::in_float32 : Route::two_powers;
  }

  static constexpr Route kRoute = route();

  // bfloat16 has no factor that lifts 2^-133 to 1, and a fused scale needs room beside it.
  static constexpr int kBias = !kBf16 || is_fp8(kStored) ? 0 : kRoute == Route::fused ? -32 : -6;

 public:
  static constexpr float kUnbias = kRoute == Route::in_float32 ? 1 : static_cast<float>(1UL << -kBias);
  static constexpr bool kHasRemainder = false;
  using Stored = Vector<uint32_t, bits_of(kStored) / 2>;

  struct Group {
    uint32_t factor, addend;
    uint32_t scale, rest;  // two halves each, or floats on the way through float32
  };

  TGEMM_DEVICE HalfDequantizer() {
    const uint32_t c = lane_index() % 4;
    if constexpr (kNibbles) selector_ = c * 0x1111;                             // byte c, everywhere
    else if constexpr (kStored == Type::e2m1) selector_ = c * 0x11 + 0x40;      // byte c of both words
    else if constexpr (kStored == Type::e4m3) selector_ = c * 0x2222 + 0x9180;  // bytes 2c and 2c + 1, sign-extended
    else selector_ = c * 0x2222 + 0x1100;                                       // the same two, each filling its half
  }

  TGEMM_DEVICE static Group group(uint32_t scale_bits, uint32_t zero_bits) {
    Group group{kFactor, addend_for(zero_bits)};
    if constexpr (kRoute == Route::in_float32) {
      constexpr auto kUnbiasCode = static_cast<float>(1 << -kBias);
      group.scale = bit_cast<uint32_t>(value_of(scale_bits) * kUnbiasCode);
      if constexpr (kWideZero) group.rest = bit_cast<uint32_t>(decode<kZero, float>(zero_bits) / kUnbiasCode);
    } else if constexpr (kRoute == Route::two_terms) {
      const float scale = value_of(scale_bits);
      const auto leading = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xFFFF0000);
      group.scale = splat(leading);
      group.rest = splat(scale - leading);
    } else if constexpr (kRoute == Route::two_powers) {
      const float scale = value_of(scale_bits);
      const float power = clamp(bit_cast<float>(bit_cast<uint32_t>(scale) & 0x7F800000), 0x1p-12F, 32.0F);
      group = scaled(group, splat(power));
      group.scale = splat(scale * bit_cast<float>(0x7F000000 - bit_cast<uint32_t>(power)));
    } else if constexpr (kScale != Type::none) {
      if constexpr (kScale == Type::e4m3) group.scale = splat(value_of(scale_bits));
      else group.scale = both_halves(kScale == Type::e8m0 ? scale_bits << 7 : scale_bits);
      if constexpr (kRoute == Route::fused) group = scaled(group, group.scale);
    }
    return group;
  }

  TGEMM_DEVICE RowFragment operator()(const Stored& stored, const Group& group) const {
    RowFragment values = unscaled(stored, group);
#pragma unroll
    for (uint32_t& pair : values.at) pair = with_scale(pair, group);
    return values;
  }

 private:
  static constexpr int kLift = kBf16 ? 133 + kBias + kUnit : kUnit;
  static constexpr uint32_t kFactor = halves(half_bits(kHalf, 1, kLift), half_bits(kHalf, 1, kLift - kHighShift));
  static constexpr uint32_t kOrigin = kBf16 ? 0 : both_halves(0x6400);  // the pattern of code 0

  TGEMM_DEVICE static uint32_t splat(float value) { return pack_floats<kHalf>(value, value); }

  TGEMM_DEVICE static float value_of(uint32_t scale_bits) {
    if constexpr (kScale == Type::none) return 1;
    else return decode<kScale, float>(scale_bits);
  }

  TGEMM_DEVICE static Group scaled(const Group& group, uint32_t by) {
    return {ptx::multiply<kHalf>(group.factor, by), ptx::multiply<kHalf>(group.addend, by)};
  }

  // What takes away the origin, the offset and the zero point. A zero point is read as a code too.
  TGEMM_DEVICE static uint32_t addend_for(uint32_t zero_bits) {
    constexpr bool kReads = kZero != Type::none && !kWideZero;
    constexpr int kZeroOffset = kReads && kZero == Type::i8 ? 128 : 0;
    constexpr int kRest = kZeroOffset - kOffset + (kReads && !kBf16 ? 1024 : 0);
    constexpr uint32_t kConstant =
        kBf16 ? both_halves(half_bits(kHalf, kRest, kBias + kUnit))
              : halves(half_bits(kHalf, kRest - 1024, kUnit), half_bits(kHalf, kRest - (1024 >> kHighShift), kUnit));
    constexpr uint32_t kMinusOne = both_halves(half_bits(kHalf, -1, kLift));
    // The FMA takes one constant, its factor. As in LookUp, an unknown 0 keeps the other in a register.
    if constexpr (!kReads) return kConstant + (kRoute == Route::fused ? 0 : threadIdx.y);
    else return ptx::fma<kHalf>(both_halves(zero_bits) ^ (both_halves(kZeroOffset) | kOrigin), kMinusOne, kConstant);
  }

  TGEMM_DEVICE RowFragment unscaled(const Stored& stored, const Group& group) const {
    RowFragment values;
    if constexpr (kStored == Type::e2m1) {
      const uint32_t codes = e2m1_codes_(ptx::permute(stored.at[0], stored.at[1], selector_));
      constexpr uint32_t kOriginByte = kOrigin >> 8 & 0xFF;
      values = {{ptx::permute(codes, kOriginByte, 0x4140), ptx::permute(codes, kOriginByte, 0x4342)}};
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t& pair = values.at[i];
      if constexpr (kNibbles) {
        pair =
            ptx::and_xor(ptx::permute(stored.at[i], 0, selector_), 0x00F0000F, halves(kOffset, kOffset << 4) | kOrigin);
      } else if constexpr (bits_of(kStored) == 8) {
        pair = ptx::permute(stored.at[2 * i], stored.at[2 * i + 1], selector_);
        pair = is_fp8(kStored) ? from_fp8(pair) : ptx::and_xor(pair, 0x00FF00FF, both_halves(kOffset) | kOrigin);
      }
      if constexpr (!is_fp8(kStored)) pair = ptx::fma<kHalf>(pair, group.factor, group.addend);
    }
    return values;
  }

  // e5m2 is the upper byte of a float16, and stays one. e4m3 moves into the type's fields, where it is too small by the
  // difference of the exponent biases and its NaN is a number.
  TGEMM_DEVICE static uint32_t from_fp8(uint32_t bytes) {
    if constexpr (kStored != Type::e4m3) {
      return bytes & 0xFF00FF00;
    } else {
      constexpr int kShift = kBf16 ? 4 : 7;
      constexpr uint32_t kNan = both_halves(0x7F << kShift);
      constexpr uint32_t kRebias = both_halves(half_bits(kHalf, 1, kBf16 ? 120 : 8));
      const uint32_t moved = bytes << kShift & (kNan | 0x80008000);
      return ptx::fma<kHalf>(moved, kRebias, ptx::magnitudes_equal(moved, kNan));
    }
  }

  TGEMM_DEVICE static uint32_t with_scale(uint32_t pair, const Group& group) {
    if constexpr (kRoute == Route::in_float32) {
      const auto widened = [&](uint32_t bits) {
        const float value = decode < kStored == Type::e5m2 ? Type::f16 : kHalf, float > (bits);
        return (kWideZero ? value - bit_cast<float>(group.rest) : value) * bit_cast<float>(group.scale);
      };
      return pack_floats<kHalf>(widened(pair & 0xFFFF), widened(pair >> 16));
    } else if constexpr (kRoute == Route::two_terms) {
      return ptx::fma<kHalf>(pair, group.scale, ptx::multiply<kHalf>(pair, group.rest));
    } else if constexpr (kRoute == Route::fused || kScale == Type::none) {
      return pair;
    } else {
      return ptx::multiply<kHalf>(pair, group.scale);
    }
  }

  uint32_t selector_;
  LookUp<NibbleTable{0x1C18161413121110, 0x04080A0C0D0E0F10}> e2m1_codes_;  // 16 + twice the value
};

// From 4 bits to e4m3, exactly, so never with a scale. A register is four neighbouring values, which are prmt's four
// selectors as they lie.
//
// e4m3 holds the integers up to 16 alone. So only the low nibble of a zero point is subtracted here, and a second
// instruction multiplies by the remainder.
template <OperandSpec kOperand>
class Fp8Dequantizer {
 public:
  static constexpr bool kHasRemainder = kOperand.zero != Type::none;
  static constexpr float kUnbias = kHasRemainder ? 512 : 1;  // the patterns 0 to 16 are n * 2^-9
  using Stored = Bytes16;

  struct Group {
    uint32_t low_nibbles;
    uint32_t remainder;
  };

  TGEMM_DEVICE static Group group(uint32_t /*scale_bits*/, uint32_t zero_bits) {
    if constexpr (!kHasRemainder) {
      return {};
    } else {
      const int zero = decode<kOperand.zero, int>(zero_bits) + (kOperand.type == Type::i4 ? 8 : 0);
      const float remainder = static_cast<float>(-(zero & ~15)) / kUnbias;
      return {(zero & 15) * kEveryByte, both_halves(pack_floats<Type::e4m3>(remainder, remainder))};
    }
  }

  TGEMM_DEVICE RowFragment operator()(const Stored& stored, const Group& group) const {
    return {{convert(ptx::permute(stored.at[0], stored.at[1], selector_), group),
             convert(ptx::permute(stored.at[2], stored.at[3], selector_), group)}};
  }

 private:
  static constexpr uint32_t kEveryByte = 0x01010101;
  static constexpr uint32_t kSigns = 0x80 * kEveryByte;

  // A negative value's pattern is even, so the table holds half of it.
  static constexpr NibbleTable table() {
    constexpr uint64_t kZeroToSeven = 0x4E4C4A4844403800;
    if (kHasRemainder) return {0x0706050403020100, 0x0F0E0D0C0B0A0908};
    if (kOperand.type == Type::i4) return {kZeroToSeven, 0x5C60626465666768, 2};
    if (kOperand.type == Type::u4) return {kZeroToSeven, 0x5756555453525150};
    return {0x4C4844403C383000, 0x666462605E5C5840, 2};
  }

  TGEMM_DEVICE uint32_t convert(uint32_t codes, const Group& group) const {
    if constexpr (kHasRemainder) {
      const uint32_t values = look_up_(kOperand.type == Type::i4 ? codes ^ 0x8888 : codes);
      return ptx::byte_distances(values, group.low_nibbles) | (~((values | kSigns) - group.low_nibbles) & kSigns);
    } else {
      return look_up_(codes);
    }
  }

  LookUp<table()> look_up_;
  uint32_t selector_ = lane_index() % 4 * 0x22 + 0x10;  // bytes 2c and 2c + 1
};

template <OperandSpec kOperand, bool kScaled>
using Dequantizer = Select<is_fp8(kOperand.mma_type), Fp8Dequantizer<kOperand>, HalfDequantizer<kOperand, kScaled>>;

}  // namespace tgemm
