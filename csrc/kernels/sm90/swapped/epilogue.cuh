// What a consumer does with accumulators that hold the tile's transpose.
#pragma once

#include "device/epilogue/arithmetic.cuh"
#include "device/epilogue/staged.cuh"
#include "kernels/sm90/staging.cuh"
#include "kernels/sm90/swapped/weight_reader.cuh"

namespace tgemm {

// The Epilogue of swapped operands. Any call can take the StagedEpilogue, which transposes the sums in shared memory.
// With kSpec.tma_store they are finished in registers instead, and stmatrix transposes the 16-bit results.
// Every sum is too small by the factor kUnbias.
template <GemmSpec kSpec, uint64_t kUnbias>
class SwappedEpilogue {
 public:
  static constexpr int kStagedRows = Sm90Memory(kSpec).round_rows;
  static constexpr int kStagedPitch = swapped_pitch(kSpec.tile);
  using Value = Accum<kSpec.epilogue>;
  using Accumulator = Value[swapped_mmas(kSpec.tile)][kSpec.tile.m / 2];

  // `warp` counts within the slice.
  TGEMM_DEVICE SwappedEpilogue(const Accumulator& accumulator, const Sm90Params& params, int slice, int warp)
      : accumulator_(accumulator), params_(params), slice_(slice), warp_(warp) {}

  TGEMM_DEVICE void finish(const OutTile<kSpec>& tile) const {
    if constexpr (kSpec.tma_store) finish_in_registers(tile);
    else staged().finish(tile);
  }

  // A tile's splits are the last work of a CTA, so no staging buffer is written after them.
  template <class Stride>
  TGEMM_DEVICE void write_partials(const OutTile<kSpec>& tile, const PartialTile<Value, Stride>& target) const {
    if (kSpec.tma_store && stores()) ptx::tma_store_wait<0>();
    staged().write_partials(tile, target);
  }

  TGEMM_DEVICE void write_for_reduce(const OutTile<kSpec>& tile) const { staged().write_for_reduce(tile); }

  template <class Visit>
  TGEMM_DEVICE void stage(const OutTile<kSpec>& tile, Visit visit) const {
    staged().stage(tile, visit);
  }

 private:
  using Rows = WeightRows<kSpec>;
  using Math = Arithmetic<kSpec.epilogue>;
  static constexpr int kTokens = kSpec.tile.m;
  static constexpr int kMmas = swapped_mmas(kSpec.tile);
  static constexpr int kHalves = Math::kHalves;
  using Columns = typename Math::Column[2 / kHalves];
  static constexpr int kStaging = kSpec.split_mode == SplitMode::cluster ? 0 : Sm90Memory(kSpec).staging;

  TGEMM_DEVICE Value sum(int mma, int group, int lower, int element) const {
    const Value value = accumulator_[mma][fragment_register(group, lower, element)];
    if constexpr (kUnbias == 1) return value;
    else return value * static_cast<float>(kUnbias);
  }

  TGEMM_DEVICE auto staged() const {
    const auto store = [this](uint32_t first_token, Value* rows) {
      constexpr int kGroups = kStagedRows / kGroupColumns;
      Value* const own = rows + (slice_ * kStagedRows + fragment_column(lane_index(), 0)) * kStagedPitch +
                         Rows::of_warp(warp_).of_lane(0, 0);
#pragma unroll
      for (int round = 0; round < kTokens; round += kStagedRows) {
        if (kStagedRows < kTokens && round != first_token) continue;
#pragma unroll
        for (int i = 0; i < kMmas * kGroups * 4; ++i) {
          const int mma = i / (4 * kGroups);
          const int group = i / 4 % kGroups;
          const int lower = i / 2 % 2;
          own[(group * kGroupColumns + i % 2) * kStagedPitch + mma * Rows::kToNextMma + lower * Rows::kToLower] =
              sum(mma, round / kGroupColumns + group, lower, i % 2);
        }
      }
    };
    return StagedEpilogue<kSpec, kStagedRows, kStagedPitch, decltype(store)>(shared_memory + kStaging, store);
  }

  // One thread of each warpgroup starts its stores, and so can wait for them.
  TGEMM_DEVICE bool stores() const { return warp_ % kWarpgroupWarps == 0 && lane_index() == 0; }

  TGEMM_DEVICE void wait_for_stores(int warpgroup) const {
    if (stores()) ptx::tma_store_wait<0>();
    ptx::sync_warpgroup(kConsumerBarrier + 1 + warpgroup);
  }

