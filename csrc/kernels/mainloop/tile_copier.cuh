#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/tile/copy_map.h"
#include "kernels/tile/element.cuh"
#include "kernels/tile/place.cuh"

namespace tgemm {

// One thread's share of bringing an operand's tiles into the stages, with zeros past the edges. Without cp.async,
// a tile waits in registers between `start` and `finish`.
template <GemmSpec kSpec, bool kIsB, bool kAsync>
class TileCopier {
 public:
  // The tile's K is `k_units` long, from `first_k`.
  TGEMM_DEVICE TileCopier(const MultistageParams& params, const Place& tile, uint32_t first_k, uint32_t k_units)
      : view_(kIsB ? params.b : params.a), rows_(kIsB ? params.gemm.epilogue.n : params.gemm.epilogue.m) {
    constexpr CopyMap kMap(kSpec, kIsB);
    constexpr StageLayout kLayout = layout();
    const Spot spot = kMap.start(static_cast<int>(threadIdx.x));
    const uint32_t row = (kIsB ? tile.column : tile.row) + spot.row;
    source_ = Place{tile.batch, row, 0}.in<const Unit>(view_) + k_distance(first_k + spot.k_byte / kSize);
    target_ = kLayout.offset(spot);
    rows_left_ = static_cast<int32_t>(rows_ - row);
    k_left_ = static_cast<int32_t>(k_units) - spot.k_byte / kSize;
    busy_ = kMap.keeps_all_busy() || kMap.holds(spot);
  }

  // Starts one of `shares` of the copies into the tile at `offset`. Spread over the math, they queue less.
  TGEMM_DEVICE void start(int offset, int share, int shares) {
    if (!busy_) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if ((kAsync ? i * shares / kCopies : 0) != share) continue;
      const Spot step = step_of(i);
      const int k = step.k_byte / kSize;
      const bool valid = step.row < rows_left_ && k < k_left_;
      const Unit* const source = source_ + row_distance(step.row + half_of(i) * rows_) + k_distance(k);
      if constexpr (kAsync) {
        ptx::copy_async<sizeof(Piece)>(shared_address(shared_memory) + target_of(offset, i), source, valid);
      } else {
        held_[i] = valid ? *reinterpret_cast<const Piece*>(source) : Piece{};
      }
    }
  }

  // After the last share. The next `start` takes the next tile along K.
  TGEMM_DEVICE void finish(int offset) {
    if (!kAsync && busy_) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) *reinterpret_cast<Piece*>(shared_memory + target_of(offset, i)) = held_[i];
    }
    source_ += k_distance(kStageUnits);
    k_left_ -= kStageUnits;
  }

 private:
  static constexpr OperandSpec kOperand = kIsB ? kSpec.b : kSpec.a;
  using Unit = Bits<kOperand.type>;
  using Piece = Unsigned<kOperand.copy_bytes>;
  static constexpr int kSize = sizeof(Unit);
  static constexpr int kStageUnits = kSpec.tile.k_bytes / kSize;
  static constexpr int kHalfCopies = CopyMap(kSpec, kIsB).copies();
  static constexpr int kCopies = (kIsB ? kSpec.epilogue.halves() : 1) * kHalfCopies;

  static constexpr StageLayout layout() {
    constexpr MultistageMemory kMemory(kSpec);
    return kIsB ? kMemory.b : kMemory.a;
  }

  TGEMM_DEVICE static int half_of(int copy) { return copy / kHalfCopies; }

  TGEMM_DEVICE static Spot step_of(int copy) {
    constexpr CopyMap kMap(kSpec, kIsB);
    return kMap.copy(copy % kHalfCopies);
  }

  TGEMM_DEVICE int target_of(int offset, int copy) const {
    constexpr StageLayout kLayout = layout();
    constexpr int kHalfRows = kSpec.out_columns();
    const Spot step = step_of(copy);
    return kLayout.moved(offset + target_, {step.row + half_of(copy) * kHalfRows, step.k_byte});
  }

  TGEMM_DEVICE int64_t row_distance(uint32_t rows) const {
    if constexpr (kOperand.major == Major::mn) return rows;
    else return rows * view_.row_stride;
  }

  TGEMM_DEVICE int64_t k_distance(uint32_t units) const {
    if constexpr (kOperand.major == Major::mn) return units * view_.column_stride;
    else if constexpr (kOperand.interleaved) return units / kRunUnits * view_.batch_stride[0] + units % kRunUnits;
    else return units;
  }

  const View& view_;
  uint32_t rows_;  // of one half
  const Unit* source_;
  int target_;
  int32_t rows_left_;
  int32_t k_left_;
  bool busy_;
  Piece held_[kCopies];
};

}  // namespace tgemm
