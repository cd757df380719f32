// The Hopper mainloop: two threads feed a ring of stages through TMA, and warpgroups multiply them.
#pragma once

#include "kernels/mainloop/operand_loader.cuh"
#include "kernels/mainloop/pipeline.cuh"
#include "kernels/ptx/warpgroup.cuh"
#include "kernels/scheduler/persistent.cuh"

namespace tgemm {

// Loads one operand, mostly in one lane. Each operand has a warp, as a narrow tile is bound by the time between loads.
template <Sm90Spec kSpec, bool kIsB>
TGEMM_DEVICE void produce(const Sm90Params& params) {
  const Patch patch = params.schedule.patch;
  const Seat seat = seat_of(params.schedule, blockIdx.x);
  const Sharers in_row{patch.n, seat.column, params.patch_row_ranks << seat.row};
  const Sharers in_column{patch.m, seat.row, ((1U << patch.m) - 1) << seat.column * patch.m};
  using ALoader = OperandLoader<kSpec.tile.m, kSpec.step_k(), kSpec.a_major, 1>;
  using BLoader = OperandLoader<kSpec.tile.n, kSpec.step_k(), kSpec.b_major, kSpec.epilogue.halves()>;
  Select<kIsB, BLoader, ALoader> loader(kIsB ? params.b_maps : params.a_maps, kIsB ? params.b : params.a,
                                        kIsB ? in_column : in_row);

  Pipeline<kSpec> pipeline;
  BlockWork works(params.schedule);
  Work work{};
  uint32_t bytes = 0;
  const auto aim = [&] {
    work = *works;
    bytes = loader.aim(params.epilogue.batch.index(work.matrix), kIsB ? work.tile_column : work.tile_row);
  };
  // Every block has work. Finding it takes as long as the block's set-up, so the two overlap.
  aim();
  join_block(params);
  if (!ptx::elect_lane()) return;
  ptx::wait_for_previous_kernel();
  while (true) {
#pragma unroll 1
    for (uint32_t step = work.first_step; step < work.first_step + work.steps; ++step) {
      const uint32_t barrier = pipeline.claim(bytes);
      loader.load(kIsB ? pipeline.b_tile() : pipeline.a_tile(), step, barrier);
      pipeline.advance();
    }
    ++works;
    if (works.done()) return;
    aim();
  }
}

// One warpgroup's side of the ring.
template <Sm90Spec kSpec, class Atom>
class Multiplier {
 public:
  static constexpr int kBlocks = kSpec.tile.blocks();
  using Accumulator = typename Atom::Fragment[kBlocks];

  TGEMM_DEVICE Multiplier(uint32_t patch_blocks, uint32_t team, uint32_t warpgroup)
      : patch_blocks_(patch_blocks), team_(team), a_offset_(warpgroup * kBlocks * kBlockBytes), turn_(team ^ 1) {}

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
  static constexpr bool kTakesTurns = kSpec.tile.teams == 2;

  TGEMM_DEVICE void take_turn() {
    if constexpr (kTakesTurns) {
      ptx::mbarrier_wait(Barriers<kSpec>::turn(team_), turn_);
      turn_ ^= 1;
    }
  }

  TGEMM_DEVICE void pass_turn() const {
    if (kTakesTurns && lane_index() == 0) ptx::mbarrier_arrive(Barriers<kSpec>::turn(team_ ^ 1));
  }

  TGEMM_DEVICE uint32_t a_block(int block) const { return pipeline_.a_tile() + a_offset_ + block * kBlockBytes; }

  // One step stays in flight while the next is issued, so the tensor cores never drain.
  TGEMM_DEVICE void multiply_in_place(Accumulator& sums, uint32_t steps) {
    uint32_t in_flight = 0;
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      pipeline_.wait_until_full();
      ptx::wgmma_fence();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        Atom::start_step(sums[block], a_block(block), pipeline_.b_tile(), step > 0);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) pipeline_.release(in_flight, patch_blocks_);
      in_flight = pipeline_.stage();
      pipeline_.advance();
    }
    pass_turn();
    ptx::wgmma_wait<0>();
    pipeline_.release(in_flight, patch_blocks_);
#pragma unroll
    for (auto& block : sums) Atom::pin(block);
  }

  // fp8 instructions keep few accumulator bits, so each step starts from zero and is added in fp32. While this
  // warpgroup adds, another of its team has the tensor cores.
  TGEMM_DEVICE void multiply_and_promote(Accumulator& sums, uint32_t steps) {
#pragma unroll
    for (auto& block : sums) {
#pragma unroll
      for (auto& sum : block) sum = 0;
    }
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      pipeline_.wait_until_full();
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        typename Atom::Fragment partial;
        ptx::wgmma_fence();
        Atom::start_step(partial, a_block(block), pipeline_.b_tile(), false);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        Atom::pin(partial);
        if (block == kBlocks - 1) pipeline_.release(pipeline_.stage(), patch_blocks_);
#pragma unroll
        for (int i = 0; i < Atom::kRegisters; ++i) sums[block][i] += partial[i];
        Atom::pin(sums[block]);
      }
      pipeline_.advance();
    }
    pass_turn();
  }

  Pipeline<kSpec> pipeline_;
  uint32_t patch_blocks_;
  uint32_t team_;
  uint32_t a_offset_;
  uint32_t turn_;  // the parity to wait for: team 0 goes first
};

}  // namespace tgemm
