#pragma once

#include "kernels/epilogue/arithmetic.cuh"
#include "kernels/epilogue/c_panel.cuh"
#include "kernels/epilogue/dynamic_scale.cuh"
#include "kernels/epilogue/out_panels.cuh"

namespace tgemm {

// The epilogue of sums that are in registers: a warp's strip of 16 rows, a panel at a time.
template <EpilogueSpec kSpec, int kTileColumns, int kOutPanels, bool kTma>
class StripEpilogue {
 public:
  TGEMM_DEVICE StripEpilogue(const EpilogueParams& params, const TensorMap& out_map, uint8_t* panels, uint32_t& stored)
      : params_(params), out_map_(out_map), out_(panels, stored), c_panels_(panels + kOutPanels * kPanelBytes) {}

  template <class Table>
  TGEMM_DEVICE void store(const Sum<kSpec> (&sums)[kTileColumns / 2], const Place& tile, int first_row,
                          const Table& terms) {
    const Place strip = tile.moved(first_row, 0);
    if (strip.row >= params_.m) return;
    const int lane = lane_index();
    const typename Math::Row rows[2] = {terms.row(first_row + fragment_row(lane, 0)),
                                        terms.row(first_row + fragment_row(lane, 1))};
#pragma unroll
    for (int first_group = 0; first_group < kGroups; first_group += Out::Layout::kGroups) {
      typename Out::Pairs pairs;
      Unscaled unscaled;
#pragma unroll
      for (int i = 0; i < Out::Layout::kGroups; ++i) {
        const int group = first_group + i;
        fetch_c(strip, group);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          typename Math::Input inputs[2][kHalves];
          gather(inputs, sums, terms, group, lower);
          const uint32_t column = strip.column + fragment_column(lane, group);
          if constexpr (kSpec.quantize) {
            unscaled[lower][2 * i] = Math::unscaled(params_, rows[lower], column, inputs[0]);
            unscaled[lower][2 * i + 1] = Math::unscaled(params_, rows[lower], column + 1, inputs[1]);
          } else {
            pairs[i][lower] = Math::pair(params_, rows[lower], column, inputs);
          }
        }
      }
      const Place panel = strip.moved(0, first_group * kGroupColumns);
      if constexpr (kSpec.quantize) quantize(pairs, unscaled, panel);
      out_.store(pairs, panel, params_, out_map_);
    }
  }

 private:
  using Math = Arithmetic<kSpec>;
  static constexpr int kHalves = Math::kHalves;
  static constexpr int kOutColumns = kTileColumns / kHalves;
  static constexpr int kGroups = kOutColumns / kGroupColumns;
  using Out = OutPanels<kSpec.out, kOutColumns, kOutPanels * kPanelBytes, kTma>;
  using C = CPanel<kSpec.c, kOutColumns>;

  using Unscaled = float[2][2 * Out::Layout::kGroups];

  // A row of the panel is one block, and lies in four lanes.
  TGEMM_DEVICE void quantize(typename Out::Pairs& pairs, const Unscaled& unscaled, const Place& panel) const {
    static_assert(Out::Layout::kColumns == kScaleBlock);
    constexpr int kRowLanes = kGroupColumns / 2;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t largest = 0;
#pragma unroll
      for (const float value : unscaled[lower]) largest = max(largest, magnitude_bits(value));
      const DynamicScale<kSpec.out> scale(max_of_lanes<kRowLanes>(largest));
      const Place block = panel.moved(fragment_row(lane_index(), lower), 0);
      if (lane_index() % kRowLanes == 0 && block.row < params_.m && block.column < params_.n) {
        *block.scale_block().in<float>(params_.out_scale) = scale.value();
      }
#pragma unroll
      for (int i = 0; i < Out::Layout::kGroups; ++i)
        pairs[i][lower] = scale.quantize(unscaled[lower][2 * i], unscaled[lower][2 * i + 1]);
    }
  }

  TGEMM_DEVICE void fetch_c(const Place& strip, int group) const {
    if constexpr (kSpec.has_c()) {
      if (group % C::Layout::kGroups != 0) return;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        C(c_panels_ + half * kPanelBytes).fetch(params_, strip.moved(0, group * kGroupColumns), half);
      }
    }
  }

  template <class Table>
  TGEMM_DEVICE void gather(typename Math::Input (&inputs)[2][kHalves], const Sum<kSpec> (&sums)[kTileColumns / 2],
                           const Table& terms, int group, int lower) const {
    const int column = fragment_column(lane_index(), group);
#pragma unroll
    for (int element = 0; element < 2; ++element) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        auto& input = inputs[element][half];
        input.sum = sums[fragment_register(half * kGroups + group, lower, element)];
        input.column = terms.column(column + element, half);
        if constexpr (kSpec.has_c()) {
          input.c = C(c_panels_ + half * kPanelBytes).template at<Term<kSpec>>(group, lower, element);
        }
      }
    }
  }

  const EpilogueParams& params_;
  const TensorMap& out_map_;
  Out out_;
  uint8_t* c_panels_;
};

}  // namespace tgemm
