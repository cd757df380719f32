// x ~ q * scale. Threads keep x in registers between finding the scale and applying it.
#pragma once

#include "device/epilogue/convert.cuh"
#include "device/ptx/barrier.cuh"
#include "device/ptx/memory.cuh"
#include "kernels/passes/spec.h"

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

  // The same, where L2 had better keep what is still to be read.
  TGEMM_DEVICE Run load_last_time(int64_t at) const {
    if (!kSpec.in_vectors || at >= length_) return load(at);
    constexpr int kVectors = sizeof(Run) / kVectorBytes;
    Vector<Bytes16, kVectors> vectors;
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      vectors.at[i] = ptx::load_streaming(reinterpret_cast<const Bytes16*>(x_ + at) + i);
    return bit_cast<Run>(vectors);
  }

  TGEMM_DEVICE void store(int64_t at, const Run& run, const DynamicScale<kSpec.q>& scale) const {
    if (at >= length_) return;
    Vector<uint32_t, kQuantizeRun / 4> words{};
#pragma unroll
    for (int i = 0; i < kQuantizeRun; i += 2) {
      const uint32_t pair = scale.quantize(value_of(run, i), value_of(run, i + 1));
      words.at[i / 4] |= pair << i % 4 * 8;
    }
    if constexpr (kSpec.in_vectors && kSpec.pass == QuantizePass::in_parts) {
      ptx::store_streaming(q_ + at, words);
    } else if constexpr (kSpec.in_vectors) {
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

TGEMM_DEVICE uint32_t max_of_cta(uint32_t value) {
  __shared__ uint32_t of_warp[kQuantizeMaxThreads / kWarpThreads];
  value = max_of_lanes<kWarpThreads>(value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  const uint32_t lane = lane_index();
  return max_of_lanes<kWarpThreads>(lane < blockDim.x / kWarpThreads ? of_warp[lane] : 0);
}

// By row: a CTA takes one.
template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize_row(const QuantizeParams& params) {
  using Line = Segment<kSpec>;
  const int64_t length = params.segment_length;
  const Line row(params, blockIdx.x, length);
  const int64_t first = threadIdx.x * kQuantizeRun;
  const int64_t stride = blockDim.x * kQuantizeRun;
  const int64_t first_not_held = first + kQuantizeHeld * stride;

  typename Line::Run held[kQuantizeHeld];
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) held[i] = row.load(first + i * stride);
  uint32_t largest = 0;
#pragma unroll
  for (const auto& run : held) largest = max(largest, Line::largest_of(run));
#pragma unroll 1
  for (int64_t at = first_not_held; at < length; at += stride) largest = max(largest, Line::largest_of(row.load(at)));

  const DynamicScale<kSpec.q> scale(max_of_cta(largest));
  if (threadIdx.x == 0) params.scale[blockIdx.x] = scale.value();
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) row.store(first + i * stride, held[i], scale);
#pragma unroll 1
  for (int64_t at = first_not_held; at < length; at += stride) row.store(at, row.load(at), scale);
}

// By short row: neighbouring lanes take one, or several so that each lane has as many loads in flight.
template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize_short_rows(const QuantizeParams& params) {
  using Line = Segment<kSpec>;
  constexpr int kLanes = kSpec.row_lanes();
  constexpr int kRuns = kSpec.row_runs / kLanes;
  constexpr int kRows = kQuantizeHeld / kRuns;
  const uint32_t lane = threadIdx.x % kLanes;
  const auto index = [&](int i) {
    return (int64_t{blockIdx.x} * kRows + i) * (blockDim.x / kLanes) + threadIdx.x / kLanes;
  };
  const auto exists = [&](int i) { return index(i) * params.segment_length < params.elements; };
  const auto row = [&](int i) { return Line(params, index(i), exists(i) ? params.segment_length : 0); };
  const auto at = [&](int run) { return (run * kLanes + lane) * kQuantizeRun; };

  typename Line::Run held[kRows][kRuns];
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) held[i / kRuns][i % kRuns] = row(i / kRuns).load(at(i % kRuns));
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    uint32_t largest = 0;
#pragma unroll
    for (const auto& run : held[i]) largest = max(largest, Line::largest_of(run));
    const DynamicScale<kSpec.q> scale(max_of_lanes<kLanes>(largest));
    if (lane == 0 && exists(i)) params.scale[index(i)] = scale.value();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) row(i).store(at(run), held[i][run], scale);
  }
}