  // A warpgroup's columns of the output leave a box of tokens at a time. It fills one buffer while TMA reads the other.
  TGEMM_DEVICE void finish_in_registers(const OutTile<kSpec>& tile) const {
    constexpr int kBoxTokens = swapped_box_tokens(kSpec.tile);
    constexpr int kBoxColumns = kWgmmaRows / kHalves;
    constexpr int kBufferBytes = kBoxTokens * kBoxColumns * 2;
    constexpr int kWarpColumns = Rows::kToNextMma;
    constexpr int kVectors = kWarpColumns / kGroupColumns;  // of a token, in this warp
    constexpr int kStepGroups = 4 / kVectors;               // of 8 tokens, in one stmatrix
    constexpr int kBoxes = ceil_div(kTokens, kBoxTokens);
    static_assert(kMmas == 1 && kTokens >= kBoxTokens && (!kSpec.grouped || kTokens % (2 * kBoxTokens) == 0));
    using Layout = StagingLayout<16, 2 * kBoxColumns>;

    const int warpgroup = warp_ / kWarpgroupWarps;
    const uint32_t buffers = shared_address(shared_memory) + kStaging + warpgroup * 2 * kBufferBytes;
    const int matrix = lane_index() / 8;
    const uint32_t own = buffers + Layout::offset(matrix / kVectors * kGroupColumns + lane_index() % 8,
                                                  warp_ % kWarpgroupWarps * kWarpColumns + matrix % kVectors * 8);
    Columns columns;
#pragma unroll
    for (int lower = 0; lower < 2 / kHalves; ++lower)
      columns[lower] = tile.broadcasts.column(Rows::of_warp(warp_).of_lane(0, lower));

    // The tile before may have ended in the first buffer.
    if constexpr (kBoxes % 2 == 1 || kSpec.varies_by_launch()) wait_for_stores(warpgroup);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int buffer = box % 2 * kBufferBytes;
      // A box must not reach into the next tile, so the last may repeat some tokens.
      const int first_token = min(box * kBoxTokens, kTokens - kBoxTokens);
      const OutCoord corner = tile.origin.moved(first_token, warpgroup * kBoxColumns);
      if (kSpec.grouped && box % 2 == 0 && !corner.has_row()) break;  // the next tile starts with the first buffer
      if (kSpec.varies_by_launch() && !tile.origin.moved(box * kBoxTokens, 0).has_row()) break;
#pragma unroll
      for (int token = 0; token < kBoxTokens; token += kStepGroups * kGroupColumns) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] = pair(tile, columns, (first_token + token) / kGroupColumns + i / kVectors, i % kVectors);
        ptx::stmatrix<true>(own + buffer + token * 2 * kBoxColumns, pairs[0], pairs[1], pairs[2], pairs[3]);
      }
      ptx::fence_for_tma();
      wait_for_stores(warpgroup);
      if ((kSpec.grouped || kSpec.varies_by_launch()) && corner.row + kBoxTokens > corner.row_end) {
        store_vectors<kSpec.epilogue.out, 2 * kBoxColumns, kWarpgroupThreads>(
            shared_memory + kStaging + warpgroup * 2 * kBufferBytes + buffer, corner, params_.gemm.epilogue,
            threadIdx.x % kWarpgroupThreads);
      } else if (stores()) {
        const BatchIndex batch = kSpec.grouped ? BatchIndex{} : corner.batch;
        ptx::tma_store(params_.out_map, {corner.column, corner.row, batch}, buffers + buffer);
      }
    }
  }

  // One column's outputs for the lane's two tokens of `group`.
  TGEMM_DEVICE uint32_t pair(const OutTile<kSpec>& tile, const Columns& columns, int group, int lower) const {
    const auto output = [&](int element) {
      typename Math::Element input{.column = columns[lower]};
#pragma unroll
      for (int half = 0; half < kHalves; ++half) input.sums[half] = sum(0, group, lower + half, element);
      return Math::values(params_.gemm.epilogue, tile.broadcasts.row(fragment_column(lane_index(), group) + element),
                          input)
          .at[0];
    };
    return convert_pair<kSpec.epilogue.out>(output(0), output(1));
  }

  const Accumulator& accumulator_;
  const Sm90Params& params_;
  int slice_;
  int warp_;
};

}  // namespace tgemm
