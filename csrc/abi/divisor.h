#pragma once

#include "abi/types.h"

namespace tgemm {

struct Division {
  uint32_t quotient;
  uint32_t remainder;
};

// Divides numbers below 2^31 with one multiplication. A GPU has no integer divider, and a tile's coordinates take
// several divisions between one tile's math and the next.
struct Divisor {
  uint32_t value = 1;
  uint32_t multiplier = 1;
  uint32_t shift = 0;

  static constexpr Divisor of(int64_t divisor) {
    const auto value = static_cast<uint64_t>(divisor);
    uint32_t shift = 0;
    while ((1UL << shift) < value) ++shift;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>((((1UL << shift) - value) << 32) / value + 1), shift};
  }

  constexpr Division divide(uint32_t number) const {
    const auto high = static_cast<uint32_t>((static_cast<uint64_t>(number) * multiplier) >> 32);
    const uint32_t quotient = (high + number) >> shift;
    return {quotient, number - quotient * value};
  }
};

}  // namespace tgemm
