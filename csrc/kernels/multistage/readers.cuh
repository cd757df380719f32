// How a warp reads its fragments of one operand from a stage: as they lie, or widened in registers.
#pragma once

#include "device/scales/group_scales.cuh"
#include "device/weights/dequantize.cuh"
#include "kernels/multistage/lane_maps.h"

namespace tgemm {

// What the readers share: where this lane's first fragment lies, and how far the others are from it.
template <GemmSpec kSpec, class Lanes, bool kIsB>
class FragmentFinder {
 public:
  static constexpr int kAtomRows = kIsB ? Lanes::kColumns : Lanes::kRows;
  static constexpr int kCount = (kIsB ? kSpec.tile.warp_columns() : kSpec.tile.warp_rows()) / kAtomRows;

  TGEMM_DEVICE FragmentFinder(int first_row, int first_k) {
    constexpr StageLayout kLayout = layout();
    const StageCoord source = Lanes::source(lane_index(), kIsB, kLayout.major);
    row_ = first_row + source.row;
    first_k_ = first_k;
    offset_ = kLayout.offset({row_, first_k * kBits / 8 + source.k_byte}) + (kIsB ? kABytes : 0);
  }

 protected:
  static constexpr OperandSpec kOperand = kIsB ? kSpec.b : kSpec.a;
  static constexpr int kBits = bits_of(kOperand.type);
  static constexpr int kABytes = MultistageMemory(kSpec).a.bytes();

  static constexpr StageLayout layout() { return kIsB ? MultistageMemory(kSpec).b : MultistageMemory(kSpec).a; }

  TGEMM_DEVICE int offset(int stage_offset, int rows, int k) const {
    return offset_of_byte(stage_offset, rows, k * kBits / 8);
  }

  TGEMM_DEVICE int offset_of_byte(int stage_offset, int rows, int k_byte) const {
    constexpr StageLayout kLayout = layout();
    return kLayout.moved(stage_offset + offset_, {rows, k_byte});
  }

  TGEMM_DEVICE int group_of(int k) const { return static_cast<uint32_t>(first_k_ + k) / kOperand.group; }

  int row_;      // this lane's first, in the tile
  int first_k_;  // of its slice, in the stage
  int offset_;
};

template <GemmSpec kSpec, class Atom, bool kIsB>
class PlainReader : public FragmentFinder<kSpec, typename Atom::Lanes, kIsB> {
  using Finder = FragmentFinder<kSpec, typename Atom::Lanes, kIsB>;

 public:
  using Finder::Finder;
  using Fragment = typename Atom::Fragment;
  static constexpr float kUnbias = 1;

  // `k` counts from the start of the warp's slice.
  TGEMM_DEVICE Fragment read(int stage_offset, const GroupTable<kSpec>& /*groups*/, int atom, int k) {
    return Atom::template load<Finder::layout(), kIsB>(this->offset(stage_offset, atom * Finder::kAtomRows, k));
  }
};

// For mma on float16 or bfloat16, from fp8 or a low-bit weight.
template <GemmSpec kSpec, bool kIsB>
class WideningReader : public FragmentFinder<kSpec, WideningLanes, kIsB> {
  using Finder = FragmentFinder<kSpec, WideningLanes, kIsB>;
  using Convert = Dequantizer<Finder::kOperand, !kSpec.promotes_groups()>;

 public:
  using Finder::Finder;
  using Fragment = Bytes16;
  static constexpr float kUnbias = Convert::kUnbias;

  TGEMM_DEVICE Fragment read(int stage_offset, const GroupTable<kSpec>& groups, int atom, int k) {
    constexpr int kGroup = Finder::kOperand.group;
    Fragment fragment;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int rows = atom * Finder::kAtomRows + fragment_row(0, lower);
      auto& group = groups_[atom][lower];
      if (kIsB && k % kGroup == 0) {
        const int row = this->row_ + rows;
        group = Convert::group(groups.scale_bits(row, this->group_of(k)), groups.zero_bits(row, this->group_of(k)));
      }
      const RowFragment values =
          convert_(stored(vectors_[atom][lower], stage_offset, rows, k), kIsB ? group : Convert::group(0, 0));
      // a's registers go down the rows first, and b's along K.
      fragment.at[kIsB ? 2 * lower : lower] = values.at[0];
      fragment.at[kIsB ? 2 * lower + 1 : 2 + lower] = values.at[1];
    }
    return fragment;
  }

