// What a consumer does with accumulators that are in its registers.
#pragma once

#include "device/epilogue/arithmetic.cuh"
#include "device/epilogue/broadcasts.cuh"
#include "device/epilogue/convert.cuh"
#include "device/epilogue/sinks.cuh"
#include "device/layout/fragment.h"
#include "device/reduction/quads.cuh"
#include "kernels/sm90/spec.h"
#include "kernels/sm90/staging.cuh"

namespace tgemm {

// The epilogue of accumulators that are in registers: a warp's subtile of 16 rows, a staging buffer at a time.
template <EpilogueSpec kSpec, int kTileColumns, int kOutBuffers, Store kStore>
class SubtileEpilogue {
 public:
  TGEMM_DEVICE SubtileEpilogue(const EpilogueParams& params, const TensorMap& out_map, uint8_t* staging,
                               uint32_t& stored)
      : params_(params),
        out_map_(out_map),
        out_(staging, stored),
        input_staging_(staging + kOutBuffers * kStagingBytes) {}

  template <class Table>
  TGEMM_DEVICE void store(const Accum<kSpec> (&accumulators)[kTileColumns / 2], const OutCoord& tile, int first_row,
                          const Table& broadcasts) {
    const OutCoord subtile = tile.moved(first_row, 0);
    if (!subtile.has_row()) return;
    const int lane = lane_index();
    const typename Math::Row rows[2] = {broadcasts.row(first_row + fragment_row(lane, 0)),
                                        broadcasts.row(first_row + fragment_row(lane, 1))};
    Sinks sinks[2];
#pragma unroll
    for (int first_group = 0; first_group < kGroups; first_group += Out::Layout::kGroups) {
      typename Out::Pairs pairs[max(kStores, 1)]{};
#pragma unroll
      for (int i = 0; i < Out::Layout::kGroups; ++i) {
        const int group = first_group + i;
        const uint32_t column = subtile.column + fragment_column(lane, group);
        fetch_tile_inputs(subtile, group);
        Outputs<kSpec> outputs[2][2]{};
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          if (kIsLong && subtile.column + group * kGroupColumns >= params_.n) break;
          evaluate(outputs[lower], accumulators, broadcasts, rows[lower], subtile, group, lower);
#pragma unroll
          for (int store = 0; store < kStores && !kSpec.quantize; ++store)
            pairs[store][i][lower] = Math::pair(params_, rows[lower], column, outputs[lower], store);
        }
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sinks[j / 2].add(params_, 2 * (group % kBlockGroups) + j % 2, column + j % 2, outputs[j / 2][j % 2]);
      }
      const int end = (first_group + Out::Layout::kGroups) * kGroupColumns;
      if (kSpec.needs_whole_blocks() && end % kScaleBlock == 0)
        finish_block(sinks, pairs[0], subtile.moved(0, end - kScaleBlock));
#pragma unroll
      for (int store = 0; store < kStores; ++store)
        out_.store(pairs[store], subtile.moved(0, first_group * kGroupColumns), params_, out_map_, sink_slot(store));
    }
  }

 private:
  using Math = Arithmetic<kSpec>;
  static constexpr int kHalves = Math::kHalves;
  static constexpr int kOutColumns = kTileColumns / kHalves;
  static constexpr int kGroups = kOutColumns / kGroupColumns;
  // ptxas interleaves the elements of a long function until it spills. A branch limits that to one group.
  static constexpr bool kIsLong = kSpec.needs.heavy_steps > kMostInterleavedSteps;
  using Out = OutStaging<kSpec.out, kOutColumns, kOutBuffers * kStagingBytes, kStore>;

  static constexpr int kStores = kSpec.stores;
  static constexpr int kBlockGroups = kScaleBlock / kGroupColumns;
  using Sinks = BlockSinks<kSpec, kFragmentLanes>;

