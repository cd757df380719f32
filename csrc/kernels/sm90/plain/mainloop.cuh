// The consumers' side of the pipeline: warpgroups multiply its stages into accumulators.
#pragma once

#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/plain/epilogue.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tgemm {

// One for each of a lane's two rows and each segment of columns that share a scale.
template <GemmSpec kSpec>
struct MmaWeights {
  static constexpr int kSegment = ScaleTable<kSpec>::kSegment;
  static constexpr bool kByColumn = kSegment == 1;  // then those scales stay in the table
  static constexpr int kSegments = held_segments(kSpec);

  float at[2][kSegments];

  template <class Partial>
  TGEMM_DEVICE void add(float (&accumulators)[kSpec.tile.n / 2], const Partial& partial, int first_column,
                        const ScaleTable<kSpec>& table) const {
#pragma unroll
    for (int i = 0; i < wgmma_columns(kSpec) / 2; ++i) {
      const int group = i / 4;
      float weight = at[i / 2 % 2][kByColumn ? 0 : group * kGroupColumns / kSegment];
      if constexpr (kByColumn) weight *= table.of_column(first_column + fragment_column(lane_index(), group) + i % 2);
      float& sum = accumulators[first_column / 2 + i];
      sum = fma(static_cast<float>(partial[i]), weight, sum);
    }
    ptx::fence_operand(accumulators);
  }
};

// The weights' factors. They are multiplied an instruction after they are read, so nothing waits for shared memory.
template <GemmSpec kSpec>
class MmaScales {
 public:
  using Weights = MmaWeights<kSpec>;

  TGEMM_DEVICE MmaScales(const ScaleTable<kSpec>& table, int first_row, int first_column) {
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
    if constexpr (kSpec.block_scales.any()) ptx::fence_operand(weights.at);
    return weights;
  }

 private:
  float of_rows_[2]{};
  float of_segments_[Weights::kSegments]{};
};

// One warpgroup's side of the pipeline.
template <GemmSpec kSpec, class Atom>
class Sm90Mainloop {
 public:
  static constexpr int kMmaRows = mma_rows(kSpec.tile);
  using Accumulator = Accum<kSpec.epilogue>[kMmaRows][kSpec.tile.n / 2];

  TGEMM_DEVICE Sm90Mainloop(const GemmParams& params, uint32_t consumer, int consumer_warp)
      : cluster_ctas_(params.schedule.cluster_ctas.value),
        consumer_(consumer),
        warp_(consumer_warp),
        first_a_(TileAddress::at(consumer_warp / kWarpgroupWarps * kMmaRows * kMmaRowBytes)),
        first_b_(TileAddress::at(kABytes)),
        first_row_(subtile_row<kSpec.tile>(consumer_warp, 0) + fragment_row(lane_index(), 0)),
        turn_(consumer ^ 1) {}

  TGEMM_DEVICE void multiply(Accumulator& accumulators, const WorkTile& work) {
    take_turn();
    if constexpr (kSpec.grouped) {
      // A group's tile may have no rows for this warpgroup, or for its second instruction.
      clear(accumulators);
      ptx::fence_operand(accumulators);
      const int rows = __shfl_sync(~0U, static_cast<int>(work.row_end - work.row), 0) -
                       subtile_row<kSpec.tile>(warp_ / kWarpgroupWarps * kWarpgroupWarps, 0);
      if (rows <= 0 || (kSpec.combines && work.k_tiles == 0)) return pass_over(work.k_tiles);
      if (kMmaRows > 1 && rows <= kWgmmaRows) return multiply_rows<1>(accumulators, work.k_tiles);
    }
    multiply_rows<kMmaRows>(accumulators, work.k_tiles);
  }

  TGEMM_DEVICE FragmentEpilogue<kSpec> epilogue(const Accumulator& accumulator, const Sm90Params& params) {
    return {accumulator, params, static_cast<int>(consumer_), warp_, buffers_stored_};
  }

  // Passes over the stages of the other consumer's tile.
  TGEMM_DEVICE void skip(const WorkTile& work) { pipeline_.skip(work.k_tiles); }

 private:
  static constexpr uint32_t kMmaRowBytes = kWgmmaRows * kSwizzleBytes;
  static constexpr uint32_t kABytes = Sm90Memory(kSpec).a_bytes;
  static constexpr uint32_t kStageBytes = Sm90Memory(kSpec).stage_bytes;
  static constexpr int kMmaColumns = kSpec.tile.n / Atom::kColumns;
  static constexpr bool kTakesTurns = kSpec.tile.consumers == 2;
  using Scales = MmaScales<kSpec>;
  using Weights = MmaWeights<kSpec>;

  TGEMM_DEVICE void take_turn() {
    if constexpr (kTakesTurns) {
      ptx::mbarrier_wait(Barriers<kSpec>::turn(consumer_), turn_);
      turn_ ^= 1;
    }
  }

