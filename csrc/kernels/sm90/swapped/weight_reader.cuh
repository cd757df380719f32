// With swapped operands, the weight's way from a stage to the registers of wgmma.
#pragma once

#include "device/layout/fragment.h"
#include "device/weights/dequantize.cuh"
#include "kernels/sm90/pipeline.cuh"

namespace tgemm {

// Which rows of the weight's tile a warp multiplies: for each instruction, 8 upper and 8 lower ones. Under a gated
// activation the lower rows are in the tile's up half, so that one thread holds both sums of an output.
template <GemmSpec kSpec>
struct WeightRows {
  static constexpr int kToNextMma = kSubtileRows / kSpec.epilogue.halves();
  static constexpr int kToLower = kSpec.epilogue.gated ? kSpec.out_columns() : kSubtileRows / 2;

  int first;

  TGEMM_DEVICE static WeightRows of_warp(int warp) { return {warp * swapped_mmas(kSpec.tile) * kToNextMma}; }
  TGEMM_DEVICE int of_lane(int mma, int lower) const {
    return first + fragment_row(lane_index(), 0) + mma * kToNextMma + lower * kToLower;
  }
};

// One lane's registers of the weight.
template <GemmSpec kSpec>
class WeightReader {
  static constexpr OperandSpec kWeight = kSpec.b;
  static constexpr bool kDense = !is_low_bit(kSpec.a.type, kWeight.type);
  static constexpr bool kFp12 = kWeight.type == Type::e4m7;
  static constexpr bool kByMatrices = kDense || kFp12;  // ldmatrix gives each lane its own words
  static constexpr bool kMx = !kDense && kWeight.mma_type == Type::e5m2;
  // A dense weight is not converted, and any type will do for its Convert.
  using Convert = Dequantizer<kDense ? OperandSpec{Type::i4, Type::e4m3} : kWeight, !kSpec.promote>;

  using Rows = WeightRows<kSpec>;

 public:
  static constexpr int kMmaK = 8 * kWgmmaKBytes / bits_of(kSpec.a.type);
  static constexpr int kBlockMmas = kScaleBlock / kMmaK;
  static constexpr float kUnbias = Convert::kUnbias;
  static constexpr bool kHasRemainder = Convert::kHasRemainder;

  // For ldmatrix, a lane names one row of one of four 8x8 matrices.
  TGEMM_DEVICE explicit WeightReader(const Rows& rows)
      : row_(rows.of_lane(0, 0)),
        offset_(kByMatrices
                    ? swizzled(rows.first + lane_index() % 8 + lane_index() / 8 % 2 * Rows::kToLower, lane_index() / 16)
                    : swizzled(row_, 0)) {}

  // In the tile.
  TGEMM_DEVICE int row(int mma, int lower) const { return row_ + mma * Rows::kToNextMma + lower * Rows::kToLower; }

  // What one instruction needs from the stage, before it is converted.
  struct Fetched {
    Bytes16 vectors[2];
    uint32_t scale_bits[2], zero_bits[2];
  };