  TGEMM_DEVICE void finish_block(Sinks (&sinks)[2], typename Out::Pairs& pairs, const OutCoord& corner) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      sinks[lower].finish(params_, corner.moved(fragment_row(lane_index(), lower), 0));
      if constexpr (kSpec.quantize) {
        static_assert(Out::Layout::kGroups == kBlockGroups);
#pragma unroll
        for (int i = 0; i < kBlockGroups; ++i) pairs[i][lower] = sinks[lower].quantized_pair(i);
      }
    }
  }

  template <class Input>
  TGEMM_DEVICE InputStaging<Input, kOutColumns> staging_of(int index) const {
    return InputStaging<Input, kOutColumns>(input_staging_ + index * kStagingBytes);
  }

  TGEMM_DEVICE void fetch_tile_inputs(const OutCoord& subtile, int group) const {
    Math::for_each_tile_input([&]<class Input>(Input /*input*/, int index) {
      if (index < kMostStagedInputs && group % InputStaging<Input, kOutColumns>::Layout::kGroups == 0)
        staging_of<Input>(index).fetch(params_, subtile.moved(0, group * kGroupColumns));
    });
  }

  template <class Table>
  TGEMM_DEVICE void evaluate(Outputs<kSpec> (&outputs)[2], const Accum<kSpec> (&accumulators)[kTileColumns / 2],
                             const Table& broadcasts, const typename Math::Row& row, const OutCoord& subtile, int group,
                             int lower) const {
    const int column = fragment_column(lane_index(), group);
    typename Math::Element inputs[2];
#pragma unroll
    for (int element = 0; element < 2; ++element) {
      auto& input = inputs[element];
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        input.sums[half] = accumulators[fragment_register(half * kGroups + group, lower, element)];
      input.column = broadcasts.column(column + element);
      Math::for_each_tile_input([&]<class Input>(Input /*input*/, int index) {
        const OutCoord own = subtile.moved(fragment_row(lane_index(), lower), column + element);
        const Coord inside{own.batch, min(own.row, own.row_end - 1), min(own.column, params_.n - 1)};
        input.tiles[index] = index < kMostStagedInputs
                                 ? staging_of<Input>(index).template at<Broadcast<kSpec>>(group, lower, element)
                                 : Input::template load<Broadcast<kSpec>>(params_, inside);
      });
    }
#pragma unroll
    for (int element = 0; element < 2; ++element) outputs[element] = Math::values(params_, row, inputs[element]);
  }

  const EpilogueParams& params_;
  const TensorMap& out_map_;
  Out out_;
  uint8_t* input_staging_;
};

// The row of its tile at which a warp's subtile starts, for the warpgroup's instruction `mma_row`.
template <Tile kTile>
TGEMM_DEVICE int subtile_row(int consumer_warp, int mma_row) {
  constexpr int kMmaRows = mma_rows(kTile);
  return (consumer_warp / kWarpgroupWarps * kMmaRows + mma_row) * kWgmmaRows +
         consumer_warp % kWarpgroupWarps * kSubtileRows;
}

// The Epilogue of one warp, straight from its fragments. It waits for no other warp, except to stage.
template <GemmSpec kSpec>
class FragmentEpilogue {
 public:
  static constexpr int kStagedRows = kSpec.tile.m;
  static constexpr int kStagedPitch = kSpec.tile.n + kGroupColumns;  // against bank conflicts
  static constexpr int kMmaRows = mma_rows(kSpec.tile);
  using Value = Accum<kSpec.epilogue>;
  using Accumulator = Value[kMmaRows][kSpec.tile.n / 2];

  // `stored` counts the warp's staging buffers across tiles.
  TGEMM_DEVICE FragmentEpilogue(const Accumulator& accumulator, const Sm90Params& params, int consumer, int warp,
                                uint32_t& stored)
      : accumulator_(accumulator),
        params_(params),
        warp_(warp),
        staging_(shared_memory + kStaging + (consumer * kWarps + warp) * kWarpStagingBytes),
        stored_(stored) {}

  TGEMM_DEVICE void finish(const OutTile<kSpec>& tile) const {
    SubtileEpilogue<kSpec.epilogue, kSpec.tile.n, kOutBuffers, kStore> subtiles(params_.gemm.epilogue, params_.out_map,
                                                                                staging_, stored_);
#pragma unroll
    for (int i = 0; i < kMmaRows; ++i)
      subtiles.store(accumulator_[i], tile.origin, subtile_row<kSpec.tile>(warp_, i), tile.broadcasts);
  }

