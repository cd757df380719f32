// A float32 value as the sum of three bfloat16 terms, which tensor cores multiply (docs/architecture.md).
//
// In memory, a run of kTermRun values of K is its high terms, then its middle ones, then its low ones. Word i of a
// vector has the terms of the values i and i + 4, which are those that a lane holds of a float32 weight. The signs in
// the first word of the low terms are the run's marks.
#pragma once

#include "device/ptx/mma.cuh"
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

// Tensor cores cut off the products that lie far below the largest. Those losses add up to more than FMAs lose if both
// runs lean to one sign, and either is wide. Four neighbouring lanes hold a run's high terms, and the whole warp asks.
class HighTerms {
 public:
  TGEMM_DEVICE explicit HighTerms(const Bytes16& words) : words_(words) {}

  TGEMM_DEVICE bool leans() const {
    constexpr uint32_t kSigns = 0xFDB9;  // -1 or 0, in a byte for each value
    int negatives = 0;
#pragma unroll
    for (int i = 0; i < 4; i += 2)
      ptx::dp4a<Type::i8, Type::i8>(negatives, ptx::permute(words_.at[i], words_.at[i + 1], kSigns), ~0U);
    negatives = sum_of_run(negatives);
    return negatives <= kFew || negatives >= kTermRun - kFew;
  }

  // Several values, none of them zero, are below 2^-7 of the largest.
  TGEMM_DEVICE bool is_wide() const {
    constexpr int kSevenBinades = 7 << 7;
    int largest = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) largest = max(largest, magnitude(i));
    largest = max(largest, __shfl_xor_sync(~0U, largest, 1));
    largest = max(largest, __shfl_xor_sync(~0U, largest, 2));
    int small = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) small += magnitude(i) != 0 && magnitude(i) < largest - kSevenBinades ? 1 : 0;
    return sum_of_run(small) >= kFew;
  }

 private:
  static constexpr int kValues = 8;
  static constexpr int kFew = 6;

  TGEMM_DEVICE int magnitude(int i) const { return static_cast<int>(words_.at[i / 2] >> i % 2 * 16) & 0x7FFF; }

  TGEMM_DEVICE static int sum_of_run(int own) {
    own += __shfl_xor_sync(~0U, own, 1);
    return own + __shfl_xor_sync(~0U, own, 2);
  }

  Bytes16 words_;
};

enum RunMark : uint32_t { kLeans = 1U << 15, kLeansAndIsWide = 1U << 31 };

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

  // The same values, with `signs` as those of the low terms: each middle term is rounded up or down to make them so.
  TGEMM_DEVICE TermPair marked(uint32_t signs) const {
    float middle[2];
    float low[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float rest = half_of(words[kMiddle], i) + half_of(words[kLow], i);
      const bool away_from_zero = (rest < 0) != ((signs & (i == 0 ? kLeans : kLeansAndIsWide)) != 0);
      middle[i] = half_of(bit_cast<uint32_t>(rest) + (away_from_zero ? 0xFFFF : 0), 1);
      low[i] = fabs(rest - middle[i]);
    }
    return {{words[kHigh], ptx::pack_bf16(middle[0], middle[1]), ptx::pack_bf16(low[0], low[1]) | signs}};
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
