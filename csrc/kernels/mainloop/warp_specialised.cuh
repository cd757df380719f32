// The Hopper mainloop: two threads feed a ring of stages through TMA, and warpgroups multiply them.
#pragma once

#include "kernels/mainloop/operand_loader.cuh"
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
        a_offset_(team_warp / kWarpgroupWarps * kBlocks * kBlockBytes),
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
  static constexpr int kPieces = kSpec.tile.n / Atom::kColumns;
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
    ptx::pin(sums);
  }

  // Each step starts from zero and is added in fp32: fp8 instructions keep few accumulator bits, and block scales
  // weigh each step. While this warpgroup adds, another of its team has the tensor cores.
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
      for (int piece = 0; piece < kBlocks * kPieces; ++piece) {
        promote_piece(sums[piece / kPieces], piece / kPieces, piece % kPieces * Atom::kColumns,
                      piece == kBlocks * kPieces - 1);
      }
      pipeline_.advance();
    }
    pass_turn();
  }

  // One instruction's worth of a block's columns.
  TGEMM_DEVICE void promote_piece(float (&sums)[kSpec.tile.n / 2], int block, int first_column, bool last) {
    constexpr int kSegment = ScaleTable<kSpec>::kSegment;
    constexpr bool kByColumn = kSegment == 1;
    constexpr int kSegments = kByColumn ? 1 : ceil_div(Atom::kColumns, kSegment);
    const ScaleTable<kSpec> scales = pipeline_.scales();
    // Once the instruction has started, a read of shared memory queues behind its operands.
    float of_rows[2];
    float of_segments[kSegments];
#pragma unroll
    for (int i = 0; i < 2; ++i) of_rows[i] = scales.of_row(first_row_ + block * kWgmmaRows + fragment_row(0, i));
#pragma unroll
    for (int i = 0; i < kSegments; ++i) of_segments[i] = kByColumn ? 1 : scales.of_column(first_column + i * kSegment);

    typename Atom::Fragment partial;
    ptx::wgmma_fence();
    Atom::start_step(partial, a_block(block), pipeline_.b_tile() + first_column * kStepBytes, false);
    ptx::wgmma_commit();
    float weights[2][kSegments];
#pragma unroll
    for (int i = 0; i < 2 * kSegments; ++i) weights[i % 2][i / 2] = of_rows[i % 2] * of_segments[i / 2];
    if constexpr (kSpec.block_scales.any()) ptx::pin(weights);
    ptx::wgmma_wait<0>();
    ptx::pin(partial);
    if (last && !kByColumn) release_stage();

#pragma unroll
    for (int i = 0; i < Atom::kRegisters; ++i) {
      const int group = i / 4;
      float weight = weights[i / 2 % 2][kByColumn ? 0 : group * kGroupColumns / kSegment];
      if constexpr (kByColumn) weight *= scales.of_column(first_column + fragment_column(lane_index(), group) + i % 2);
      float& sum = sums[first_column / 2 + i];
      sum = fma(static_cast<float>(partial[i]), weight, sum);
    }
    ptx::pin(sums);
    if (last && kByColumn) release_stage();
  }

  TGEMM_DEVICE void release_stage() const {
    if constexpr (kSpec.block_scales.any()) __syncwarp();  // every lane has read its scales
    pipeline_.release(pipeline_.stage(), patch_blocks_);
  }

  Pipeline<kSpec> pipeline_;
  uint32_t patch_blocks_;
  uint32_t team_;
  uint32_t a_offset_;
  int first_row_;  // of this lane, in the tile
  uint32_t turn_;  // the parity to wait for: team 0 goes first
};

}  // namespace tgemm
