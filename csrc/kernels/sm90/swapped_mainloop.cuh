// The mainloop with swapped operands, which computes the tile's transpose. The weight is wgmma's register operand, so
// it can be dequantised on its way from the stage, and the tokens are wgmma's N, so they come in steps of 8.
#pragma once

#include "device/epilogue/staged.cuh"
#include "device/layout/fragment.h"
#include "device/scales/dequantize.cuh"
#include "kernels/sm90/pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace tgemm {

// One lane's registers of the weight. A warp has 16 neighbouring rows of it for each of its instructions.
template <GemmSpec kSpec>
class WeightReader {
  static constexpr OperandSpec kWeight = kSpec.b;
  static constexpr bool kDense = kWeight.type == kWeight.mma_type;
  // A dense weight has no use for one, and takes that of any other.
  using Convert = Dequantizer<kDense ? OperandSpec{Type::i4, Type::e4m3} : kWeight, !kSpec.promote>;

 public:
  static constexpr int kMmaK = 8 * kWgmmaKBytes / bits_of(kWeight.mma_type);
  static constexpr float kUnbias = Convert::kUnbias;
  static constexpr bool kHasRemainder = Convert::kHasRemainder;

  TGEMM_DEVICE explicit WeightReader(int first_row)
      : row_(first_row + fragment_row(lane_index(), 0)),
        offset_(kDense ? swizzled(first_row + lane_index() % kSubtileRows, lane_index() / kSubtileRows)
                       : swizzled(row_, 0)) {}

  // In the tile.
  TGEMM_DEVICE int row(int mma, int lower) const { return row_ + mma * kSubtileRows + fragment_row(0, lower); }

