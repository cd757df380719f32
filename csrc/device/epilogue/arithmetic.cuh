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

  TGEMM_DEVICE static Outputs<kSpec> values(const EpilogueParams& params, const Row& row, const Element& element) {
    return Function::outputs(params, row, element.column, element);
  }

  // Two neighbouring outputs of a row, for one of the stores. `column` is the first one's.
  TGEMM_DEVICE static PairBits<kSpec.out> pair(const EpilogueParams& params, const Row& row, uint32_t column,
                                               const Outputs<kSpec> (&outputs)[2], int store) {
    const PairBits<kSpec.out> bits =
        convert_pair<kSpec.out, kSpec.out_zero>(outputs[0].at[store], outputs[1].at[store], Function::out_zero(row));
    if constexpr (bits_of(kSpec.out) == 4) return column + 1 < params.n ? bits : bits & 15;  // the spare nibble
    else return bits;
  }
};

}  // namespace tgemm
