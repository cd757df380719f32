// What the JIT's printed epilogue is made of, beside the operations.
#pragma once

#include "device/epilogue/operations.cuh"
#include "device/epilogue/spec.h"
#include "device/layout/element.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
using Real = Select<kSpec.accumulator == Type::f64, double, float>;

// What the products add up in.
template <EpilogueSpec kSpec>
using Accum = Number<kSpec.accumulator>;

// What an input is held in, and what the arithmetic is done in.
template <EpilogueSpec kSpec>
using Broadcast = Select<kSpec.exact, int32_t, Real<kSpec>>;

template <EpilogueSpec kSpec>
using Value = Select<kSpec.exact, int64_t, Real<kSpec>>;

// One element's value for each sink, before it is rounded.
template <EpilogueSpec kSpec>
struct Outputs {
  Value<kSpec> at[kSpec.sinks()];
};

// jit/program_source.cpp defines it for each kernel, with:
//   Row, Column                the values that are needed once a row or a column: kWords of them, which `load` finds
//   for_each_tile_input(visit) calls visit(EpilogueInput, index) for each of kTileInputs
//   kSinks                     the kind of each sink
//   outputs(params, row, column, element), and out_zero(row)
template <EpilogueSpec kSpec>
struct Program;

template <EpilogueSpec kSpec>
TGEMM_DEVICE Broadcast<kSpec> as_broadcast(const Factor& factor) {
  if constexpr (kSpec.exact) return factor.i32;
  else if constexpr (kSpec.accumulator == Type::f64) return factor.f64;
  else return factor.f32;
}

template <EpilogueSpec kSpec>
TGEMM_DEVICE Real<kSpec> number(const EpilogueParams& params, int index) {
  if constexpr (kSpec.accumulator == Type::f64) return params.numbers_f64[index];
  else return params.numbers_f32[index];
}

// A tensor of the epilogue, or the half of its columns that belongs to one half of the product's.
template <Slot kTensor, Type kStored, Halving kHalving, int kHalf>
struct EpilogueInput {
  static constexpr Slot kSlot = kTensor;
  static constexpr Type kType = kStored;
  static constexpr int kColumnStep = kHalving == Halving::alternating ? 2 : 1;

  // Given where the output is.
  TGEMM_DEVICE static Coord at(const EpilogueParams& params, const Coord& out) {
    return {out.batch, out.row, product_column(kHalving, out.column, kHalf, params.n)};
  }

  template <class T>
  TGEMM_DEVICE static T load(const EpilogueParams& params, const Coord& out) {
    const View& view = params.views[kSlot];
    return decode<kType, T>(at(params, out).template in<const Bits<kType>>(view)[to_half(kHalving, kHalf, view)]);
  }

  // One that goes by the rows of a.
  template <class T>
  TGEMM_DEVICE static T load_gathered(const EpilogueParams& params, const Coord& out) {
    const uint32_t row = params.a_rows.source(out.row);
    return row == RowMap::kNone ? 0 : load<T>(params, {out.batch, row, 0});
  }

  // From the sums of squares of the row's blocks, in their order.
  template <class T>
  TGEMM_DEVICE static T load_inverse_rms(const EpilogueParams& params, const Coord& out) {
    const float* const squares = out.in<const float>(params.views[kSlot]);
    float total = 0;
#pragma unroll 8
    for (uint32_t block = 0; block < params.norm.blocks; ++block) total += squares[block];
    return op::rsqrt(total / params.norm.length + params.norm.epsilon);
  }
};

}  // namespace tgemm