  // Partial sums are read in whole quads, so all of a quad that starts inside the output is written.
  template <class Stride>
  TGEMM_DEVICE void write_partials(const OutTile<kSpec>& tile, const PartialTile<Value, Stride>& target) const {
    constexpr int kGroups = kSpec.out_columns() / kGroupColumns;
    constexpr int kHalves = kSpec.epilogue.halves();
#pragma unroll
    for (int i = 0; i < 2 * kMmaRows; ++i) {
      const int row = subtile_row<kSpec.tile>(warp_, i / 2) + fragment_row(lane_index(), i % 2);
      if (!tile.origin.moved(row, 0).has_row()) continue;
      Value* const first = target.data + row * target.row_stride + fragment_column(lane_index(), 0);
      const int columns_left = static_cast<int>(params_.gemm.epilogue.n - tile.origin.column) -
                               fragment_column(lane_index(), 0) / kQuad * kQuad;
#pragma unroll
      for (int group = 0; group < kHalves * kGroups; ++group) {
        const int column = group % kGroups * kGroupColumns;
        if (column < columns_left)
          *reinterpret_cast<Pair*>(first + group / kGroups * target.half_stride + column) = pair(i / 2, group, i % 2);
      }
    }
  }

  // By TMA, to which the workspace is a batch with a matrix for each split.
  TGEMM_DEVICE void write_for_reduce(const OutTile<kSpec>& tile) const {
    using Out = OutStaging<kSpec.epilogue.accumulator, kSpec.tile.n, kOutBuffers * kStagingBytes, Store::tma>;
    constexpr int kGroups = Out::Layout::kGroups;
    Out out(staging_, stored_);
    OutCoord origin = tile.origin;
    origin.batch = {{tile.work.matrix + tile.work.split * params_.matrices, 0, 0}};
#pragma unroll
    for (int i = 0; i < kMmaRows; ++i) {
      const OutCoord subtile = origin.moved(subtile_row<kSpec.tile>(warp_, i), 0);
      if (!subtile.has_row()) continue;
#pragma unroll
      for (int first = 0; first < kSpec.tile.n / kGroupColumns; first += kGroups) {
        typename Out::Pairs pairs;
#pragma unroll
        for (int j = 0; j < 2 * kGroups; ++j) pairs[j / 2][j % 2] = bit_cast<uint64_t>(pair(i, first + j / 2, j % 2));
        out.store(pairs, subtile.moved(0, first * kGroupColumns), params_.gemm.epilogue, params_.out_map);
      }
    }
  }

  // A CTA of a cluster split has one unit of work, so the pipeline's stages are free to hold all of its rows.
  template <class Visit>
  TGEMM_DEVICE void stage(const OutTile<kSpec>& tile, Visit visit) const {
    static_assert(kStagedRows * kStagedPitch * sizeof(Value) <= kStaging);
    auto* const rows = reinterpret_cast<Value*>(shared_memory);
    sync_consumer<kSpec>();  // the other warps may still be reading the stages
    write_partials(tile, PartialTile<Value, int>{rows, kStagedPitch, kSpec.out_columns()});
    visit(0, rows);
  }

 private:
  using Pair = Vector<Value, 2>;
  static constexpr Store kStore = !kSpec.tma_store ? Store::plain
                                  : kSpec.grouped  ? Store::tma_inside_group
                                                   : Store::tma;
  static constexpr int kWarps = kSpec.tile.warps();
  static constexpr int kStaging = Sm90Memory(kSpec).staging;
  static constexpr int kOutBuffers = Sm90Memory(kSpec).out_buffers;
  static constexpr int kWarpStagingBytes = Sm90Memory(kSpec).warp_buffers * kStagingBytes;

  TGEMM_DEVICE Pair pair(int mma_row, int group, int lower) const {
    const auto& fragment = accumulator_[mma_row];
    Pair sums{{fragment[fragment_register(group, lower, 0)], fragment[fragment_register(group, lower, 1)]}};
    if constexpr (kSpec.promote) sums = {{ptx::in_another_register(sums.at[0]), ptx::in_another_register(sums.at[1])}};
    return sums;
  }

  const Accumulator& accumulator_;
  const Sm90Params& params_;
  int warp_;
  uint8_t* staging_;
  uint32_t& stored_;
};

}  // namespace tgemm
