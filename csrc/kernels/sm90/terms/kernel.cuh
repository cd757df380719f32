// The Hopper kernel for float32, as products of bfloat16 terms in the swapped mainloop. The weight is split in
// registers, and the tokens arrive split. A stage is one run of K.
#pragma once

#include "device/layout/terms.cuh"
#include "device/ptx/mma.cuh"
#include "kernels/sm90/kernel.cuh"

namespace tgemm {

// One warpgroup's sums of one tile. Each is kept as a leading part and a correction, so its error does not grow with K.
template <GemmSpec kSpec, class Instruction>
class TermProduct {
 public:
  static constexpr int kSums = kSpec.tile.m / 2;

  TGEMM_DEVICE TermProduct(float (&sums)[kSums], WeightReader<kSpec>& weight, const GemmParams& params,
                           const WorkTile& work)
      : sums_(sums),
        weight_(weight),
        cluster_ctas_(params.schedule.cluster_ctas.value),
        tokens_(__shfl_sync(~0U, static_cast<int>(work.row_end - work.row), 0)) {
    constexpr int kOutColumns = kSpec.out_columns();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower)
      has_row_[lower] = work.column + weight.row(0, lower) % kOutColumns < params.epilogue.n;
  }

  // A slice's share of the stages from `first` on. `tokens` is where stage 0 of the pipeline starts.
  TGEMM_DEVICE void add_stages(Pipeline<kSpec> at, TileAddress tokens, uint32_t first, uint32_t end) {
#pragma unroll 1
    for (uint32_t stage = first; stage < end; stage += kSlices) {
      at.wait_until_full();
      add_stage(at, tokens.after(at.stage(), kStageBytes));
      __syncwarp();  // every lane has read its weights
      Pipeline<kSpec>::release(at.stage(), cluster_ctas_);
      at.advance(kSlices);
    }
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums_[i] += corrections_[i];
  }

 private:
  static constexpr int kSlices = kSpec.tile.slices;
  static constexpr int kStageBytes = Sm90Memory(kSpec).stage_bytes;
  static constexpr int kRoundTokens = wgmma_columns(kSpec);
  static constexpr int kRoundSums = kRoundTokens / 2;
  static constexpr int kRounds = kSums / kRoundSums;
  static constexpr int kRowBytes = kTermRun * bytes_of(Type::bf16);  // of one term
  static constexpr int kTermBytes = kSpec.tile.m * kRowBytes;
  static constexpr int kMmas = kRowBytes / kWgmmaKBytes;     // along K
  static constexpr int kVectors = kRowBytes / kVectorBytes;  // each is as much of K as a fragment of float32
  using Layout = StagingLayout<16, kRowBytes>;
  using Partial = float[kRoundSums];
  using Weights = Bytes16[kTerms][kMmas];
  static_assert(kSpec.tile.k == kTermRun && swapped_mmas(kSpec.tile) == 1 && kRoundSums <= 32);

  TGEMM_DEVICE void add_stage(const Pipeline<kSpec>& at, TileAddress tokens) {
    Bytes16 weights[kTerms][kMmas];
    const bool is_outside = split_weight(weights, at);
    const HighTerms rows[2]{high_terms(weights, 0), high_terms(weights, 1)};
    const bool leans[2]{rows[0].leans() && has_row_[0], rows[1].leans() && has_row_[1]};
    Partial partial;
    start_estimate(partial, weights, tokens);
    const bool has_verbatim = has_verbatim_token(at);  // with no branch around its loads
    bool is_irregular = __any_sync(~0U, is_outside || has_verbatim || leans[0] || leans[1]);
    wait_for(partial);

    uint32_t left_out[kRounds]{};  // a bit for each sum that gets this stage from float64
    if (is_irregular) {
      const bool has_biased = find_biased(left_out, rows, leans, at);
      is_irregular = __any_sync(~0U, is_outside || has_verbatim || has_biased);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const TileAddress own = tokens.after(round * kRoundTokens, kRowBytes);
      if (round > 0) {
        if (round * kRoundTokens >= tokens_) break;
        start_estimate(partial, weights, own);
        wait_for(partial);
      }
      add_round(round * kRoundSums, partial, weights, own, is_irregular, left_out[round]);
    }
    if (is_irregular) add_in_float64(at, left_out);
  }

  // Of a vector's 8 values of K, a lane has two in its upper row and two in its lower one.
  TGEMM_DEVICE float weight_at(const Bytes16& fragment, int lower, int index) const {
    return bit_cast<float>(fragment.at[2 * index + lower]);
  }

