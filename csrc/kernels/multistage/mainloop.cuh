// All threads both copy and multiply: operand tiles move through a ring of stages in shared memory, and fragments
// through two sets of registers, so that each load has math to hide behind.
#pragma once

#include "device/layout/element.cuh"
#include "device/ptx/memory.cuh"
#include "device/scheduler/schedule.h"
#include "kernels/multistage/lane_maps.h"
#include "kernels/multistage/warp_tile.cuh"

namespace tgemm {

// One thread's share of bringing an operand's tiles into the stages, with zeros past the edges. Without cp.async,
// a tile waits in registers between `start` and `finish`.
template <GemmSpec kSpec, bool kIsB, bool kAsync>
class TileCopier {
 public:
  // The tile's K is `k` long, from `first_k`.
  TGEMM_DEVICE TileCopier(const StridedParams& params, const OutCoord& tile, uint32_t first_k, uint32_t k)
      : view_(kIsB ? params.b : params.a), rows_(kIsB ? params.gemm.epilogue.n : tile.row_end) {
    constexpr CopyMap kMap(kSpec, kIsB);
    constexpr StageLayout kLayout = layout();
    const StageCoord coord = kMap.start(static_cast<int>(threadIdx.x));
    const uint32_t row = (kIsB ? tile.column : tile.row) + coord.row;
    if constexpr (kOperand.gathered) find_sources(params.gemm.epilogue.a_rows, tile, coord.row);
    source_ = Coord{tile.batch, kOperand.gathered ? 0 : in_operand(row, 0), 0}.in<const Unit>(view_) +
              k_distance(first_k / kPackValues * kPackUnits + coord.k_byte / kSize);
    target_ = kLayout.offset(coord);
    rows_left_ = static_cast<int32_t>(rows_ - row);
    k_left_ = static_cast<int32_t>(ceil_div(k, kPackValues) * kPackUnits) - coord.k_byte / kSize;
    busy_ = kMap.keeps_all_busy() || kMap.holds(coord);
  }

  // Starts one of `shares` of the copies into the tile at `offset`. Spread over the math, they queue less.
  TGEMM_DEVICE void start(int offset, int share, int shares) {
    if (!busy_) return;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if ((kAsync ? i * shares / kCopies : 0) != share) continue;
      const StageCoord delta = delta_of(i);
      const int k = delta.k_byte / kSize;
      const uint32_t row = kOperand.gathered ? sources_[delta.row] : in_operand(delta.row, half_of(i));
      const bool valid = (kOperand.gathered ? row != RowMap::kNone : delta.row < rows_left_) && k < k_left_;
      const Unit* const source = source_ + row_distance(row) + k_distance(k);
      if constexpr (kAsync) {
        ptx::copy_async<sizeof(Chunk)>(shared_address(shared_memory) + target_of(offset, i), source, valid);
      } else {
        held_[i] = valid ? *reinterpret_cast<const Chunk*>(source) : Chunk{};
      }
    }
  }

