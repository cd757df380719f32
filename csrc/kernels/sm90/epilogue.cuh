// What a consumer does with accumulators that are in its registers.
#pragma once

#include "device/epilogue/arithmetic.cuh"
#include "device/epilogue/broadcasts.cuh"
#include "device/epilogue/convert.cuh"
#include "device/layout/fragment.h"
#include "kernels/sm90/spec.h"
#include "kernels/sm90/staging.cuh"

namespace tgemm {

// The epilogue of accumulators that are in registers: a warp's subtile of 16 rows, a staging buffer at a time.
template <EpilogueSpec kSpec, int kTileColumns, int kOutBuffers, bool kTma>
class SubtileEpilogue {
 public:
  TGEMM_DEVICE SubtileEpilogue(const EpilogueParams& params, const TensorMap& out_map, uint8_t* staging,
                               uint32_t& stored)
      : params_(params), out_map_(out_map), out_(staging, stored), c_staging_(staging + kOutBuffers * kStagingBytes) {}

  template <class Table>
  TGEMM_DEVICE void store(const Accum<kSpec> (&accumulators)[kTileColumns / 2], const Coord& tile, int first_row,
                          const Table& broadcasts) {
    const Coord subtile = tile.moved(first_row, 0);
    if (subtile.row >= params_.m) return;
    const int lane = lane_index();
    const typename Math::Row rows[2] = {broadcasts.row(first_row + fragment_row(lane, 0)),
                                        broadcasts.row(first_row + fragment_row(lane, 1))};
#pragma unroll
    for (int first_group = 0; first_group < kGroups; first_group += Out::Layout::kGroups) {
      typename Out::Pairs pairs;
      Unscaled unscaled;
#pragma unroll
      for (int i = 0; i < Out::Layout::kGroups; ++i) {
        const int group = first_group + i;
        fetch_c(subtile, group);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          typename Math::Input inputs[2][kHalves];
          gather(inputs, accumulators, broadcasts, group, lower);
          const uint32_t column = subtile.column + fragment_column(lane, group);
          if constexpr (kSpec.quantize) {
            unscaled[lower][2 * i] = Math::unscaled(params_, rows[lower], column, inputs[0]);
            unscaled[lower][2 * i + 1] = Math::unscaled(params_, rows[lower], column + 1, inputs[1]);
          } else {
            pairs[i][lower] = Math::pair(params_, rows[lower], column, inputs);
          }
        }
      }
      const Coord buffer = subtile.moved(0, first_group * kGroupColumns);
      if constexpr (kSpec.quantize) quantize(pairs, unscaled, buffer);
      out_.store(pairs, buffer, params_, out_map_);
    }
  }

 private:
  using Math = Arithmetic<kSpec>;
  static constexpr int kHalves = Math::kHalves;
  static constexpr int kOutColumns = kTileColumns / kHalves;
  static constexpr int kGroups = kOutColumns / kGroupColumns;
  using Out = OutStaging<kSpec.out, kOutColumns, kOutBuffers * kStagingBytes, kTma>;
  using C = CStaging<kSpec.c, kOutColumns>;

  using Unscaled = float[2][2 * Out::Layout::kGroups];

  // A row of the staging buffer is one block, and lies in four lanes.
  TGEMM_DEVICE void quantize(typename Out::Pairs& pairs, const Unscaled& unscaled, const Coord& buffer) const {
    static_assert(Out::Layout::kColumns == kScaleBlock);
    constexpr int kRowLanes = kGroupColumns / 2;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t largest = 0;
#pragma unroll
      for (const float value : unscaled[lower]) largest = max(largest, magnitude_bits(value));
      const DynamicScale<kSpec.out> scale(max_of_lanes<kRowLanes>(largest));
      const Coord block = buffer.moved(fragment_row(lane_index(), lower), 0);
      if (lane_index() % kRowLanes == 0 && block.row < params_.m && block.column < params_.n) {
        *block.scale_block().in<float>(params_.out_scale) = scale.value();
      }
#pragma unroll
      for (int i = 0; i < Out::Layout::kGroups; ++i)
        pairs[i][lower] = scale.quantize(unscaled[lower][2 * i], unscaled[lower][2 * i + 1]);
    }
  }

  TGEMM_DEVICE void fetch_c(const Coord& subtile, int group) const {
    if constexpr (kSpec.has_c()) {
      if (group % C::Layout::kGroups != 0) return;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        C(c_staging_ + half * kStagingBytes).fetch(params_, subtile.moved(0, group * kGroupColumns), half);
      }
    }
  }

  template <class Table>
  TGEMM_DEVICE void gather(typename Math::Input (&inputs)[2][kHalves],
                           const Accum<kSpec> (&accumulators)[kTileColumns / 2], const Table& broadcasts, int group,
                           int lower) const {
    const int column = fragment_column(lane_index(), group);
#pragma unroll
    for (int element = 0; element < 2; ++element) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        auto& input = inputs[element][half];
        input.sum = accumulators[fragment_register(half * kGroups + group, lower, element)];
        input.column = broadcasts.column(column + element, half);
        if constexpr (kSpec.has_c()) {
          input.c = C(c_staging_ + half * kStagingBytes).template at<Broadcast<kSpec>>(group, lower, element);
        }
      }
    }
  }

  const EpilogueParams& params_;
  const TensorMap& out_map_;
  Out out_;
  uint8_t* c_staging_;
};

// The row of its tile at which a warp's subtile of `block` starts.
template <Tile kTile>
TGEMM_DEVICE int subtile_row(int consumer_warp, int block) {
  constexpr int kMmaRows = mma_rows(kTile);
  return (consumer_warp / kWarpgroupWarps * kMmaRows + block) * kWgmmaRows +
         consumer_warp % kWarpgroupWarps * kSubtileRows;
}

// Writes those of a Hopper warp's partial sums whose quad starts inside the output, as they are read in whole quads.
// Element (row, column) of a half goes to target[row * row_stride + half * half_stride + column].
template <GemmSpec kSpec, class Accumulator, class Stride>
TGEMM_DEVICE void write_subtiles(const Accumulator& accumulators, const EpilogueParams& params, const Coord& tile,
                                 int consumer_warp, Accum<kSpec.epilogue>* target, Stride row_stride,
                                 Stride half_stride) {
  using Pair = Vector<Accum<kSpec.epilogue>, 2>;
  constexpr int kHalves = kSpec.epilogue.halves();
  constexpr int kGroups = kSpec.out_columns() / kGroupColumns;
  constexpr int kMmaRows = mma_rows(kSpec.tile);
#pragma unroll
  for (int i = 0; i < 2 * kMmaRows; ++i) {
    const int row = subtile_row<kSpec.tile>(consumer_warp, i / 2) + fragment_row(lane_index(), i % 2);
    if (tile.row + row >= params.m) continue;
#pragma unroll
    for (int group = 0; group < kHalves * kGroups; ++group) {
      const int column = fragment_column(lane_index(), group % kGroups);
      const Pair pair{{accumulators[i / 2][fragment_register(group, i % 2, 0)],
                       accumulators[i / 2][fragment_register(group, i % 2, 1)]}};
      if (tile.column + column / kQuad * kQuad < params.n) {
        *reinterpret_cast<Pair*>(target + row * row_stride + group / kGroups * half_stride + column) = pair;
      }
    }
  }
}

}  // namespace tgemm
