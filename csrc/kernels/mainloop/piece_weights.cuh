// How a lane adds its sums of one piece to the total. A piece is one step of 64 rows by one wgmma's columns.
#pragma once

#include "abi/sm90.h"
#include "kernels/mainloop/block_scales.cuh"
#include "kernels/ptx/warpgroup.cuh"
#include "kernels/tile/panel_layout.h"

namespace tgemm {

// One for each of a lane's two rows and each segment of columns that share a scale.
template <GemmSpec kSpec>
struct PieceWeights {
  static constexpr int kSegment = ScaleTable<kSpec>::kSegment;
  static constexpr bool kByColumn = kSegment == 1;  // then those scales stay in the table
  static constexpr int kSegments = held_segments(kSpec);

  float at[2][kSegments];

  template <class Partial>
  TGEMM_DEVICE void add(float (&sums)[kSpec.tile.n / 2], const Partial& partial, int first_column,
                        const ScaleTable<kSpec>& table) const {
#pragma unroll
    for (int i = 0; i < wgmma_columns(kSpec) / 2; ++i) {
      const int group = i / 4;
      float weight = at[i / 2 % 2][kByColumn ? 0 : group * kGroupColumns / kSegment];
      if constexpr (kByColumn) weight *= table.of_column(first_column + fragment_column(lane_index(), group) + i % 2);
      float& sum = sums[first_column / 2 + i];
      sum = fma(static_cast<float>(partial[i]), weight, sum);
    }
    ptx::pin(sums);
  }
};

// The weights' factors. They are multiplied a piece after they are read, so nothing waits for shared memory.
template <GemmSpec kSpec>
class PieceScales {
 public:
  using Weights = PieceWeights<kSpec>;

  TGEMM_DEVICE PieceScales(const ScaleTable<kSpec>& table, int first_row, int first_column) {
#pragma unroll
    for (int i = 0; i < 2; ++i) of_rows_[i] = table.of_row(first_row + fragment_row(0, i));
#pragma unroll
    for (int i = 0; i < Weights::kSegments; ++i)
      of_segments_[i] = Weights::kByColumn ? 1 : table.of_column(first_column + i * Weights::kSegment);
  }

  TGEMM_DEVICE Weights weights() const {
    Weights weights{};
#pragma unroll
    for (int i = 0; i < 2 * Weights::kSegments; ++i) weights.at[i % 2][i / 2] = of_rows_[i % 2] * of_segments_[i / 2];
    if constexpr (kSpec.block_scales.any()) ptx::pin(weights.at);
    return weights;
  }

 private:
  float of_rows_[2]{};
  float of_segments_[Weights::kSegments]{};
};

}  // namespace tgemm
