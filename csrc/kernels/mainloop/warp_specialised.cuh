// The Hopper mainloop: two threads feed a ring of stages through TMA, and warpgroups multiply them.
#pragma once

#include "kernels/atom/wgmma.cuh"
#include "kernels/mainloop/operand_loader.cuh"
#include "kernels/mainloop/piece_weights.cuh"
#include "kernels/mainloop/pipeline.cuh"
#include "kernels/ptx/warpgroup.cuh"
#include "kernels/scheduler/persistent.cuh"
#include "kernels/split_k/finish_rows.cuh"
#include "kernels/split_k/write_strips.cuh"

namespace tgemm {

// Loads one operand, mostly in one lane. Each operand has a warp, as a narrow tile is bound by the time between loads.
template <GemmSpec kSpec, bool kIsB>
TGEMM_DEVICE void produce(const Sm90Params& params) {
  const Patch patch = params.gemm.schedule.patch;
  const Seat seat = seat_of(params.gemm.schedule, blockIdx.x);
  const Sharers in_row{patch.n, seat.column, params.patch_row_ranks << seat.row};
  const Sharers in_column{patch.m, seat.row, ((1U << patch.m) - 1) << seat.column * patch.m};
  using ALoader = OperandLoader<kSpec.tile.m, kSpec.step_units(), kSpec.a.major, 1>;
  using BLoader = OperandLoader<kSpec.tile.n, kSpec.step_units(), kSpec.b.major, kSpec.epilogue.halves()>;
  Select<kIsB, BLoader, ALoader> loader(kIsB ? params.b_maps : params.a_maps, kIsB ? params.b : params.a,
                                        kIsB ? in_column : in_row);

  Pipeline<kSpec> pipeline;
  BlockWork works(params.gemm.schedule);
  Work work{};
  uint32_t bytes = 0;
  const auto aim = [&] {
    work = *works;
    bytes = loader.aim(params.gemm.epilogue.batch.index(work.matrix), kIsB ? work.tile_column : work.tile_row);
  };
  // Every block has work. Finding it takes as long as the block's set-up, so the two overlap.
  aim();
  join_block(params);
  if (!ptx::elect_lane()) return;
  ptx::wait_for_previous_kernel();
  while (true) {
#pragma unroll 1
    for (uint32_t step = work.first_step; step < work.first_step + work.steps; ++step) {
      const uint32_t barrier = pipeline.claim();
      ptx::mbarrier_expect_bytes(barrier, bytes);
      loader.load(kIsB ? pipeline.b_tile() : pipeline.a_tile(), step, barrier);
      pipeline.advance();
    }
    ++works;
    if (works.done()) return;
    aim();
  }
}

// One warpgroup's side of the ring.
template <GemmSpec kSpec, class Atom>
class Multiplier {
 public:
  static constexpr int kBlocks = row_blocks(kSpec.tile);
  using Accumulator = Sum<kSpec.epilogue>[kBlocks][kSpec.tile.n / 2];

  TGEMM_DEVICE Multiplier(uint32_t patch_blocks, uint32_t team, int team_warp)
      : patch_blocks_(patch_blocks),
        team_(team),
        first_a_(TileAddress::at(team_warp / kWarpgroupWarps * kBlocks * kBlockBytes)),
        first_b_(TileAddress::at(kABytes)),
        first_row_(strip_row<kSpec.tile>(team_warp, 0) + fragment_row(lane_index(), 0)),
        turn_(team ^ 1) {}

  TGEMM_DEVICE void multiply(Accumulator& sums, uint32_t steps) {
    // The other team's tile lies before this one in the ring. Teams never split K, so it has as many steps.
    if (kTakesTurns && team_ == 1) pipeline_.skip(steps);
    take_turn();
    if constexpr (kSpec.promote) {
      multiply_and_promote(sums, steps);
    } else {
      multiply_in_place(sums, steps);
    }
    if (kTakesTurns && team_ == 0) pipeline_.skip(steps);
  }

