// A scale that is found from the values themselves: what `quantize` and `gemm_quant` share.
#pragma once

#include "kernels/epilogue/convert.cuh"

namespace tgemm {

// Magnitudes compare as their bits do, which puts NaN above infinity and keeps both visible.
TGEMM_DEVICE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

// Of each kLanes neighbouring lanes. The whole warp calls it.
template <int kLanes>
TGEMM_DEVICE uint32_t max_of_lanes(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value = max(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

#if __CUDA_ARCH__ >= 800
template <>
TGEMM_DEVICE uint32_t max_of_lanes<kWarpThreads>(uint32_t value) {
  return __reduce_max_sync(~0U, value);
}
#endif

template <Type kQuantized>
class DynamicScale {
 public:
  // Both sides of the division move by a power of two, so that neither the reciprocal nor the remainder leaves the
  // normal range.
  TGEMM_DEVICE explicit DynamicScale(uint32_t largest_magnitude)
      : scale_(scale_for(bit_cast<float>(largest_magnitude))),
        shift_(scale_ < 0x1p-40F  ? 0x1p64F
               : scale_ > 0x1p40F ? 0x1p-64F
                                  : 1),
        divisor_(scale_ * shift_),
        inverse_(1 / divisor_) {}

  TGEMM_DEVICE float value() const { return scale_; }

  TGEMM_DEVICE PairBits<kQuantized> quantize(float low, float high) const {
    return convert_pair<kQuantized>(quotient(low), quotient(high));
  }

 private:
  TGEMM_DEVICE static float scale_for(float largest) {
    const float ratio = largest / quantized_max(kQuantized);
    return ratio == 0 ? 1 : ratio;
  }

  // x / scale, correctly rounded, from the one reciprocal and a correction by the remainder.
  TGEMM_DEVICE float quotient(float x) const {
    x *= shift_;
    const float estimate = x * inverse_;
    return isinf(divisor_) ? estimate : fma(-fma(estimate, divisor_, -x), inverse_, estimate);
  }

  float scale_;
  float shift_;
  float divisor_;
  float inverse_;
};

}  // namespace tgemm