  TGEMM_DEVICE void pass_turn() const {
    if (kTakesTurns && lane_index() == 0) ptx::mbarrier_arrive(Barriers<kSpec>::turn(consumer_ ^ 1));
  }

  TGEMM_DEVICE void start(typename Atom::Fragment& accumulators, int mma_row, int first_column, bool accumulate) const {
    Atom::start_k_tile(accumulators, first_a_.after(pipeline_.stage(), kStageBytes).after(mma_row, kMmaRowBytes),
                       first_b_.after(pipeline_.stage(), kStageBytes).after(first_column, kSwizzleBytes), accumulate);
  }

  template <int kUsed>
  TGEMM_DEVICE void multiply_rows(Accumulator& accumulators, uint32_t k_tiles) {
    if constexpr (kSpec.promote) multiply_and_promote<kUsed>(accumulators, k_tiles);
    else multiply_in_place<kUsed>(accumulators, k_tiles);
  }

  TGEMM_DEVICE void pass_over(uint32_t k_tiles) {
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      pipeline_.wait_until_full();
      __syncwarp();  // a lane that fell a whole round behind would miss the phase
      pipeline_.release(pipeline_.stage(), cluster_ctas_);
      pipeline_.advance();
    }
    pass_turn();
  }

  // One k-tile stays in flight while the next is issued, so the tensor cores never drain.
  template <int kUsed>
  TGEMM_DEVICE void multiply_in_place(Accumulator& accumulators, uint32_t k_tiles) {
    // Before 12.9, ptxas serialises a wgmma whose accumulators start undefined, though the first ignores them.
    if constexpr (kNvrtcVersion < 1209 && !kSpec.grouped) clear(accumulators);
    uint32_t in_flight = 0;
#pragma unroll 1
    for (uint32_t k_tile = 0; k_tile < k_tiles; ++k_tile) {
      pipeline_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kUsed; ++i) start(accumulators[i], i, 0, k_tile > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (k_tile > 0) pipeline_.release(in_flight, cluster_ctas_);
      in_flight = pipeline_.stage();
      pipeline_.advance();
    }
    pass_turn();
    ptx::wgmma_wait<0>();
    pipeline_.release(in_flight, cluster_ctas_);
    ptx::fence_operand(accumulators);
  }

  // Each k-tile starts from zero and is added in fp32: fp8 instructions keep few accumulator bits, and block scales
  // weigh each k-tile. While this warpgroup adds, another of its consumer has the tensor cores. That leaves no time for
  // anything else, so what the next wgmma needs is fetched while this one runs.
  template <int kUsed>
  TGEMM_DEVICE void multiply_and_promote(Accumulator& accumulators, uint32_t k_tiles) {
    if constexpr (!kSpec.grouped) clear(accumulators);
    Scales next = wait_for_scales();
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
      const Pipeline<kSpec> current = pipeline_;
#pragma unroll
      for (int mma = 0; mma < kUsed * kMmaColumns; ++mma) {
        const bool last = mma == kUsed * kMmaColumns - 1;
        typename Atom::Fragment partial;
        ptx::wgmma_fence();
        start(partial, mma / kMmaColumns, first_column(mma), false);
        ptx::wgmma_commit();

        const Weights weights = next.weights();
        if (last) pipeline_.advance();
        if (!last) next = scales_of(mma + 1);
        else if (k_tiles > 1) next = wait_for_scales();

        ptx::wgmma_wait<0>();
        ptx::fence_operand(partial);
        if (last && !Weights::kByColumn) release(current);
        weights.add(accumulators[mma / kMmaColumns], partial, first_column(mma), current.scales());
        if (last && Weights::kByColumn) release(current);
      }
    }
    pass_turn();
  }

  TGEMM_DEVICE static constexpr int first_column(int mma) { return mma % kMmaColumns * Atom::kColumns; }

  TGEMM_DEVICE Scales scales_of(int mma) const {
    return {pipeline_.scales(), first_row_ + mma / kMmaColumns * kWgmmaRows, first_column(mma)};
  }

  TGEMM_DEVICE Scales wait_for_scales() const {
    pipeline_.wait_until_full();
    return scales_of(0);
  }

  TGEMM_DEVICE void release(const Pipeline<kSpec>& at) const {
    if constexpr (kSpec.block_scales.any()) __syncwarp();  // every lane has read its scales
    at.release(at.stage(), cluster_ctas_);
  }

  Pipeline<kSpec> pipeline_;
  uint32_t cluster_ctas_;
  uint32_t consumer_;
  int warp_;
  uint32_t buffers_stored_ = 0;
  TileAddress first_a_, first_b_;  // in stage 0
  int first_row_;                  // of this lane, in the tile
  uint32_t turn_;                  // the parity to wait for: consumer 0 goes first
};

}  // namespace tgemm
