// The second step of dequantising: from codes to their values, less the zero point, exactly.
#pragma once

#include "device/epilogue/convert.cuh"
#include "device/weights/unpack.cuh"

namespace tgemm {

// `whole` x 2^`exponent`, which must be exact and normal in this 16-bit type.
constexpr uint32_t half_bits(Type type, int whole, int exponent = 0) {
  if (whole == 0) return 0;
  const int fraction_bits = type == Type::f16 ? 10 : 7;
  uint32_t significand = whole < 0 ? -whole : whole;
  for (; significand < 1U << fraction_bits; significand *= 2) --exponent;
  const uint32_t field = exponent + fraction_bits + (type == Type::f16 ? 15 : 127);
  return (whole < 0 ? 0x8000 : 0) | field << fraction_bits | (significand - (1U << fraction_bits));
}

// One FMA takes two codes to their values.
struct Affine {
  uint32_t factor, addend;
};

// To float16 or bfloat16, times 2^kBias. With kWillScale, the caller multiplies the Affine by a scale.
template <Type kStored, Type kHalf, Type kZero, int kBias, bool kWillScale>
class PairDecoder {
 public:
  TGEMM_DEVICE static Affine affine(uint32_t zero_bits) { return {kFactor, addend_for(zero_bits)}; }

  TGEMM_DEVICE static uint32_t values(uint32_t codes, const Affine& affine) {
    if constexpr (is_fp8(kStored)) return from_fp8(codes);
    else return ptx::fma<kHalf>(codes, affine.factor, affine.addend);
  }

 private:
  using Codes = PairUnpacker<kStored, kHalf>;
  static constexpr bool kBf16 = kHalf == Type::bf16;
  static constexpr int kUnit = Codes::kUnit;
  static constexpr int kLift = kBf16 ? 133 + kBias + kUnit : kUnit;
  static constexpr uint32_t kFactor =
      halves(half_bits(kHalf, 1, kLift), half_bits(kHalf, 1, kLift - Codes::kHighShift));

  // What takes away the origin, the offset and the zero point. A zero point is read as a code too.
  TGEMM_DEVICE static uint32_t addend_for(uint32_t zero_bits) {
    constexpr bool kReads = kZero != Type::none;
    constexpr int kZeroOffset = kZero == Type::i8 ? 128 : 0;
    constexpr int kRest = kZeroOffset - Codes::kOffset + (kReads && !kBf16 ? 1024 : 0);
    constexpr uint32_t kConstant = kBf16 ? both_halves(half_bits(kHalf, kRest, kBias + kUnit))
                                         : halves(half_bits(kHalf, kRest - 1024, kUnit),
                                                  half_bits(kHalf, kRest - (1024 >> Codes::kHighShift), kUnit));
    constexpr uint32_t kMinusOne = both_halves(half_bits(kHalf, -1, kLift));
    constexpr uint32_t kZeroFlip = both_halves(kZeroOffset) | Codes::kOrigin;
    // The FMA takes one constant, its factor. As in LookUp, an unknown 0 keeps the other in a register.
    if constexpr (!kReads) return kConstant + (kWillScale ? 0 : threadIdx.y);
    else return ptx::fma<kHalf>(both_halves(zero_bits) ^ kZeroFlip, kMinusOne, kConstant);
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
};

// e4m7 has float16's exponent bias, and either type holds it exactly. It has no groups.
template <Type kHalf>
struct Fp12Decoder {
  static constexpr float kUnbias = 1;
  static constexpr bool kHasRemainder = false;
  struct Group {};

  TGEMM_DEVICE static Group group(uint32_t /*scale_bits*/, uint32_t /*zero_bits*/) { return {}; }

  TGEMM_DEVICE static uint32_t values(uint32_t codes, const Group& /*group*/) {
    if constexpr (kHalf == Type::bf16) return ptx::multiply<kHalf>(codes, both_halves(half_bits(kHalf, 1, 127 - 15)));
    else return codes * 8 - (codes & 0x80008000) * 7;  // all but the signs move up by three bits
  }
};

// From 4 bits to e4m3, which holds the integers up to 16 alone. So only the low nibble of a zero point is subtracted
// here, and a second instruction multiplies by the remainder.
template <Type kStored, Type kZero>
class QuadDecoder {
 public:
  static constexpr bool kHasRemainder = kZero != Type::none;
  static constexpr float kUnbias = kHasRemainder ? 512 : 1;  // the patterns 0 to 16 are n * 2^-9

  struct Group {
    uint32_t low_nibbles;
    uint32_t remainder;
  };

  TGEMM_DEVICE static Group group(uint32_t /*scale_bits*/, uint32_t zero_bits) {
    if constexpr (!kHasRemainder) {
      return {};
    } else {
      const int zero = decode<kZero, int>(zero_bits) + (kStored == Type::i4 ? 8 : 0);
      const float remainder = static_cast<float>(-(zero & ~15)) / kUnbias;
      return {every_byte(zero & 15), both_halves(pack_floats<Type::e4m3>(remainder, remainder))};
    }
  }

  TGEMM_DEVICE uint32_t values(uint32_t codes, const Group& group) const {
    if constexpr (kHasRemainder) {
      constexpr uint32_t kSigns = every_byte(0x80);
      const uint32_t values = look_up_(kStored == Type::i4 ? codes ^ 0x8888 : codes);
      return ptx::byte_distances(values, group.low_nibbles) | (~((values | kSigns) - group.low_nibbles) & kSigns);
    } else {
      return look_up_(codes);
    }
  }

 private:
  // A negative value's pattern is even, so the table holds half of it.
  static constexpr NibbleTable table() {
    constexpr uint64_t kZeroToSeven = 0x4E4C4A4844403800;
    if (kHasRemainder) return {0x0706050403020100, 0x0F0E0D0C0B0A0908};
    if (kStored == Type::i4) return {kZeroToSeven, 0x5C60626465666768, 2};
    if (kStored == Type::u4) return {kZeroToSeven, 0x5756555453525150};
    return {0x4C4844403C383000, 0x666462605E5C5840, 2};
  }

  LookUp<table()> look_up_;
};

}  // namespace tgemm