// By tensor or by very long row: a CTA measures a part, or stores one that an earlier launch has measured. The two
// alternate, as one waits for device memory and the other for L2. Storing goes backwards, to meet what L2 still holds.
template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize_part(const QuantizeParams& params) {
  using Line = Segment<kSpec>;
  const PartRange& to_measure = params.to_measure;
  const PartRange& to_store = params.to_store;
  const uint32_t pairs = min(to_measure.count, to_store.count);
  const bool is_paired = blockIdx.x / 2 < pairs;
  const bool measures = is_paired ? blockIdx.x % 2 == 1 : to_measure.count > pairs;
  const uint32_t index = is_paired ? blockIdx.x / 2 : blockIdx.x - pairs;
  const Division part =
      params.blocks_per_row.divide(measures ? to_measure.first + index : to_store.first + to_store.count - 1 - index);
  const Line row(params, part.quotient, params.segment_length);
  const auto at = [&](int i) {
    return ((int64_t{part.remainder} * kQuantizeHeld + i) * blockDim.x + threadIdx.x) * kQuantizeRun;
  };

  typename Line::Run held[kQuantizeHeld];
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) held[i] = measures ? row.load(at(i)) : row.load_last_time(at(i));
  // The fill of `largest` has waited for x, so these loads overlap the launch before.
  ptx::wait_for_previous_kernel();
  if (measures) {
    uint32_t largest = 0;
#pragma unroll
    for (const auto& run : held) largest = max(largest, Line::largest_of(run));
    largest = max_of_cta(largest);
    if (threadIdx.x == 0) atomicMax(params.largest + part.quotient, largest);
  } else {
    const DynamicScale<kSpec.q> scale(params.largest[part.quotient]);
    if (threadIdx.x == 0 && part.remainder == 0) params.scale[part.quotient] = scale.value();
#pragma unroll
    for (int i = 0; i < kQuantizeHeld; ++i) row.store(at(i), held[i], scale);
  }
}

// By block of 128 values: groups of lanes take the blocks in the order of their scales.
template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize_blocks(const QuantizeParams& params) {
  using Line = Segment<kSpec>;
  const uint32_t groups = blockDim.x / kQuantizeBlockLanes;
  const uint32_t lane = threadIdx.x % kQuantizeBlockLanes;
  const auto for_each_held = [&](auto visit) {
#pragma unroll
    for (uint32_t i = 0; i < kQuantizeHeld; ++i) {
      const uint32_t index = (blockIdx.x * kQuantizeHeld + i) * groups + threadIdx.x / kQuantizeBlockLanes;
      const auto [row, block] = params.blocks_per_row.divide(index);
      const bool inside = row < params.rows;
      visit(i, Line(params, row, inside ? params.segment_length : 0),
            int64_t{block} * kScaleBlock + lane * kQuantizeRun, inside && lane == 0 ? params.scale + index : nullptr);
    }
  };

  typename Line::Run held[kQuantizeHeld];
  for_each_held([&](uint32_t i, const Line& row, int64_t at, float* /*target*/) { held[i] = row.load(at); });
  for_each_held([&](uint32_t i, const Line& row, int64_t at, float* target) {
    const DynamicScale<kSpec.q> scale(max_of_lanes<kQuantizeBlockLanes>(Line::largest_of(held[i])));
    if (target != nullptr) *target = scale.value();
    row.store(at, held[i], scale);
  });
}

// By tile: a CTA takes one.
template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize_tile(const QuantizeParams& params) {
  using Line = Segment<kSpec>;
  const Division tile = params.blocks_per_row.divide(blockIdx.x);
  const Division matrix = params.tiles_down.divide(tile.quotient);
  const int64_t at = int64_t{tile.remainder} * kScaleBlock + threadIdx.x % kQuantizeBlockLanes * kQuantizeRun;
  const auto line = [&](uint32_t i) {
    const uint32_t row = matrix.remainder * kScaleBlock + threadIdx.x / kQuantizeBlockLanes * kQuantizeHeld + i;
    return Line(params, int64_t{matrix.quotient} * params.rows + row, row < params.rows ? params.segment_length : 0);
  };

  typename Line::Run held[kQuantizeHeld];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) held[i] = line(i).load(at);
#pragma unroll
  for (const auto& run : held) largest = max(largest, Line::largest_of(run));
  const DynamicScale<kSpec.q> scale(max_of_cta(largest));
  if (threadIdx.x == 0) params.scale[blockIdx.x] = scale.value();
#pragma unroll
  for (int i = 0; i < kQuantizeHeld; ++i) line(i).store(at, held[i], scale);
}

template <QuantizeSpec kSpec>
TGEMM_DEVICE void quantize(const QuantizeParams& params) {
  ptx::let_next_kernel_start();
  if constexpr (kSpec.pass == QuantizePass::in_parts) {
    quantize_part<kSpec>(params);
  } else {
    ptx::wait_for_previous_kernel();
    if constexpr (kSpec.pass == QuantizePass::block) quantize_blocks<kSpec>(params);
    else if constexpr (kSpec.pass == QuantizePass::tile) quantize_tile<kSpec>(params);
    else if constexpr (kSpec.pass == QuantizePass::row) quantize_row<kSpec>(params);
    else quantize_short_rows<kSpec>(params);
  }
}

}  // namespace tgemm
