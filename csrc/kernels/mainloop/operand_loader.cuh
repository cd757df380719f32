#pragma once

#include "kernels/ptx/tma.cuh"

namespace tgemm {

// Brings the tiles of one operand, kRows of M or N by one step of K, into pipeline stages. A tile of a gated weight
// has two halves, from the gate and the up columns, so that one thread ends up with both sums of an output.
template <int kRows, int kStepK, Major kMajor, int kHalves>
class OperandLoader {
 public:
  TGEMM_DEVICE OperandLoader(const TensorMap& map, const OperandParams& params, bool shared, uint32_t half_distance)
      : map_(map),
        params_(params),
        policy_(ptx::l2_policy(params.read_once)),
        half_distance_(half_distance),
        shared_(shared) {}

  TGEMM_DEVICE void aim(const BatchIndex& batch, uint32_t tile) {
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) batch_.at[i] = batch.at[i] & params_.batch_mask.at[i];
    first_row_ = tile * kHalfRows;
  }

  TGEMM_DEVICE void load(uint32_t target, uint32_t step, uint32_t barrier) const {
    if (shared_) {
      constexpr int kBoxRows = kRows / boxes_per_tile(kRows, kMajor, kHalves, true);
#pragma unroll
      for (uint32_t first = 0; first < kRows; first += 2 * kBoxRows) {
        const uint32_t row = first + blockIdx.x % 2 * kBoxRows;
        if (row < kRows) ptx::tma_load_to_pair(target + row * kStepBytes, map_, box(row, step), barrier, policy_);
      }
    } else {
#pragma unroll
      for (uint32_t row = 0; row < kRows; row += kOwnBoxRows) {
        ptx::tma_load(target + row * kStepBytes, map_, box(row, step), barrier, policy_);
      }
    }
  }

  // For a tile that is not shared.
  TGEMM_DEVICE void prefetch(uint32_t step) const {
#pragma unroll
    for (uint32_t row = 0; row < kRows; row += kOwnBoxRows) ptx::tma_prefetch(map_, box(row, step), policy_);
  }

 private:
  static constexpr uint32_t kHalfRows = kRows / kHalves;
  static constexpr uint32_t kOwnBoxRows = kRows / boxes_per_tile(kRows, kMajor, kHalves, false);

  TGEMM_DEVICE ptx::Box box(uint32_t tile_row, uint32_t step) const {
    const bool up = kHalves == 2 && tile_row >= kHalfRows;
    const uint32_t row = first_row_ + tile_row + (up ? half_distance_ - kHalfRows : 0);
    const uint32_t k = step * kStepK;
    return kMajor == Major::k ? ptx::Box{k, row, batch_} : ptx::Box{row, k, batch_};
  }

  const TensorMap& map_;
  const OperandParams& params_;
  uint64_t policy_;
  uint32_t half_distance_;
  bool shared_;
  BatchIndex batch_{};
  uint32_t first_row_ = 0;
};

}  // namespace tgemm
