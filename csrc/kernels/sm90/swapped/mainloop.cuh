// The mainloop with swapped operands, which computes the tile's transpose. The weight is wgmma's register operand, so
// it can be dequantised on its way from the stage, and the tokens are wgmma's N, so they come in steps of 8.
#pragma once

#include "kernels/sm90/swapped/epilogue.cuh"
#include "kernels/sm90/swapped/turns.cuh"
#include "kernels/sm90/swapped/weight_reader.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tgemm {

template <GemmSpec kSpec, class Instruction>
class TermProduct;  // terms/kernel.cuh

// One warpgroup's side of the pipeline. The slices of a tile take its stages in turn.
template <GemmSpec kSpec, class Instruction>
class SwappedMainloop {
 public:
  static constexpr int kMmas = swapped_mmas(kSpec.tile);
  using Value = Accum<kSpec.epilogue>;
  using Accumulator = Value[kMmas][kSpec.tile.m / 2];

  TGEMM_DEVICE SwappedMainloop(const GemmParams& params, uint32_t /*consumer*/, int warp)
      : params_(params),
        slice_(kSlices == 1 ? 0 : warp / kSliceWarps),
        warp_(warp % kSliceWarps),
        weight_(WeightRows<kSpec>::of_warp(warp_)),
        first_tokens_(TileAddress::at(0)),
        turns_(warp) {}

  TGEMM_DEVICE void multiply(Accumulator& accumulator, const WorkTile& work) {
    const StageRange stages = stages_of<kSpec>(params_, work);
    Pipeline<kSpec> own = pipeline_;
    own.advance(slice_);
    pipeline_.skip(stages.end - stages.first);
    clear(accumulator);
    if constexpr (kSpec.multiplies_terms()) {
      TermProduct<kSpec, Instruction>(accumulator[0], weight_, params_, work)
          .add_stages(own, first_tokens_, stages.first + slice_, stages.end);
    } else {
      const uint32_t tokens = kSpec.grouped ? __shfl_sync(~0U, work.row_end - work.row, 0) : params_.schedule.tile_rows;
      multiply_tokens<kSpec.lowest_tile()>(accumulator, tokens, own, stages.first + slice_, stages.end);
    }
  }

  TGEMM_DEVICE auto epilogue(const Accumulator& accumulator, const Sm90Params& params) const {
    constexpr float kUnbias = kSpec.promote ? 1 : Weight::kUnbias;
    return SwappedEpilogue<kSpec, static_cast<uint64_t>(kUnbias)>(accumulator, params, slice_, warp_);
  }

 private:
  using Weight = WeightReader<kSpec>;
  static constexpr int kTokens = kSpec.tile.m;
  static constexpr int kSlices = kSpec.tile.slices;
  static constexpr int kSliceWarps = kSpec.tile.warps_n;
  static constexpr int kStageK = kSpec.tile.k;
  static constexpr int kStageMmas = kStageK / Weight::kMmaK;  // along K
  static constexpr int kStageBytes = Sm90Memory(kSpec).stage_bytes;
  // A slice then meets the same stages each time round, and so cannot miss a phase of their barriers.
  static_assert(kSpec.stages % kSlices == 0);

  // With the narrowest instruction, from kUsed on, that holds the tile's tokens.
  template <int kUsed>
  TGEMM_DEVICE void multiply_tokens(Accumulator& accumulator, uint32_t tokens, const Pipeline<kSpec>& at,
                                    uint32_t first, uint32_t end) {
    if constexpr (kUsed < kTokens) {
      if (tokens > kUsed) return multiply_tokens<kUsed + kSpec.row_step>(accumulator, tokens, at, first, end);
    }
    if constexpr (kSpec.promote) multiply_and_promote<kUsed>(accumulator, at, first, end);
    else multiply_in_place<kUsed>(accumulator, at, first, end);
  }

  // Instruction `base + index` along the stage's K, on the tokens from `first_token` on. Their tile is boxes of 128
  // bytes of K, and `base` starts one.
  template <class Fragment>
  TGEMM_DEVICE void start(Fragment& sums, const Bytes16& weight, const Pipeline<kSpec>& at, uint32_t base, int index,
                          bool accumulate, int first_token = 0) const {
    using Tokens = Descriptor<Major::k>;
    const uint32_t box = base / Tokens::kInstructions + index / Tokens::kInstructions;
    const TileAddress tokens = first_tokens_.after(at.stage(), kStageBytes)
                                   .after(box, kTokens * kSwizzleBytes)
                                   .after(first_token, kSwizzleBytes);
    Instruction::start(sums, weight, Tokens::of(tokens, index % Tokens::kInstructions), accumulate);
  }

  TGEMM_DEVICE void release(uint32_t stage) const {
    __syncwarp();  // every lane has read its weights
    Pipeline<kSpec>::release(stage, params_.schedule.cluster_ctas.value);
  }

