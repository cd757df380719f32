// The last step of dequantising: a group's scale, with which each value is rounded only once.
#pragma once

#include "device/weights/decode.cuh"

namespace tgemm {

// For pairs of float16 or bfloat16. Its results are too small by the power of two kUnbias, which the accumulators make
// up for. With a kScale of none it scales nothing.
template <OperandSpec kOperand, Type kScale>
class PairScaler {
  static constexpr Type kStored = kOperand.type;
  static constexpr Type kHalf = kOperand.mma_type;
  static constexpr Type kZero = kOperand.zero;
  static constexpr bool kBf16 = kHalf == Type::bf16;

  enum class Route : uint8_t {
    fused,       // the decoder's FMA scales too. That is exact only if the zero point is a power of two.
    multiply,    // by a scale that the type holds, if there is one
    two_terms,   // bfloat16 holds a float16 scale as the sum of two
    two_powers,  // float16 holds a bfloat16 scale once the decoder's FMA has taken over some of its exponent
    in_float32,
  };

  // Then the difference can have nine bits, so the zero point is subtracted here.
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

  using Decoder = PairDecoder<kStored, kHalf, kWideZero ? Type::none : kZero, kBias, kRoute == Route::fused>;

 public:
  static constexpr float kUnbias = kRoute == Route::in_float32 ? 1 : static_cast<float>(1UL << -kBias);
  static constexpr bool kHasRemainder = false;

  struct Group {
    Affine affine;
    uint32_t scale, rest;  // two halves each, or floats on the way through float32
  };

  TGEMM_DEVICE static Group group(uint32_t scale_bits, uint32_t zero_bits) {
    Group group{Decoder::affine(zero_bits)};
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
      group.affine = scaled(group.affine, splat(power));
      group.scale = splat(scale * bit_cast<float>(0x7F000000 - bit_cast<uint32_t>(power)));
    } else if constexpr (kScale != Type::none) {
      if constexpr (kScale == Type::e4m3) group.scale = splat(value_of(scale_bits));
      else group.scale = both_halves(kScale == Type::e8m0 ? scale_bits << 7 : scale_bits);
      if constexpr (kRoute == Route::fused) group.affine = scaled(group.affine, group.scale);
    }
    return group;
  }

  TGEMM_DEVICE static uint32_t values(uint32_t codes, const Group& group) {
    const uint32_t pair = Decoder::values(codes, group.affine);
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

 private:
  TGEMM_DEVICE static uint32_t splat(float value) { return pack_floats<kHalf>(value, value); }

  TGEMM_DEVICE static float value_of(uint32_t scale_bits) {
    if constexpr (kScale == Type::none) return 1;
    else return decode<kScale, float>(scale_bits);
  }

  TGEMM_DEVICE static Affine scaled(const Affine& affine, uint32_t by) {
    return {ptx::multiply<kHalf>(affine.factor, by), ptx::multiply<kHalf>(affine.addend, by)};
  }
};

// From MXFP4 to e5m2, with each group's power of two in the look-up table. The powers count from the largest in 128 of
// K, which is left to the promotion. One that is more than kBinades below that is raised to there.
class MxScaler {
 public:
  static constexpr int kBinades = 26;
  static constexpr float kUnbias = 0x1p-13F;  // the largest value, 6, becomes 49152
  static constexpr bool kHasRemainder = false;

  // As in a NibbleTable, with half of each negative value's pattern.
  struct Group {
    uint32_t positive[2], negative[2];
  };

  // What `group` takes for a scale.
  TGEMM_DEVICE static uint32_t relative(int scale_bits, int largest) {
    return max(scale_bits + (kBinades - largest), 0);
  }

  TGEMM_DEVICE static Group group(uint32_t relative, uint32_t /*zero_bits*/) {
    return {{0x0A080400 + relative * 0x04040400, 0x12100E0C + relative * 0x04040404},
            {0x45444240 + relative * 0x02020200, 0x49484746 + relative * 0x02020202}};
  }

  TGEMM_DEVICE static uint32_t values(uint32_t codes, const Group& group) {
    return ptx::permute(group.positive[0], group.positive[1], codes) +
           ptx::permute(group.negative[0], group.negative[1], codes ^ 0x8888) * 2;
  }
};

}  // namespace tgemm
