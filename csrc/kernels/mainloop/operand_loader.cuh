#pragma once

#include "kernels/ptx/tma.cuh"

namespace tgemm {

// The blocks of a cluster that need the same tile of an operand. They take turns, a step each, to load it for all.
struct Sharers {
  uint32_t count;
  uint32_t own_turn;
  uint32_t ranks;  // a bit for each
};

// Brings the tiles of one operand, kRows of M or N by one step of K, into pipeline stages. A tile of a gated weight
// has two halves, from the gate and the up columns, so that one thread ends up with both sums of an output.
//
// TMA fills rows past the edge with zeros, but the whole GPU manages only about six such rows a nanosecond. So they
// are not loaded: wgmma multiplies whatever the stage holds there, and the epilogue drops those results.
template <int kRows, int kStepK, Major kMajor, int kHalves>
class OperandLoader {
 public:
  TGEMM_DEVICE OperandLoader(const OperandMaps& maps, const OperandParams& params, const Sharers& sharers)
      : maps_(maps), params_(params), sharers_(sharers), policy_(ptx::l2_policy(params.streamed)) {}

  // Returns how many bytes each step of this tile brings.
  TGEMM_DEVICE uint32_t aim(const BatchIndex& batch, uint32_t tile) {
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) batch_.at[i] = batch.at[i] & params_.batch_mask.at[i];
    first_row_ = tile * kHalfRows;
    rows_ = min(kHalfRows, params_.rows - min(first_row_, params_.rows));
    map_ = kMajor == Major::k && rows_ < kHalfRows ? &maps_.edge : &maps_.whole;
    return kHalves * (kMajor == Major::k ? rows_ : round_up(rows_, kBoxRows)) * kStepBytes;
  }

  TGEMM_DEVICE void load(uint32_t target, uint32_t step, uint32_t barrier) {
    if (sharers_.count == 1) {
      for_each_box(step, [&](uint32_t offset, const ptx::Box& box) {
        ptx::tma_load(target + offset, *map_, box, barrier, policy_);
      });
      return;
    }
    if (turn_ == sharers_.own_turn) {
      for_each_box(step, [&](uint32_t offset, const ptx::Box& box) {
        ptx::tma_multicast(target + offset, *map_, box, barrier, sharers_.ranks, policy_);
      });
    }
    if (++turn_ == sharers_.count) turn_ = 0;
  }

 private:
  static constexpr uint32_t kHalfRows = kRows / kHalves;
  static constexpr uint32_t kBoxRows = kMajor == Major::k ? kHalfRows : kMnMajorBox;

  template <class Visit>
  TGEMM_DEVICE void for_each_box(uint32_t step, Visit visit) const {
    const uint32_t k = step * kStepK;
#pragma unroll
    for (uint32_t in_tile = 0; in_tile < kRows; in_tile += kBoxRows) {
      const uint32_t in_half = in_tile % kHalfRows;
      const uint32_t row = first_row_ + in_half + in_tile / kHalfRows * params_.rows;
      if (in_half >= rows_) continue;
      visit(in_tile * kStepBytes, kMajor == Major::k ? ptx::Box{k, row, batch_} : ptx::Box{row, k, batch_});
    }
  }

  const OperandMaps& maps_;
  const OperandParams& params_;
  Sharers sharers_;
  uint64_t policy_;
  uint32_t turn_ = 0;
  const TensorMap* map_ = nullptr;
  BatchIndex batch_{};
  uint32_t first_row_ = 0;
  uint32_t rows_ = 0;  // of each half that lie inside the operand
};

}  // namespace tgemm