  // A row with a value outside the TermRange gets NaN as its high term. Returns whether the lane has such a value.
  TGEMM_DEVICE bool split_weight(Weights& weights, const Pipeline<kSpec>& at) const {
    Bytes16 fragments[kVectors];
    TermRange ranges[2];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      fragments[vector] = weight_.dense(at, 0, 0, vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) ranges[i % 2].add(weight_at(fragments[vector], i % 2, i / 2));
    }
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int vector = i / 2;
      const int lower = i % 2;
      const TermPair pair = TermPair::split(weight_at(fragments[vector], lower, 0),
                                            weight_at(fragments[vector], lower, 1), ranges[lower].rounding());
#pragma unroll
      for (int term = 0; term < kTerms; ++term) weights[term][vector / 2].at[vector % 2 * 2 + lower] = pair.words[term];
    }
    bool is_outside = false;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      // Past the operand's edge, the stage holds whatever it held before.
      if (!has_row_[lower] || ranges[lower].holds_all()) continue;
      weights[kHigh][0].at[lower] = TermPair::kNaN;
      is_outside = true;
    }
    return is_outside;
  }

  // Each of a verbatim run's high words is NaN, so lanes read those that lie in different banks.
  TGEMM_DEVICE bool has_verbatim_token(const Pipeline<kSpec>& at) const {
    constexpr int kTokens = kSpec.tile.m;
    const uint8_t* const own = shared_memory + at.a_offset() + lane_index() * kRowBytes + lane_index() / 2 * 4;
    bool found = false;
#pragma unroll
    for (int first = 0; first < kTokens; first += kWarpThreads) {
      const uint32_t word = *reinterpret_cast<const uint32_t*>(own + first * kRowBytes);
      found |= first + lane_index() < min(tokens_, kTokens) && word == TermPair::kNaN;
    }
    return found;
  }

  TGEMM_DEVICE static HighTerms high_terms(const Weights& weights, int lower) {
    const auto& [first, second] = weights[kHigh];
    return HighTerms({{first.at[lower], first.at[2 + lower], second.at[lower], second.at[2 + lower]}});
  }

  // The sums in which what tensor cores cut off would add up. Returns whether the lane has any.
  TGEMM_DEVICE bool find_biased(uint32_t (&biased)[kRounds], const HighTerms (&rows)[2], const bool (&leans)[2],
                                const Pipeline<kSpec>& at) const {
    constexpr int kTokens = kSpec.tile.m;
    constexpr uint32_t kFirstOfEachGroup = 0x11111111;  // of a lane's sums, which are two tokens by two rows
    const bool is_wide[2]{rows[0].is_wide(), rows[1].is_wide()};
    const uint8_t* const lows = shared_memory + at.a_offset() + kLow * kTermBytes;
    bool found = false;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const int token = round * kRoundTokens + 2 * lane_index() + odd;
        const uint32_t marks = token < min(tokens_, kTokens)
                                   ? *reinterpret_cast<const uint32_t*>(lows + Layout::byte_offset(token, 0))
                                   : 0;
        const uint32_t leaning = __ballot_sync(~0U, (marks & kLeans) != 0);
        const uint32_t wide_too = __ballot_sync(~0U, (marks & kLeansAndIsWide) != 0);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const uint32_t lanes = !leans[lower] ? 0 : is_wide[lower] ? leaning : wide_too;
          biased[round] |= (lanes >> lane_index() % 4 & kFirstOfEachGroup) << (2 * lower + odd);
        }
      }
      found |= biased[round] != 0;
    }
    return found;
  }

  TGEMM_DEVICE static void start(Partial& partial, const Weights& weights, TileAddress tokens, Term of_weight,
                                 Term of_tokens, bool accumulate = true) {
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      const uint64_t descriptor = Descriptor<Major::k, kRowBytes>::of(tokens.after(of_tokens, kTermBytes), i);
      Instruction::start(partial, weights[of_weight][i], descriptor, accumulate || i > 0);
    }
  }

  TGEMM_DEVICE static void start_estimate(Partial& partial, Weights& weights, TileAddress tokens) {
    ptx::fence_operand(weights[kHigh]);
    ptx::wgmma_fence();
    start(partial, weights, tokens, kHigh, kHigh, false);
    ptx::wgmma_commit();
  }

  TGEMM_DEVICE static void wait_for(Partial& partial) {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(partial);
  }

  // Returns a bit for each.
  TGEMM_DEVICE static uint32_t find_nans(const Partial& partial) {
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < kRoundSums; ++i) found |= isnan(partial[i]) ? 1U << i : 0;
    return found;
  }

  TGEMM_DEVICE static void clear(Partial& partial, uint32_t which) {
#pragma unroll
    for (int i = 0; i < kRoundSums; ++i) partial[i] = (which >> i) % 2 == 1 ? 0 : partial[i];
  }

  // Tensor cores truncate each sum. So the high terms are multiplied twice: for an estimate, which goes into the
  // leading part, and again on top of the negative of what went in, which leaves a small number with all the lost bits.
  // The sums of `left_out` stay as they were, and those that a NaN term has spoilt join them.
  TGEMM_DEVICE void add_round(int first, Partial& partial, Weights& weights, TileAddress tokens, bool is_irregular,
                              uint32_t& left_out) {
    if (is_irregular) {
      left_out |= find_nans(partial);
      clear(partial, left_out);
    }
#pragma unroll
    for (int i = 0; i < kRoundSums; ++i) {
      float& sum = sums_[first + i];
      partial[i] = sum - (sum + partial[i]);
      sum -= partial[i];
    }

    ptx::fence_operand(weights);
    ptx::fence_operand(partial);
    ptx::wgmma_fence();
    start(partial, weights, tokens, kHigh, kHigh);
    start(partial, weights, tokens, kHigh, kLow);
    start(partial, weights, tokens, kLow, kHigh);
    start(partial, weights, tokens, kMiddle, kMiddle);
    start(partial, weights, tokens, kHigh, kMiddle);
    start(partial, weights, tokens, kMiddle, kHigh);
    ptx::wgmma_commit();
    wait_for(partial);
    if (is_irregular) clear(partial, left_out);
#pragma unroll
    for (int i = 0; i < kRoundSums; ++i) corrections_[first + i] += partial[i];
  }

  // The sums that were left out. float64 has the range for any product of float32, and IEEE's infinities and NaN.
  TGEMM_DEVICE void add_in_float64(const Pipeline<kSpec>& at, const uint32_t (&left_out)[kRounds]) {
    double weights[kVectors][2][2];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const Bytes16 fragment = weight_.dense(at, 0, 0, vector);
#pragma unroll
      for (int i = 0; i < 4; ++i) weights[vector][i / 2][i % 2] = weight_at(fragment, i % 2, i / 2);
    }
    const uint32_t own = at.a_tile() + Layout::byte_offset(lane_index() % 8, lane_index() / 8 * kVectorBytes);
    // Two groups of 8 tokens hide each other's latency, where there are registers for them.
    constexpr int kAtOnce = min(kRoundSums, consumer_warpgroups(kSpec.tile) > 2 ? 4 : 8);