 private:
  static constexpr uint32_t kBlockBytes = kWgmmaRows * kStepBytes;
  static constexpr uint32_t kABytes = Sm90Memory(kSpec).a_bytes;
  static constexpr uint32_t kStageBytes = Sm90Memory(kSpec).stage_bytes;
  static constexpr int kPieces = kSpec.tile.n / Atom::kColumns;
  static constexpr bool kTakesTurns = kSpec.tile.teams == 2;
  using Scales = PieceScales<kSpec>;
  using Weights = PieceWeights<kSpec>;

  TGEMM_DEVICE void take_turn() {
    if constexpr (kTakesTurns) {
      ptx::mbarrier_wait(Barriers<kSpec>::turn(team_), turn_);
      turn_ ^= 1;
    }
  }

  TGEMM_DEVICE void pass_turn() const {
    if (kTakesTurns && lane_index() == 0) ptx::mbarrier_arrive(Barriers<kSpec>::turn(team_ ^ 1));
  }

  TGEMM_DEVICE void start(typename Atom::Fragment& sums, int block, int first_column, bool accumulate) const {
    Atom::start_step(sums, first_a_.after(pipeline_.stage(), kStageBytes).after(block, kBlockBytes),
                     first_b_.after(pipeline_.stage(), kStageBytes).after(first_column, kStepBytes), accumulate);
  }

  // One step stays in flight while the next is issued, so the tensor cores never drain.
  TGEMM_DEVICE void multiply_in_place(Accumulator& sums, uint32_t steps) {
    uint32_t in_flight = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      pipeline_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) start(sums[block], block, 0, step > 0);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) pipeline_.release(in_flight, patch_blocks_);
      in_flight = pipeline_.stage();
      pipeline_.advance();
    }
    pass_turn();
    ptx::wgmma_wait<0>();
    pipeline_.release(in_flight, patch_blocks_);
    ptx::pin(sums);
  }

  // Each step starts from zero and is added in fp32: fp8 instructions keep few accumulator bits, and block scales
  // weigh each step. While this warpgroup adds, another of its team has the tensor cores. That leaves no time for
  // anything else, so what the next piece needs is fetched while this one's instructions run.
  TGEMM_DEVICE void multiply_and_promote(Accumulator& sums, uint32_t steps) {
#pragma unroll
    for (auto& block : sums) {
#pragma unroll
      for (auto& sum : block) sum = 0;
    }
    Scales next = wait_for_scales();
#pragma unroll 1
    for (; steps > 0; --steps) {
      const Pipeline<kSpec> step = pipeline_;
#pragma unroll
      for (int piece = 0; piece < kBlocks * kPieces; ++piece) {
        const bool last = piece == kBlocks * kPieces - 1;
        typename Atom::Fragment partial;
        ptx::wgmma_fence();
        start(partial, piece / kPieces, first_column(piece), false);
        ptx::wgmma_commit();

        const Weights weights = next.weights();
        if (last) pipeline_.advance();
        if (!last) next = scales_of(piece + 1);
        else if (steps > 1) next = wait_for_scales();

        ptx::wgmma_wait<0>();
        ptx::pin(partial);
        if (last && !Weights::kByColumn) release(step);
        weights.add(sums[piece / kPieces], partial, first_column(piece), step.scales());
        if (last && Weights::kByColumn) release(step);
      }
    }
    pass_turn();
  }

  TGEMM_DEVICE static constexpr int first_column(int piece) { return piece % kPieces * Atom::kColumns; }

  TGEMM_DEVICE Scales scales_of(int piece) const {
    return {pipeline_.scales(), first_row_ + piece / kPieces * kWgmmaRows, first_column(piece)};
  }

  TGEMM_DEVICE Scales wait_for_scales() const {
    pipeline_.wait_until_full();
    return scales_of(0);
  }

  TGEMM_DEVICE void release(const Pipeline<kSpec>& step) const {
    if constexpr (kSpec.block_scales.any()) __syncwarp();  // every lane has read its scales
    step.release(step.stage(), patch_blocks_);
  }

  Pipeline<kSpec> pipeline_;
  uint32_t patch_blocks_;
  uint32_t team_;
  TileAddress first_a_, first_b_;  // in stage 0
  int first_row_;                  // of this lane, in the tile
  uint32_t turn_;                  // the parity to wait for: team 0 goes first
};

}  // namespace tgemm
