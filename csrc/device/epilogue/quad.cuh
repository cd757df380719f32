// The epilogue of accumulators that come from memory. There a thread can take four neighbouring columns, and
// neighbouring threads the next four, so nothing needs rearranging.
#pragma once

#include "device/epilogue/arithmetic.cuh"
#include "device/epilogue/convert.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
using Quad = Vector<Accum<kSpec>, kQuad>;

template <EpilogueSpec kSpec>
using QuadBits = Vector<PairBits<kSpec.out>, 2>;

// Where a column lies in the view of `out` or `c`.
template <Type kType, bool kInterleaved>
TGEMM_DEVICE Coord in_units(const Coord& coord) {
  const uint32_t unit = coord.column / values_per_pack(kType);
  if constexpr (kInterleaved) return {{{unit / kRunUnits, 0, 0}}, coord.row, unit % kRunUnits};
  else return {coord.batch, coord.row, unit};
}

template <EpilogueSpec kSpec>
TGEMM_DEVICE void store_quad(const EpilogueParams& params, const Coord& coord, const QuadBits<kSpec>& pairs) {
  constexpr uint32_t kColumnsPerUnit = values_per_pack(kSpec.out);
  constexpr int kUnits = kQuad / kColumnsPerUnit;
  using Unit = Bits<kSpec.out>;
  auto* const out = in_units<kSpec.out, kSpec.interleaved>(coord).template in<Unit>(params.views[kOut]);
  if (params.out_in_quads && coord.column + kQuad <= params.n) {
    *reinterpret_cast<QuadBits<kSpec>*>(out) = pairs;
    return;
  }
  const auto units = bit_cast<Vector<Unit, kUnits>>(pairs);
#pragma unroll
  for (uint32_t i = 0; i < kUnits; ++i) {
    if (coord.column + i * kColumnsPerUnit < params.n) out[i * params.views[kOut].column_stride] = units.at[i];
  }
}

// A warp's 32 quads are the 128 columns of a row that share one scale.
template <EpilogueSpec kSpec>
TGEMM_DEVICE QuadBits<kSpec> quantize_quad(const EpilogueParams& params, const OutCoord& coord,
                                           const float (&values)[kQuad]) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = max(largest, magnitude_bits(value));
  const DynamicScale<kSpec.out> scale(max_of_lanes<kWarpThreads>(largest));
  if (lane_index() == 0 && coord.column < params.n)
    *coord.scale_block().in<float>(params.views[kOutScale]) = scale.value();
  return {{scale.quantize(values[0], values[1]), scale.quantize(values[2], values[3])}};
}

// `accumulators` has a quad for each half. `column_broadcasts(i)` gives those of the quad's column i. An epilogue
// that quantises needs the whole warp, also the lanes that are past the last column.
template <EpilogueSpec kSpec, class Row, class Columns>
TGEMM_DEVICE void finish_quad(const EpilogueParams& params, const OutCoord& coord, const Quad<kSpec>* accumulators,
                              const Row& row_broadcasts, Columns column_broadcasts) {
  using Math = Arithmetic<kSpec>;
  QuadBits<kSpec> pairs;
  float values[kQuad];
#pragma unroll
  for (int first = 0; first < kQuad; first += 2) {
    typename Math::Element elements[2];
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      auto& element = elements[i % 2];
#pragma unroll
      for (int half = 0; half < Math::kHalves; ++half) element.sums[half] = accumulators[half].at[i];
      element.column = column_broadcasts(i);
      Math::for_each_tile_input([&]<class Input>(Input /*input*/, int index) {
        const Coord inside{coord.batch, coord.row, min(coord.column + i, params.n - 1)};
        element.tiles[index] = Input::template load<Broadcast<kSpec>>(
            params, in_units<Input::kType, (kSpec.interleaved && Input::kSlot == kC)>(inside));
      });
      if constexpr (kSpec.quantize) values[i] = Math::unscaled(params, row_broadcasts, coord.column + i, element);
    }
    if constexpr (!kSpec.quantize)
      pairs.at[first / 2] = Math::pair(params, row_broadcasts, coord.column + first, elements);
  }
  if constexpr (kSpec.quantize) pairs = quantize_quad<kSpec>(params, coord, values);
  store_quad<kSpec>(params, coord, pairs);
}

}  // namespace tgemm