#pragma unroll
    for (int first = 0; first < kSums; first += kAtOnce) {
      const uint32_t wanted = (left_out[first / kRoundSums] >> first % kRoundSums) % (1U << kAtOnce);
      if (!__any_sync(~0U, wanted != 0)) continue;
#pragma unroll
      for (int group = 0; group < kAtOnce; group += 4) {
        double exact[4]{};
        multiply_group(exact, weights, own + (first + group) / 4 * kGroupColumns * kRowBytes);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          add_compensated(first + group + i, (wanted >> (group + i)) % 2 == 1 ? static_cast<float>(exact[i]) : 0);
      }
    }
  }

  TGEMM_DEVICE static void multiply_group(double (&sums)[4], const double (&weights)[kVectors][2][2], uint32_t tokens) {
    Bytes16 terms[kTerms];
#pragma unroll
    for (int term = 0; term < kTerms; ++term) terms[term] = ptx::ldmatrix<false>(tokens + term * kTermBytes);
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const TermPair pair{{terms[kHigh].at[i / 2], terms[kMiddle].at[i / 2], terms[kLow].at[i / 2]}};
      ptx::mma_16x8_f64(sums, weights[i / 2][i % 2], pair.value(i % 2));
    }
  }

  // The leading part stays finite, so an infinity or a NaN is kept in the correction. Adding zero changes neither.
  TGEMM_DEVICE void add_compensated(int index, float value) {
    float& correction = corrections_[index];
    const float sum = sums_[index] + value;
    const float lost = value - (sum - sums_[index]);
    const float of_finite = isfinite(lost) ? lost : 0;
    const float of_infinite = isfinite(correction) ? sum : value;
    correction += isfinite(sum) ? of_finite : of_infinite;
    sums_[index] = isfinite(sum) ? sum : sums_[index];
  }

  float (&sums_)[kSums];
  float corrections_[kSums]{};
  const WeightReader<kSpec>& weight_;
  uint32_t cluster_ctas_;
  int tokens_;  // from the tile's first to the operand's last
  bool has_row_[2]{};
};

}  // namespace tgemm
