// From accumulators to output bits. Every kernel and split mode calls this, and the compiler may fuse no operation on
// its own (--fmad=false), so equal accumulators give equal bits everywhere.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/epilogue/convert.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
struct Arithmetic : Program<kSpec> {
  using Function = Program<kSpec>;
  using Row = typename Function::Row;
  using Column = typename Function::Column;
  static constexpr int kHalves = kSpec.halves();

  // What belongs to one element of the output.
  struct Element {
    Accum<kSpec> sums[kHalves];
    Broadcast<kSpec> tiles[max(Function::kTileInputs, 1)];
    Column column;
  };

  // One output, before it is rounded to its type.
  TGEMM_DEVICE static Value<kSpec> value(const EpilogueParams& params, const Row& row, const Element& element) {
    return Function::output(params, row, element.column, element);
  }

  // Two neighbouring outputs of a row. `column` is the first one's.
  TGEMM_DEVICE static PairBits<kSpec.out> pair(const EpilogueParams& params, const Row& row, uint32_t column,
                                               const Element (&elements)[2]) {
    const PairBits<kSpec.out> bits = convert_pair<kSpec.out, kSpec.out_zero>(
        value(params, row, elements[0]), value(params, row, elements[1]), Function::out_zero(row));
    if constexpr (bits_of(kSpec.out) == 4) return column + 1 < params.n ? bits : bits & 15;  // the spare nibble
    else return bits;
  }

  // An output whose block has yet to find its scale. Past the edge it is 0.
  TGEMM_DEVICE static float unscaled(const EpilogueParams& params, const Row& row, uint32_t column,
                                     const Element& element) {
    return column < params.n ? static_cast<float>(value(params, row, element)) : 0;
  }
};

}  // namespace tgemm
