// x ~ q * scale. A block takes one segment of x and keeps it in registers between finding the scale and applying it.
#pragma once

#include "abi/passes.h"
#include "kernels/epilogue/convert.cuh"
#include "kernels/ptx/barrier.cuh"

namespace tgemm {

template <QuantizeSpec kSpec>
class Quantize {
 public:
  TGEMM_DEVICE static void run(const QuantizeParams& params) {
    const Quantize segment(params);
    const int64_t first = threadIdx.x * kQuantizeRun;
    const int64_t stride = blockDim.x * kQuantizeRun;
    const int64_t first_not_held = first + kQuantizeHeld * stride;
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();

    Run held[kQuantizeHeld];
#pragma unroll
    for (int i = 0; i < kQuantizeHeld; ++i) held[i] = segment.load(first + i * stride);

    uint32_t largest = 0;
    if constexpr (kSpec.pass == QuantizePass::tensor_apply) {
      largest = *params.tensor_max;
    } else {
#pragma unroll
      for (const Run& run : held) largest = max(largest, largest_of(run));
#pragma unroll 1
      for (int64_t at = first_not_held; at < segment.length_; at += stride) {
        largest = max(largest, largest_of(segment.load(at)));
      }
      largest = block_max(largest);
    }

    if constexpr (kSpec.pass == QuantizePass::tensor_max) {
      if (threadIdx.x == 0) atomicMax(params.tensor_max, largest);
    } else {
      const float ratio = bit_cast<float>(largest) / quantized_max(kSpec.q);
      const float scale = ratio == 0 ? 1 : ratio;
      if (threadIdx.x == 0 && (kSpec.pass == QuantizePass::row || blockIdx.x == 0)) params.scale[blockIdx.x] = scale;
      const Quotient quotient(scale);
#pragma unroll
      for (int i = 0; i < kQuantizeHeld; ++i) segment.store(first + i * stride, held[i], quotient);
#pragma unroll 1
      for (int64_t at = first_not_held; at < segment.length_; at += stride)
        segment.store(at, segment.load(at), quotient);
    }
  }

 private:
  using Element = Bits<kSpec.x>;
  using Run = Vector<uint32_t, kQuantizeRun * sizeof(Element) / 4>;
  using Elements = Vector<Element, kQuantizeRun>;

  // x / scale, correctly rounded, from one reciprocal for the whole segment and a correction by the remainder.
  class Quotient {
   public:
    // Both sides move by a power of two, so that neither the reciprocal nor the remainder leaves the normal range.
    TGEMM_DEVICE explicit Quotient(float scale)
        : shift_(scale < 0x1p-40F  ? 0x1p64F
                 : scale > 0x1p40F ? 0x1p-64F
                                   : 1),
          scale_(scale * shift_),
          inverse_(1 / scale_) {}

    TGEMM_DEVICE float operator()(float x) const {
      x *= shift_;
      const float estimate = x * inverse_;
      return isinf(scale_) ? estimate : fma(-fma(estimate, scale_, -x), inverse_, estimate);
    }

   private:
    float shift_;
    float scale_;
    float inverse_;
  };

  TGEMM_DEVICE explicit Quantize(const QuantizeParams& params)
      : x_(static_cast<const Element*>(params.x) + blockIdx.x * params.segment_stride),
        q_(params.q + blockIdx.x * params.segment_length),
        element_stride_(params.element_stride),
        length_(min(params.segment_length, params.elements - blockIdx.x * params.segment_length)) {}

  TGEMM_DEVICE static float value_of(const Run& run, int i) {
    return decode<kSpec.x, float>(bit_cast<Elements>(run).at[i]);
  }

  // Magnitudes compare as their bits do, which puts NaN above infinity and keeps both visible.
  TGEMM_DEVICE static uint32_t largest_of(const Run& run) {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kQuantizeRun; ++i) largest = max(largest, bit_cast<uint32_t>(value_of(run, i)) & 0x7FFFFFFFU);
    return largest;
  }

  TGEMM_DEVICE static uint32_t block_max(uint32_t value) {
    __shared__ uint32_t of_warp[kQuantizeMaxThreads / kWarpThreads];
    of_warp[threadIdx.x / kWarpThreads] = __reduce_max_sync(~0U, value);
    __syncthreads();
    const uint32_t lane = lane_index();
    return __reduce_max_sync(~0U, lane < blockDim.x / kWarpThreads ? of_warp[lane] : 0);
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

  TGEMM_DEVICE void store(int64_t at, const Run& run, const Quotient& quotient) const {
    if (at >= length_) return;
    Vector<uint32_t, kQuantizeRun / 4> words{};
#pragma unroll
    for (int i = 0; i < kQuantizeRun; i += 2) {
      const uint32_t pair = convert_pair<kSpec.q>(quotient(value_of(run, i)), quotient(value_of(run, i + 1)));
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

  const Element* x_;
  uint8_t* q_;
  int64_t element_stride_;
  int64_t length_;
};

}  // namespace tgemm
