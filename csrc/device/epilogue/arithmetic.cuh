// From accumulators to output bits. Every kernel and split mode calls this, and the compiler may fuse no operation on
// its own (--fmad=false), so equal accumulators give equal bits everywhere.
#pragma once

#include "device/epilogue/activation.cuh"
#include "device/epilogue/broadcasts.cuh"
#include "device/epilogue/convert.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
class Arithmetic {
 public:
  static constexpr int kHalves = kSpec.halves();
  using Row = RowBroadcasts<kSpec>;
  using Value = Select<kSpec.exact, int64_t, Real<kSpec>>;

  // What belongs to one element of the product.
  struct Input {
    Accum<kSpec> sum;
    Broadcast<kSpec> c;
    ColumnBroadcasts<kSpec> column;
  };

  // Two neighbouring outputs of a row. `column` is the first one's.
  TGEMM_DEVICE static PairBits<kSpec.out> pair(const EpilogueParams& params, const Row& row, uint32_t column,
                                               const Input (&inputs)[2][kHalves]) {
    const PairBits<kSpec.out> bits = convert_pair<kSpec.out, kSpec.out_zero>(
        output(params, row, inputs[0]), output(params, row, inputs[1]), row.out_zero);
    if constexpr (bits_of(kSpec.out) == 4) return column + 1 < params.n ? bits : bits & 15;  // the spare nibble
    else return bits;
  }

  // An output whose block has yet to find its scale. Past the edge it is 0.
  TGEMM_DEVICE static float unscaled(const EpilogueParams& params, const Row& row, uint32_t column,
                                     const Input (&halves)[kHalves]) {
    return column < params.n ? static_cast<float>(output(params, row, halves)) : 0;
  }

  // One output, before it is rounded to its type.
  TGEMM_DEVICE static Value output(const EpilogueParams& params, const Row& row, const Input (&halves)[kHalves]) {
    // An up value, or a small scale, would magnify the error of a coarse gate.
    constexpr bool kCoarse =
        bits_of(kSpec.out) <= 8 && sizeof(Value) == 4 && !kSpec.gated && !kSpec.quantize && kArchitecture >= 75;
    Value y = activate<kSpec.activation, kCoarse>(affine(params, row, halves[0]));
    if constexpr (kSpec.gated) y *= affine(params, row, halves[1]);
    if constexpr (kSpec.has_row_out_scale()) y *= row.inverse_out_scale;
    if constexpr (kSpec.has_column_out_scale()) y *= halves[0].column.inverse_out_scale;
    return y;
  }

 private:
  // alpha * scale_a * scale_b * sum + bias + beta * c
  TGEMM_DEVICE static Value affine(const EpilogueParams& params, const Row& row, const Input& input) {
    auto y = static_cast<Value>(without_zero_point(row, input));
    if constexpr (kSpec.has_row_scale()) y *= row.scale;
    y = with_column_broadcasts(y, input.column);
    if constexpr (kSpec.has_c()) y = with_c(y, as_broadcast<kSpec>(params.beta), input.c);
    return y;
  }

  // (a - zero) @ b = a @ b - zero * (column sums of b), wrapping as the accumulator does.
  TGEMM_DEVICE static Accum<kSpec> without_zero_point(const Row& row, const Input& input) {
    if constexpr (kSpec.zero_a) {
      const uint32_t excess = static_cast<uint32_t>(row.zero_a) * static_cast<uint32_t>(input.column.b_sum);
      return static_cast<int32_t>(static_cast<uint32_t>(input.sum) - excess);
    } else {
      return input.sum;
    }
  }

  TGEMM_DEVICE static Value with_column_broadcasts(Value y, const ColumnBroadcasts<kSpec>& column) {
    if constexpr (kSpec.has_column_scale() && kSpec.has_bias()) return fma(y, column.scale, column.bias);
    else if constexpr (kSpec.has_column_scale()) return y * column.scale;
    else if constexpr (kSpec.has_bias()) return y + column.bias;
    else return y;
  }

  TGEMM_DEVICE static Value with_c(Value y, Broadcast<kSpec> beta, Broadcast<kSpec> c) {
    if constexpr (kSpec.exact) {
      // Two products near 2^62 can overflow int64 together. Anything this large saturates all the same.
      const int64_t addend = static_cast<int64_t>(beta) * c;
      return (y ^ addend) < 0 ? y + addend : clamp<int64_t>(y, -(1L << 61), 1L << 61) + addend;
    } else {
      return fma(beta, c, y);
    }
  }
};

}  // namespace tgemm