  // For instruction `base + index` along the stage's K. `index` is a constant, and `base` a multiple of a larger power
  // of two. Neighbouring instructions may share a vector or a group, which only the first of them reads.
  template <int kCount>
  TGEMM_DEVICE void fetch(Fetched (&fetched)[kCount], const Pipeline<kSpec>& at, const GroupTable<kSpec>& groups,
                          int mma, uint32_t base, int index) const {
    if constexpr (kFp12) {
      // Four instructions take six vectors, of the upper and of the lower rows.
      if (index % 4 == 3) return;
      const uint32_t byte = (base + index - index % 4) * kStoredBytes + index % 4 * 2 * kVectorBytes;
      const uint32_t box = byte / kRowBytes * kSpec.tile.n * kRowBytes + mma * Rows::kToNextMma * kRowBytes;
      fetched[index].vectors[0] =
          ptx::ldmatrix<false>(shared_address(shared_memory) + ((at.b_offset() + offset_) ^ byte % kRowBytes) + box);
    } else if constexpr (!kDense) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        if (index % kPerVector == 0) {
          const auto* const vector =
              shared_memory + offset_of(at, mma, base, index) + lower * Rows::kToLower * kRowBytes;
          fetched[index].vectors[lower] = *reinterpret_cast<const Bytes16*>(vector);
        }
        if (!kMx && starts_group(index)) {
          const uint32_t group = base * kMmaK / kGroup + index * kMmaK / kGroup;
          fetched[index].scale_bits[lower] = groups.scale_bits(row(mma, lower), group);
          fetched[index].zero_bits[lower] = groups.zero_bits(row(mma, lower), group);
        }
      }
    }
  }

  TGEMM_DEVICE Bytes16 dense(const Pipeline<kSpec>& at, int mma, uint32_t base, int index) const {
    if constexpr (kWeight.major == Major::mn) return transposed(at, mma, base + index);
    else return ptx::ldmatrix<false>(shared_address(shared_memory) + offset_of(at, mma, base, index));
  }

  // In the order of K.
  template <int kCount>
  TGEMM_DEVICE Bytes16 fragment(const Fetched (&fetched)[kCount], const Pipeline<kSpec>& at, int mma, uint32_t base,
                                int index) {
    if constexpr (kDense) {
      return dense(at, mma, base, index);
    } else {
      Bytes16 fragment;
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        auto& group = groups_[mma][lower];
        if (starts_group(index))
          group = Convert::group(fetched[index].scale_bits[lower], fetched[index].zero_bits[lower]);
        const RowFragment values = convert_(stored(fetched, index, lower), group);
        fragment.at[lower] = values.at[0];
        fragment.at[2 + lower] = values.at[1];
      }
      return fragment;
    }
  }

  // What a promoted sum multiplies for 128 of K.
  struct Block {
    Bytes16 weights[kBlockMmas];
    Bytes16 remainder;  // what is still to be added to every value
    float scales[2];    // of the upper and the lower row
  };

  // `index` counts blocks along the stage's K.
  TGEMM_DEVICE void read(Block& block, const Pipeline<kSpec>& at, const GroupTable<kSpec>& groups, int mma, int index) {
    Fetched fetched[kBlockMmas];
#pragma unroll
    for (int i = 0; i < kBlockMmas; ++i) fetch(fetched, at, groups, mma, index * kBlockMmas, i);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if constexpr (kMx) {
        const auto [bits] = groups.scales().four_at(row(mma, lower), index * kBlockMmas);
        const int largest = max(max<int>(bits[0], bits[1]), max<int>(bits[2], bits[3]));
#pragma unroll
        for (int i = 0; i < kBlockMmas; ++i) fetched[i].scale_bits[lower] = Convert::relative(bits[i], largest);
        block.scales[lower] = e8m0_to_float(largest) * kUnbias;
      } else {
        block.scales[lower] = groups.scale(row(mma, lower), index) * kUnbias;
      }
    }
#pragma unroll
    for (int i = 0; i < kBlockMmas; ++i) block.weights[i] = fragment(fetched, at, mma, index * kBlockMmas, i);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kHasRemainder) block.remainder.at[i] = groups_[mma][i % 2].remainder;
    }
  }

 private:
  static constexpr int kRowBytes = box_bytes(kWeight.bytes(kSpec.tile.k));
  static constexpr int kStoredBytes = kWeight.bytes(kMmaK);  // of a row, for one instruction
  static constexpr int kGroup = kWeight.group;
  static constexpr int kPerVector = ceil_div(kVectorBytes, kStoredBytes);

  TGEMM_DEVICE static bool starts_group(int index) { return index * kMmaK % kGroup == 0; }

  template <int kCount>
  TGEMM_DEVICE static typename Convert::Stored stored(const Fetched (&fetched)[kCount], int index, int lower) {
    if constexpr (kFp12) {
      const auto word = [&](int vector) {
        return fetched[index - index % 4 + vector / 2].vectors[0].at[vector % 2 * 2 + lower];
      };
      return {word(nibble_vector(index % 4)), word(byte_vector(index % 4)), index % 2 == 1};
    } else {
      const Bytes16& vector = fetched[index - index % kPerVector].vectors[lower];
      return bit_cast<Vector<typename Convert::Stored, kPerVector>>(vector).at[index % kPerVector];
    }
  }

  TGEMM_DEVICE int offset_of(const Pipeline<kSpec>& at, int mma, uint32_t base, int index) const {
    return ((at.b_offset() + offset_) ^ base * kStoredBytes ^ index * kStoredBytes) +
           mma * Rows::kToNextMma * kRowBytes;
  }

  // ldmatrix cannot transpose float32, so each value is a load.
  TGEMM_DEVICE Bytes16 transposed(const Pipeline<kSpec>& at, int mma, uint32_t instruction) const {
    constexpr int kBox = mn_major_box(Type::f32);
    const uint8_t* const first_k = shared_memory + at.b_offset() + instruction * kMmaK * kSwizzleBytes;
    Bytes16 fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int n = row(mma, i % 2);
      const int in_box = StagingLayout<32, kSwizzleBytes>::offset(lane_index() % 4 + i / 2 * 4, n % kBox);
      fragment.at[i] = *reinterpret_cast<const uint32_t*>(first_k + n / kBox * kBox * kSwizzleBytes + in_box);
    }
    return fragment;
  }

  // TMA's swizzle is the same in rows that are 8 apart.
  TGEMM_DEVICE static int swizzled(int row, int vector) {
    return StagingLayout<8, kRowBytes>::byte_offset(row, vector * kVectorBytes);
  }

  Convert convert_;
  int row_;
  int offset_;
  typename Convert::Group groups_[swapped_mmas(kSpec.tile)][2];
};

}  // namespace tgemm
