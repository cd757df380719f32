// The epilogue of accumulators that come from memory. There a thread can take four neighbouring columns, and
// neighbouring threads the next four, so nothing needs rearranging.
#pragma once

#include "device/epilogue/arithmetic.cuh"
#include "device/epilogue/convert.cuh"
#include "device/epilogue/sinks.cuh"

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
TGEMM_DEVICE void store_quad(const EpilogueParams& params, const Coord& coord, const QuadBits<kSpec>& pairs,
                             Slot slot) {
  constexpr uint32_t kColumnsPerUnit = values_per_pack(kSpec.out);
  constexpr int kUnits = kQuad / kColumnsPerUnit;
  using Unit = Bits<kSpec.out>;
  auto* const out = in_units<kSpec.out, kSpec.interleaved>(coord).template in<Unit>(params.views[slot]);
  if (params.out_in_quads && coord.column + kQuad <= params.n) {
    *reinterpret_cast<QuadBits<kSpec>*>(out) = pairs;
    return;
  }
  const auto units = bit_cast<Vector<Unit, kUnits>>(pairs);
#pragma unroll
  for (uint32_t i = 0; i < kUnits; ++i) {
    if (coord.column + i * kColumnsPerUnit < params.n) out[i * params.views[slot].column_stride] = units.at[i];
  }
}

// `accumulators` has a quad for each half. `column_broadcasts(i)` gives those of the quad's column i. Sinks that
// take a block need the whole warp, also the lanes that are past the last column.
template <EpilogueSpec kSpec, class Row, class Columns>
TGEMM_DEVICE void finish_quad(const EpilogueParams& params, const OutCoord& coord, const Quad<kSpec>* accumulators,
                              const Row& row_broadcasts, Columns column_broadcasts) {
  using Math = Arithmetic<kSpec>;
  constexpr int kStores = kSpec.stores;
  QuadBits<kSpec> pairs[max(kStores, 1)];
  BlockSinks<kSpec, kWarpThreads> sinks;
#pragma unroll
  for (int first = 0; first < kQuad; first += 2) {
    Outputs<kSpec> outputs[2];
#pragma unroll
    for (int i = first; i < first + 2; ++i) {
      typename Math::Element element;
#pragma unroll
      for (int half = 0; half < Math::kHalves; ++half) element.sums[half] = accumulators[half].at[i];
      element.column = column_broadcasts(i);
      Math::for_each_tile_input([&]<class Input>(Input /*input*/, int index) {
        const Coord inside{coord.batch, coord.row, min(coord.column + i, params.n - 1)};
        element.tiles[index] = Input::template load<Broadcast<kSpec>>(
            params, in_units<Input::kType, (kSpec.interleaved && Input::kSlot == kC)>(inside));
      });
      outputs[i % 2] = Math::values(params, row_broadcasts, element);
      sinks.add(params, i, coord.column + i, outputs[i % 2]);
    }
#pragma unroll
    for (int store = 0; store < kStores && !kSpec.quantize; ++store)
      pairs[store].at[first / 2] = Math::pair(params, row_broadcasts, coord.column + first, outputs, store);
  }
  sinks.finish(params, {{coord.batch, coord.row, coord.column - lane_index() * kQuad}, coord.row_end});
  if constexpr (kSpec.quantize) pairs[0] = {{sinks.quantized_pair(0), sinks.quantized_pair(1)}};
#pragma unroll
  for (int store = 0; store < kStores; ++store) store_quad<kSpec>(params, coord, pairs[store], sink_slot(store));
}

}  // namespace tgemm