  // kCount instructions' worth along K, from the stage's `base + first` on. `first` is a constant, and `base` a
  // multiple of a larger power of two.
  template <int kCount>
  TGEMM_DEVICE void read(Bytes16 (&fragments)[kCount], int stage_offset, const GroupTable<kSpec>& groups, int mma,
                         uint32_t base, int first) {
    const auto offset_of = [&](int vector, int lower) {
      return ((stage_offset + offset_) ^ base * kStoredBytes ^ vector * kVectorBytes) +
             (mma * kSubtileRows + 8 * lower) * kRowBytes;
    };
    if constexpr (kDense) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        fragments[i] = ptx::ldmatrix<false>(shared_address(shared_memory) + offset_of(2 * (first + i), 0));
    } else {
      using Stored = typename Convert::Stored;
      constexpr int kPerVector = kVectorBytes / sizeof(Stored);
      Vector<Stored, kPerVector> stored[kCount / kPerVector][2];
#pragma unroll
      for (int i = 0; i < 2 * kCount / kPerVector; ++i) {
        const auto* const vector = shared_memory + offset_of(first / kPerVector + i / 2, i % 2);
        stored[i / 2][i % 2] = bit_cast<Vector<Stored, kPerVector>>(*reinterpret_cast<const Bytes16*>(vector));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int k = (first + i) * kMmaK;
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          auto& group = groups_[mma][lower];
          if (k % kGroup == 0) {
            const uint32_t in_stage = base * kMmaK / kGroup + k / kGroup;
            group = Convert::group(groups.scale_bits(row(mma, lower), in_stage),
                                   groups.zero_bits(row(mma, lower), in_stage));
          }
          const RowFragment values = convert_(stored[i / kPerVector][lower].at[i % kPerVector], group);
          fragments[i].at[lower] = values.at[0];
          fragments[i].at[2 + lower] = values.at[1];
        }
      }
    }
  }

  // What is still to be added to every value that was read last.
  TGEMM_DEVICE Bytes16 remainder(int mma) const {
    if constexpr (!kHasRemainder) return {};
    else
      return {
          {groups_[mma][0].remainder, groups_[mma][1].remainder, groups_[mma][0].remainder, groups_[mma][1].remainder}};
  }

 private:
  static constexpr int kRowBytes = kWeight.bytes(kSpec.tile.k);
  static constexpr int kStoredBytes = kWeight.bytes(kMmaK);  // of a row, for one instruction
  static constexpr int kGroup = kWeight.group;

  // TMA's swizzle is the same in rows that are 8 apart.
  TGEMM_DEVICE static int swizzled(int row, int vector) {
    return StagingLayout<8, kRowBytes>::byte_offset(row, vector * kVectorBytes);
  }

  Convert convert_;
  int row_;
  int offset_;
  typename Convert::Group groups_[swapped_mmas(kSpec.tile)][2];
};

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
        weight_(warp % kSliceWarps * kMmas * kSubtileRows),
        first_tokens_(TileAddress::at(0)) {}

  TGEMM_DEVICE void multiply(Accumulator& accumulator, const WorkTile& work) {
    const StageRange stages = stages_of<kSpec>(params_, work);
    Pipeline<kSpec> own = pipeline_;
    own.advance(slice_);
    pipeline_.skip(stages.end - stages.first);
    clear(accumulator);
    if constexpr (kSpec.promote) {
      multiply_and_promote(accumulator, own, stages.first + slice_, stages.end);
    } else {
      multiply_in_place(accumulator, own, stages.first + slice_, stages.end);
    }
  }

  // Staging the accumulators transposes them back.
  TGEMM_DEVICE auto epilogue(const Accumulator& accumulator, const Sm90Params& /*params*/) const {
    constexpr int kRows = Sm90Memory(kSpec).round_rows;
    constexpr int kPitch = swapped_pitch(kSpec.tile);
    constexpr int kOffset = kSpec.split_mode == SplitMode::cluster ? 0 : Sm90Memory(kSpec).staging;
    const auto store = [this, &accumulator](uint32_t first_row, Value* rows) {
      Value* const own = rows + (slice_ * kRows + fragment_column(lane_index(), 0)) * kPitch + weight_.row(0, 0);
#pragma unroll
      for (int round = 0; round < kTokens; round += kRows) {
        if (kRows < kTokens && round != first_row) continue;
#pragma unroll
        for (int i = 0; i < kMmas * kRows / 2; ++i) {
          const int mma = i / (kRows / 2);
          const int group = i % (kRows / 2) / 4;
          const int lower = i / 2 % 2;
          Value value = accumulator[mma][fragment_register(round / kGroupColumns + group, lower, i % 2)];
          if constexpr (!kSpec.promote && Weight::kUnbias != 1) value *= Weight::kUnbias;
          own[(group * kGroupColumns + i % 2) * kPitch + mma * kSubtileRows + fragment_row(0, lower)] = value;
        }
      }
    };
    return StagedEpilogue<kSpec, kRows, kPitch, decltype(store)>(shared_memory + kOffset, store);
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

  // Instruction `base + index` along the stage's K. The tokens' tile is boxes of 128 bytes of K, and `base` starts one.
  template <class Fragment>
  TGEMM_DEVICE void start(Fragment& sums, const Bytes16& weight, const Pipeline<kSpec>& at, uint32_t base, int index,
                          bool accumulate) const {
    using Tokens = Descriptor<Major::k>;
    const TileAddress box =
        first_tokens_.after(at.stage(), kStageBytes)
            .after(base / Tokens::kInstructions + index / Tokens::kInstructions, kTokens * kSwizzleBytes);
    Instruction::start(sums, weight, Tokens::of(box, index % Tokens::kInstructions), accumulate);
  }

  TGEMM_DEVICE void release(uint32_t stage) const {
    __syncwarp();  // every lane has read its weights
    Pipeline<kSpec>::release(stage, params_.schedule.cluster_ctas.value);
  }

  // A batch of instructions runs while the weights of the next are dequantised into other registers. ptxas allows
  // that only with a branch between any two batches, so the loop takes them in pairs and releases a stage in between.
  TGEMM_DEVICE void multiply_in_place(Accumulator& accumulator, Pipeline<kSpec> at, uint32_t first, uint32_t end) {
    constexpr int kBatch = swapped_batch(kSpec);
    constexpr uint32_t kNone = ~0U;
    uint32_t in_flight = kNone;
#pragma unroll 1
    for (uint32_t stage = first; stage < end; stage += kSlices) {
      at.wait_until_full();
      const GroupTable<kSpec> groups = at.groups(stage);
#pragma unroll 1
      for (int pair = 0; pair < kStageMmas; pair += 2 * kBatch) {
#pragma unroll
        for (int batch = 0; batch < 2 * kBatch; batch += kBatch) {
          Bytes16 weights[kMmas][kBatch];
#pragma unroll
          for (int mma = 0; mma < kMmas; ++mma) weight_.read(weights[mma], at.b_offset(), groups, mma, pair, batch);
          ptx::fence_operand(weights);
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < kBatch * kMmas; ++i)
            start(accumulator[i % kMmas], weights[i % kMmas][i / kMmas], at, pair, batch + i / kMmas, true);
          ptx::wgmma_commit();
          ptx::wgmma_wait<1>();
          if (batch == 0 && in_flight != kNone) release(in_flight);
          in_flight = kNone;
        }
      }
      in_flight = at.stage();
      at.advance(kSlices);
    }
    ptx::wgmma_wait<0>();
    if (in_flight != kNone) release(in_flight);
    ptx::fence_operand(accumulator);
  }

  // Each block of K is summed from zero, and added in fp32 with its scales. Its instructions run while the stage's
  // next weights are dequantised, and the other warpgroups have the tensor cores during the adding.
  TGEMM_DEVICE void multiply_and_promote(Accumulator& accumulator, Pipeline<kSpec> at, uint32_t first, uint32_t end) {
    constexpr int kBlockMmas = kScaleBlock / Weight::kMmaK;
    constexpr int kSums = kStageK / kScaleBlock * kMmas;
#pragma unroll 1
    for (uint32_t stage = first; stage < end; stage += kSlices) {
      at.wait_until_full();
      const GroupTable<kSpec> groups = at.groups(stage);
      Bytes16 weights[2][kBlockMmas];
      weight_.read(weights[0], at.b_offset(), groups, 0, 0, 0);
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        const int mma = sum % kMmas;
        const int first_mma = sum / kMmas * kBlockMmas;
        Number<accumulator_type(kSpec.a.type)> partial[kTokens / 2];
        Bytes16 remainder = weight_.remainder(mma);
        ptx::fence_operand(weights[sum % 2]);
        if constexpr (Weight::kHasRemainder) ptx::fence_operand(remainder);
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kBlockMmas; ++i) {
          start(partial, weights[sum % 2][i], at, 0, first_mma + i, i > 0);
          if constexpr (Weight::kHasRemainder) start(partial, remainder, at, 0, first_mma + i, true);
        }
        ptx::wgmma_commit();

        float scales[2];
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) scales[lower] = groups.scale(weight_.row(mma, lower), sum / kMmas);
        if (sum + 1 < kSums)
          weight_.read(weights[(sum + 1) % 2], at.b_offset(), groups, (sum + 1) % kMmas, 0,
                       (sum + 1) / kMmas * kBlockMmas);

        ptx::wgmma_wait<0>();
        ptx::fence_operand(partial);
        if (sum + 1 == kSums && !kSpec.block_scales.a) release(at.stage());
        add_weighed(accumulator[mma], partial, scales, at.scales());
      }
      if (kSpec.block_scales.a) release(at.stage());
      at.advance(kSlices);
    }
  }

  template <class Partial>
  TGEMM_DEVICE static void add_weighed(Value (&sums)[kTokens / 2], const Partial& partial, const float (&scales)[2],
                                       const ScaleTable<kSpec>& of_tokens) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const float weight =
          scales[i / 2 % 2] * Weight::kUnbias * of_tokens.of_row(fragment_column(lane_index(), i / 4) + i % 2);
      sums[i] = fma(static_cast<float>(partial[i]), weight, sums[i]);
    }
    ptx::fence_operand(sums);
  }

  const GemmParams& params_;
  Pipeline<kSpec> pipeline_;  // at the start of the next tile
  int slice_;
  Weight weight_;
  TileAddress first_tokens_;  // in stage 0
};

}  // namespace tgemm
