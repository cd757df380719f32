// The values that an epilogue needs once a row or once a column: scales, bias and zero points.
#pragma once

#include "abi/epilogue.h"
#include "kernels/tile/element.cuh"
#include "kernels/tile/place.cuh"

namespace tgemm {

template <EpilogueSpec kSpec>
using Real = Select<kSpec.accumulator == Type::f64, double, float>;

// What the products add up in.
template <EpilogueSpec kSpec>
using Sum = Number<kSpec.accumulator>;

// What a scale or a bias is held in.
template <EpilogueSpec kSpec>
using Term = Select<kSpec.exact, int32_t, Real<kSpec>>;

template <EpilogueSpec kSpec>
TGEMM_DEVICE Term<kSpec> as_term(const Factor& factor) {
  if constexpr (kSpec.exact) return factor.i32;
  else if constexpr (kSpec.accumulator == Type::f64) return factor.f64;
  else return factor.f32;
}

template <Type kType, class Value>
TGEMM_DEVICE Value load_at(const View& view, const Place& place) {
  return decode<kType, Value>(*place.in<const Bits<kType>>(view));
}

// One value for the whole tensor is a row term whose stride is 0.
template <EpilogueSpec kSpec>
struct RowTerms {
  static constexpr int kCount = kSpec.row_terms();

  Term<kSpec> scale;  // alpha * scale_a
  Term<kSpec> inverse_out_scale;
  int32_t zero_a;
  int32_t out_zero;

  // A row past the edge takes the last row's terms, and is never stored.
  TGEMM_DEVICE static RowTerms load(const EpilogueParams& params, const BatchIndex& batch, uint32_t row) {
    using T = Term<kSpec>;
    const Place place{batch, min(row, params.m - 1), 0};
    RowTerms terms{as_term<kSpec>(params.alpha), 1, 0, 0};
    if constexpr (kSpec.scale_a != Type::none) terms.scale *= load_at<kSpec.scale_a, T>(params.scale_a, place);
    if constexpr (kSpec.has_row_out_scale()) {
      terms.inverse_out_scale = 1 / load_at<kSpec.out_scale, T>(params.out_scale, place);
    }
    if constexpr (kSpec.zero_a) terms.zero_a = *place.in<const int32_t>(params.zero_a);
    if constexpr (kSpec.out_zero) terms.out_zero = *static_cast<const int32_t*>(params.out_zero.data);
    return terms;
  }

  template <class Visit>
  TGEMM_DEVICE void for_each_used(Visit visit) {
    if constexpr (kSpec.has_row_scale()) visit(scale);
    if constexpr (kSpec.has_row_out_scale()) visit(inverse_out_scale);
    if constexpr (kSpec.zero_a) visit(zero_a);
    if constexpr (kSpec.out_zero) visit(out_zero);
  }
};

template <EpilogueSpec kSpec>
struct ColumnTerms {
  static constexpr int kCount = kSpec.column_terms();

  Term<kSpec> scale;
  Term<kSpec> bias;
  Term<kSpec> inverse_out_scale;
  int32_t b_sum;

  // `half` is 1 for the up column of a gated output column.
  TGEMM_DEVICE static ColumnTerms load(const EpilogueParams& params, const BatchIndex& batch, uint32_t column,
                                       int half) {
    using T = Term<kSpec>;
    const Place in_out{batch, 0, min(column, params.n - 1)};
    const Place in_product = in_out.moved(0, half * params.n);
    ColumnTerms terms{};
    if constexpr (kSpec.has_column_scale()) terms.scale = load_at<kSpec.scale_b, T>(params.scale_b, in_product);
    if constexpr (kSpec.has_bias()) terms.bias = load_at<kSpec.bias, T>(params.bias, in_product);
    if constexpr (kSpec.has_column_out_scale()) {
      terms.inverse_out_scale = 1 / load_at<kSpec.out_scale, T>(params.out_scale, in_out);
    }
    if constexpr (kSpec.zero_a) terms.b_sum = *in_product.in<const int32_t>(params.b_sums);
    return terms;
  }

  template <class Visit>
  TGEMM_DEVICE void for_each_used(Visit visit) {
    if constexpr (kSpec.has_column_scale()) visit(scale);
    if constexpr (kSpec.has_bias()) visit(bias);
    if constexpr (kSpec.has_column_out_scale()) visit(inverse_out_scale);
    if constexpr (kSpec.zero_a) visit(b_sum);
  }
};

}  // namespace tgemm
