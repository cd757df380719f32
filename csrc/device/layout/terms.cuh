// A float32 value as the sum of three bfloat16 terms, which tensor cores multiply (docs/architecture.md).
//
// In memory, a run of kTermRun values of K is its high terms, then its middle ones, then its low ones. Word i of a
// vector has the terms of the values i and i + 4, which are those that a lane holds of a float32 weight.
#pragma once

#include "device/ptx/number.cuh"
#include "device/ptx/packed.cuh"

namespace tgemm {

enum Term : uint8_t { kHigh, kMiddle, kLow };

// Finds whether values can be multiplied as terms: no product of them underflows, and no sum overflows.
class TermRange {
 public:
  TGEMM_DEVICE void add(float value) {
    least_ = min(least_, 2 * bit_cast<uint32_t>(value) - 1);  // without the sign, and with zero as the largest
    most_negative_ = ptx::min_or_nan(most_negative_, -fabs(value));
    bits_ |= bit_cast<uint32_t>(value);
  }

  TGEMM_DEVICE bool holds_all() const { return least_ >= 2 * bit_cast<uint32_t>(kLeast) - 1 && most_negative_ > -kEnd; }

  // What is added to a value's bits before its high term is cut off. Rounding to nearest makes the products that are
  // left out four times smaller. But whole numbers stay exact only if no high term is larger than its value.
  TGEMM_DEVICE uint32_t rounding() const {
    constexpr uint32_t kOne = 0x3F800000;
    constexpr uint32_t kExactBinades = 24;
    constexpr uint32_t kOfSignAndExponent = 9;
    const uint32_t whole_bits = min((2 * bit_cast<uint32_t>(most_negative_) - 2 * kOne) >> 24, kExactBinades - 1);
    const bool has_fraction = bits_ << kOfSignAndExponent << whole_bits != 0;
    return has_fraction || least_ - (2 * kOne - 1) >= kExactBinades << 24 ? 0x8000 : 0;
  }

 private:
  static constexpr float kLeast = 0x1p-48F;
  static constexpr float kEnd = 0x1p48F;

  uint32_t least_ = ~0U;
  float most_negative_ = 0;
  uint32_t bits_ = 0;
};

// Two values, with one word for each term.
struct TermPair {
  static constexpr uint32_t kNaN = ~0U;

  uint32_t words[kTerms];

  TGEMM_DEVICE static TermPair split(float first, float second, uint32_t rounding) {
    const auto cut = [&](uint32_t added) {
      constexpr uint32_t kUpperHalves = 0x7632;
      return ptx::permute(bit_cast<uint32_t>(first) + added, bit_cast<uint32_t>(second) + added, kUpperHalves);
    };
    const uint32_t high = cut(rounding);
    first -= half_of(high, 0);
    second -= half_of(high, 1);
    const uint32_t middle = ptx::pack_bf16(first, second);
    first -= half_of(middle, 0);
    second -= half_of(middle, 1);
    return {{high, middle, cut(0)}};
  }

  // For a run with a value outside the TermRange. Its high terms are NaN, and the others keep the values' bits.
  TGEMM_DEVICE static TermPair verbatim(float first, float second) {
    return {{kNaN, bit_cast<uint32_t>(first), bit_cast<uint32_t>(second)}};
  }

  TGEMM_DEVICE float value(int index) const {
    const float sum = half_of(words[kLow], index) + half_of(words[kMiddle], index) + half_of(words[kHigh], index);
    return words[kHigh] == kNaN ? bit_cast<float>(words[kMiddle + index]) : sum;
  }

 private:
  TGEMM_DEVICE static float half_of(uint32_t word, int index) {
    return bit_cast<float>(index == 0 ? word << 16 : word & 0xFFFF0000);
  }
};

}  // namespace tgemm
