#pragma once

#include "abi/passes.h"
#include "kernels/epilogue/dynamic_scale.cuh"

namespace tgemm {

// A stretch of the input of `quantize`, and of its output, which a thread reads and writes a run at a time.
template <QuantizeSpec kSpec>
class Segment {
 public:
  using Element = Bits<kSpec.x>;
  using Run = Vector<uint32_t, kQuantizeRun * sizeof(Element) / 4>;

  TGEMM_DEVICE Segment(const QuantizeParams& params, int64_t index, int64_t length)
      : x_(static_cast<const Element*>(params.x) + index * params.segment_stride),
        q_(params.q + index * params.segment_length),
        element_stride_(params.element_stride),
        length_(length) {}

  TGEMM_DEVICE static uint32_t largest_of(const Run& run) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kQuantizeRun; ++i) largest = max(largest, magnitude_bits(value_of(run, i)));
    return largest;
  }

  // Zeros past the end.
  TGEMM_DEVICE Run load(int64_t at) const {
    if constexpr (kSpec.in_vectors) {
      return at < length_ ? *reinterpret_cast<const Run*>(x_ + at) : Run{};
    } else {
      Elements elements{};
#pragma unroll
      for (int i = 0; i < kQuantizeRun; ++i) {
        if (at + i < length_) elements.at[i] = x_[(at + i) * element_stride_];
      }
      return bit_cast<Run>(elements);
    }
  }

  TGEMM_DEVICE void store(int64_t at, const Run& run, const DynamicScale<kSpec.q>& scale) const {
    if (at >= length_) return;
    Vector<uint32_t, kQuantizeRun / 4> words{};
#pragma unroll
    for (int i = 0; i < kQuantizeRun; i += 2) {
      const uint32_t pair = scale.quantize(value_of(run, i), value_of(run, i + 1));
      words.at[i / 4] |= pair << i % 4 * 8;
    }
    if constexpr (kSpec.in_vectors) {
      *reinterpret_cast<decltype(words)*>(q_ + at) = words;
    } else {
#pragma unroll
      for (int i = 0; i < kQuantizeRun; ++i) {
        if (at + i < length_) q_[at + i] = static_cast<uint8_t>(words.at[i / 4] >> i % 4 * 8);
      }
    }
  }

 private:
  using Elements = Vector<Element, kQuantizeRun>;

  TGEMM_DEVICE static float value_of(const Run& run, int i) {
    return decode<kSpec.x, float>(bit_cast<Elements>(run).at[i]);
  }

  const Element* x_;
  uint8_t* q_;
  int64_t element_stride_;
  int64_t length_;
};

}  // namespace tgemm