  // A batch of instructions runs while the weights of the next are dequantised into other registers. ptxas allows
  // that only with a branch between any two batches, so a round of the loop has two, and releases a stage in between.
  template <int kUsed>
  TGEMM_DEVICE void multiply_in_place(Accumulator& accumulator, Pipeline<kSpec> at, uint32_t first, uint32_t end) {
    constexpr int kBatch = swapped_batch(kSpec);
    constexpr int kRound = 2 * kBatch;
    constexpr int kMmaTokens = wgmma_tokens(kSpec, kUsed);
    constexpr int kAhead = 2;  // instructions whose bytes are on their way from shared memory
    // Weights in flight at the loop's end cost registers of their own for every width. A caller's epilogue may need
    // those, and three warpgroups lack them. The other warpgroups have the tensor cores while one waits.
    constexpr bool kDrains =
        kSpec.varies_by_launch() && (consumer_warpgroups(kSpec.tile) > 2 || kSpec.epilogue.needs.registers > 0);
    constexpr uint32_t kNone = ~0U;
    uint32_t in_flight = kNone;
#pragma unroll 1
    for (uint32_t stage = first; stage < end; stage += kSlices) {
      at.wait_until_full();
      const GroupTable<kSpec> groups = at.groups(stage);
      // An expert's K is short, so the zeros that fill its last stage would be a large share.
      const int mmas = kSpec.grouped && kRound < kStageMmas
                           ? min<int>(kStageMmas, ceil_div(params_.k - stage * kStageK, Weight::kMmaK))
                           : kStageMmas;
#pragma unroll 1
      for (int base = 0; base < mmas; base += kRound) {
        typename Weight::Fetched fetched[kMmas][kRound];
        const auto fetch = [&](int from, int to) {
#pragma unroll
          for (int i = from * kMmas; i < min(to, kRound) * kMmas; ++i)
            weight_.fetch(fetched[i % kMmas], at, groups, i % kMmas, base, i / kMmas);
        };
        fetch(0, kAhead);
#pragma unroll
        for (int index = 0; index < kRound; index += kBatch) {
          fetch(index + kAhead, index + kAhead + kBatch);
          Bytes16 weights[kBatch * kMmas];
#pragma unroll
          for (int i = 0; i < kBatch * kMmas; ++i)
            weights[i] = weight_.fragment(fetched[i % kMmas], at, i % kMmas, base, index + i / kMmas);
          ptx::fence_operand(weights);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < kBatch * kMmas; ++i) {
#pragma unroll
            for (int token = 0; token < kUsed; token += kMmaTokens) {
              start(reinterpret_cast<Value(&)[kMmaTokens / 2]>(accumulator[i % kMmas][token / 2]), weights[i], at, base,
                    index + i / kMmas, true, token);
            }
          }
          ptx::wgmma_commit();
          ptx::wgmma_wait<1>();
          if (index == 0 && in_flight != kNone) release(in_flight);
        }
        if constexpr (kDrains) ptx::wgmma_wait<0>();
        in_flight = kNone;
      }
      if constexpr (kDrains) release(at.stage());
      else in_flight = at.stage();
      at.advance(kSlices);
    }
    ptx::wgmma_wait<0>();
    if (in_flight != kNone) release(in_flight);
    ptx::fence_operand(accumulator);
  }

  // Each block of K is summed from zero, and added in fp32 with its scales. Its instructions run while the stage's
  // next weights are dequantised, and the other warpgroups have the tensor cores during the adding.
  template <int kUsed>
  TGEMM_DEVICE void multiply_and_promote(Accumulator& accumulator, Pipeline<kSpec> at, uint32_t first, uint32_t end) {
    constexpr int kBlocks = kStageK / kScaleBlock * kMmas;  // of the weight, in a stage
    constexpr int kMmaTokens = wgmma_tokens(kSpec, kUsed);
#pragma unroll 1
    for (uint32_t stage = first; stage < end; stage += kSlices) {
      at.wait_until_full();
      const GroupTable<kSpec> groups = at.groups(stage);
      typename Weight::Block blocks[2];
      const auto read = [&](int block) { weight_.read(blocks[block % 2], at, groups, block % kMmas, block / kMmas); };
      read(0);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const int base = block / kMmas * Weight::kBlockMmas;
        auto& [weights, remainder, scales] = blocks[block % 2];
#pragma unroll
        for (int token = 0; token < kUsed; token += kMmaTokens) {
          const bool last = token + kMmaTokens == kUsed;
          Number<accumulator_type(kSpec.a.type)> partial[kMmaTokens / 2];
          ptx::fence_operand(weights);
          if constexpr (Weight::kHasRemainder) ptx::fence_operand(remainder);
          turns_.take();
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < Weight::kBlockMmas; ++i) {
            start(partial, weights[i], at, base, i, i > 0, token);
            if constexpr (Weight::kHasRemainder) start(partial, remainder, at, base, i, true, token);
          }
          ptx::wgmma_commit();
          turns_.pass();
          if (last && block + 1 < kBlocks) read(block + 1);
          ptx::wgmma_wait<0>();
          ptx::fence_operand(partial);
          if (last && block + 1 == kBlocks && !kSpec.block_scales.a) release(at.stage());
          add_weighed(accumulator[block % kMmas], partial, token, scales, at.scales());
        }
      }
      if (kSpec.block_scales.a) release(at.stage());
      at.advance(kSlices);
    }
  }

  template <class Partial, int kCount>
  TGEMM_DEVICE static void add_weighed(Value (&sums)[kTokens / 2], const Partial (&partial)[kCount], int first_token,
                                       const float (&scales)[2], const ScaleTable<kSpec>& of_tokens) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int token = first_token + fragment_column(lane_index(), i / 4) + i % 2;
      Value& sum = sums[first_token / 2 + i];
      sum = fma(static_cast<float>(partial[i]), scales[i / 2 % 2] * of_tokens.of_row(token), sum);
    }
    ptx::fence_operand(sums);
  }

  const GemmParams& params_;
  Pipeline<kSpec> pipeline_;  // at the start of the next tile
  int slice_;
  int warp_;  // in its slice
  Weight weight_;
  TileAddress first_tokens_;  // in stage 0
  WarpgroupTurns<kSpec> turns_;
};

}  // namespace tgemm