  // After the last share. The next `start` takes the next tile along K.
  TGEMM_DEVICE void finish(int offset) {
    if (!kAsync && busy_) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) *reinterpret_cast<Chunk*>(shared_memory + target_of(offset, i)) = held_[i];
    }
    source_ += k_distance(kStageUnits);
    k_left_ -= kStageUnits;
  }

 private:
  static constexpr OperandSpec kOperand = kIsB ? kSpec.b : kSpec.a;
  using Unit = Bits<kOperand.type>;
  using Chunk = Unsigned<kOperand.copy_bytes>;
  static constexpr int kSize = sizeof(Unit);
  static constexpr uint32_t kPackValues = values_per_pack(kOperand.type);
  static constexpr uint32_t kPackUnits = units_per_pack(kOperand.type);
  static constexpr int kStageUnits = units_of(kOperand.type, kSpec.tile.k);
  static constexpr int kHalfCopies = CopyMap(kSpec, kIsB).copies();
  static constexpr int kCopies = (kIsB ? kSpec.epilogue.halves() : 1) * kHalfCopies;

  static constexpr StageLayout layout() {
    constexpr MultistageMemory kMemory(kSpec);
    return kIsB ? kMemory.b : kMemory.a;
  }

  TGEMM_DEVICE void find_sources(const RowMap& a_rows, const OutCoord& tile, int own_row) {
    constexpr int kOffset = MultistageMemory(kSpec).sources;
    constexpr uint32_t kRows = kSpec.tile.m;
    constexpr uint32_t kThreads = kSpec.tile.threads();
    auto* const table = reinterpret_cast<uint32_t*>(shared_memory + kOffset);
    for (uint32_t i = threadIdx.x; i < kRows; i += kThreads)
      table[i] = i < tile.rows_left() ? a_rows.source(tile.row + i) : RowMap::kNone;
    __syncthreads();
    sources_ = table + own_row;
  }

  TGEMM_DEVICE uint32_t in_operand(uint32_t row, int half) const {
    constexpr Halving kHalving = kIsB ? kSpec.epilogue.halving() : Halving::none;
    return product_column(kHalving, row, half, rows_);
  }

  TGEMM_DEVICE static int half_of(int copy) { return copy / kHalfCopies; }

  TGEMM_DEVICE static StageCoord delta_of(int copy) {
    constexpr CopyMap kMap(kSpec, kIsB);
    return kMap.copy(copy % kHalfCopies);
  }

  TGEMM_DEVICE int target_of(int offset, int copy) const {
    constexpr StageLayout kLayout = layout();
    constexpr int kHalfRows = kSpec.out_columns();
    const StageCoord delta = delta_of(copy);
    return kLayout.moved(offset + target_, {delta.row + half_of(copy) * kHalfRows, delta.k_byte});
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
  const uint32_t* sources_ = nullptr;  // the rows of a that this thread's rows take, if they are gathered
  int target_;
  int32_t rows_left_;
  int32_t k_left_;
  bool busy_;
  Chunk held_[kCopies];
};

template <GemmSpec kSpec, class Atom>
class MultistageMainloop {
 public:
  using Warp = WarpTile<kSpec, Atom>;
  using Accumulator = typename Warp::template Accums<Number<kSpec.epilogue.accumulator>>;

  // Starts to fill all stages but one.
  TGEMM_DEVICE MultistageMainloop(const StridedParams& params, const WorkTile& work, const OutCoord& tile)
      : params_(params.gemm),
        tile_(tile),
        first_k_(work.first_k_tile * kKTile),
        k_(min(work.k_tiles * kKTile, params.gemm.k - first_k_)),
        a_(params, tile, first_k_, k_),
        b_(params, tile, first_k_, k_) {
#pragma unroll 1
    for (uint32_t stage = 0; stage < kStages - 1; ++stage) {
      start_copies(stage * kStageBytes, stage, 0, 1);
      finish_copies(stage * kStageBytes);
    }
  }