 private:
  using Stored = typename Convert::Stored;
  static constexpr int kMmaK = 16;

  // Two fragments of 4 bits share a vector, which the first of them loads.
  TGEMM_DEVICE Stored stored(Bytes16& vector, int stage_offset, int rows, int k) const {
    if constexpr (Finder::kOperand.type == Type::e4m7) {
      const auto word = [&](int index) {
        const int offset = this->offset_of_byte(stage_offset, rows, index * kVectorBytes);
        return reinterpret_cast<const uint32_t*>(shared_memory + offset)[lane_index() % 4];
      };
      return {word(nibble_vector(k / kMmaK)), word(byte_vector(k / kMmaK)), k / kMmaK % 2 == 1};
    } else {
      constexpr int kShared = kVectorBytes / sizeof(Stored);
      if (k / kMmaK % kShared == 0)
        vector = *reinterpret_cast<const Bytes16*>(shared_memory + this->offset(stage_offset, rows, k));
      return bit_cast<Vector<Stored, kShared>>(vector).at[k / kMmaK % kShared];
    }
  }

  Convert convert_;
  Bytes16 vectors_[Finder::kCount][2];
  typename Convert::Group groups_[Finder::kCount][2];
};

// For simt, which takes a low-bit weight in float32.
template <GemmSpec kSpec>
class ScalarWeightReader : public FragmentFinder<kSpec, ScalarLanes, true> {
  using Finder = FragmentFinder<kSpec, ScalarLanes, true>;

 public:
  using Finder::Finder;
  using Fragment = ScalarWeights<fragment_k(kSpec)>;
  static constexpr float kUnbias = 1;

  TGEMM_DEVICE Fragment read(int stage_offset, const GroupTable<kSpec>& groups, int atom, int k) {
    constexpr OperandSpec kWeight = kSpec.b;
    const int rows = atom * Finder::kAtomRows;
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < ScalarLanes::kSide; ++i) {
      const int column = this->row_ + rows + i;
      const float scale = kSpec.promotes_groups() ? 1 : groups.scale(column, this->group_of(k));
      float zero = 0;
      if constexpr (kWeight.zero != Type::none)
        zero = decode<kWeight.zero, float>(groups.zero_bits(column, this->group_of(k)));
#pragma unroll
      for (int pass = 0; pass < fragment_k(kSpec); ++pass)
        fragment.at[pass][i] = (value(stage_offset, rows, i, k + pass) - zero) * scale;
    }
    return fragment;
  }

 private:
  TGEMM_DEVICE float value(int stage_offset, int rows, int column, int k) const {
    const auto word = [&](int index) {
      const int offset = this->offset_of_byte(stage_offset, rows, 4 * index);
      return reinterpret_cast<const Bytes16*>(shared_memory + offset)->at[column];
    };
    if constexpr (kSpec.b.type == Type::e4m7) {
      const int lane = k % 8 / 2;
      const RowFragment values = ToHalves<OperandSpec{Type::e4m7, Type::bf16}, Type::none>()(
          {word(4 * nibble_vector(k / 16) + lane), word(4 * byte_vector(k / 16) + lane), k / 16 % 2 == 1}, {});
      return unpack<Type::bf16, float>(values.at[k / 8 % 2], k % 2);
    } else {
      constexpr int kWordValues = 32 / Finder::kBits;
      return unpack<kSpec.b.type, float>(word(k / kWordValues), k % kWordValues);
    }
  }
};

template <GemmSpec kSpec, class Atom, bool kIsB>
using ReaderOf = Select<!(kIsB ? kSpec.b : kSpec.a).is_widened(), PlainReader<kSpec, Atom, kIsB>,
                        Select<is_scalar(kSpec.family), ScalarWeightReader<kSpec>, WideningReader<kSpec, kIsB>>>;

}  // namespace tgemm