  // After the CTA's next barrier, the stages are free for other use.
  TGEMM_DEVICE void multiply(Accumulator& accumulators, Warp& warp) {
    typename Warp::template Accums<Number<accumulator_type(kSpec.a.type)>> run{};
    typename Warp::Fragments fragments[2];
    int reading = 0;
    int writing = (kStages - 1) * kStageBytes;
    accumulators = {};
    wait_for_stages<kStages - 2>();
    warp.load(fragments[0], reading, groups_of(0), 0);

    const uint32_t stages = ceil_div(k_, kStageK);
    const uint32_t within_run = promoted_k() - 1;
#pragma unroll 1
    for (uint32_t stage = 0; stage < stages; ++stage) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        // The last fragments are in registers by now, so the stage can be handed back before they are multiplied.
        if (i == kFragments - 1) {
          finish_copies(writing);
          wait_for_stages<kStages - 2>();
          writing = reading;
          reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
        }
        const int next = (i + 1) % kFragments;
        const GroupTable<kSpec> groups = groups_of(stage + (i + 1) / kFragments);
        if constexpr (!kTall) warp.load(fragments[next % 2], reading, groups, next);
        if (i < kFragments - 1) start_copies(writing, stage + kStages - 1, i, kFragments - 1);
        if constexpr (kTall)
          warp.multiply_and_load(accumulators, fragments[i % 2], fragments[next % 2], reading, groups, next);
        else if constexpr (kSpec.promote) Warp::multiply(run, fragments[i % 2]);
        else Warp::multiply(accumulators, fragments[i % 2]);
      }
      if constexpr (kSpec.promote) {
        if (((stage + 1) * kStageK & within_run) == 0 || stage + 1 == stages)
          warp.promote(accumulators, run, scales_of(stage), groups_of(stage));
      }
    }
    if constexpr (kAsync) ptx::wait_for_copies<0>();
  }

 private:
  static constexpr bool kAsync = copies_asynchronously(kSpec.family, kArchitecture);
  static constexpr int kStages = kSpec.stages;
  static constexpr int kFragments = Warp::kFragments;
  static constexpr int kStageBytes = MultistageMemory(kSpec).stage_bytes;
  static constexpr int kABytes = MultistageMemory(kSpec).a.bytes();
  static constexpr uint32_t kKTile = kSpec.k_tile();
  static constexpr uint32_t kStageK = kSpec.tile.k;
  static constexpr bool kTall =
      kSpec.family == Family::sm80 && kSpec.b.is_widened() && Warp::kDown > 4 && !kSpec.promote;
  static constexpr uint32_t kStagesPerTable = stages_per_table(kSpec);
  static_assert(kFragments % 2 == 0 && (kAsync || kStages == 2));
  static_assert(!kSpec.has_scales() || kStageK <= kScaleBlock);

  // A power of two. FMAs lose bits in a run and in the sum of runs, and the least if a run has about K^(2/3) values.
  TGEMM_DEVICE uint32_t promoted_k() const {
    constexpr uint32_t kShortest = min<uint32_t>(kKTile, kScaleBlock);
    if constexpr (kSpec.family != Family::simt || kSpec.has_scales()) return kShortest;
    else return max(kShortest, 1U << 2 * (31 - __clz(static_cast<int>(params_.k | 1))) / 3);
  }

  TGEMM_DEVICE static int scales_offset(uint32_t stage) {
    constexpr int kFirst = MultistageMemory(kSpec).scales;
    constexpr int kBytes = kSpec.scale_bytes();
    return kFirst + stage / kStagesPerTable % (kStages + 1) * kBytes;
  }

  TGEMM_DEVICE static ScaleTable<kSpec> scales_of(uint32_t stage) { return ScaleTable<kSpec>(scales_offset(stage)); }
  TGEMM_DEVICE GroupTable<kSpec> groups_of(uint32_t stage) const {
    return {scales_offset(stage), first_k_ + stage * kStageK};
  }

  TGEMM_DEVICE void start_copies(int offset, uint32_t stage, int share, int shares) {
    constexpr int kThreads = kSpec.tile.threads();
    a_.start(offset, share, shares);
    b_.start(offset + kABytes, share, shares);
    if (!kSpec.has_scales() || share > 0 || stage % kStagesPerTable != 0 || stage * kStageK >= k_) return;
    if constexpr (kSpec.block_scales.any()) {
      const ScaleSource<kSpec, kThreads> source(params_, tile_, (first_k_ + stage * kStageK) / kScaleBlock,
                                                threadIdx.x);
      source.template copy_to<kAsync>(scales_of(stage));
    }
    groups_of(stage).template fill<kThreads, kAsync>(params_, tile_, threadIdx.x);
  }

  TGEMM_DEVICE void finish_copies(int offset) {
    a_.finish(offset);
    b_.finish(offset + kABytes);
    if constexpr (kAsync) ptx::commit_copies();
  }

  template <int kInFlight>
  TGEMM_DEVICE static void wait_for_stages() {
    if constexpr (kAsync) ptx::wait_for_copies<kInFlight>();
    __syncthreads();
  }

  const GemmParams& params_;
  OutCoord tile_;
  uint32_t first_k_;
  uint32_t k_;
  TileCopier<kSpec, false, kAsync> a_;
  TileCopier<kSpec, true, kAsync> b_;
};

}  // namespace tgemm
