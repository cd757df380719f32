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
    constexpr StageLayout kLayout = layout();
    return kLayout.moved(stage_offset + offset_, {rows, k * kBits / 8});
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
  using Convert = Dequantizer<Finder::kOperand, !kSpec.promote>;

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
      const auto* const stored = shared_memory + this->offset(stage_offset, rows, k);
      const RowFragment values =
          convert_(*reinterpret_cast<const typename Convert::Stored*>(stored), kIsB ? group : Convert::group(0, 0));
      // a's registers go down the rows first, and b's along K.
      fragment.at[kIsB ? 2 * lower : lower] = values.at[0];
      fragment.at[kIsB ? 2 * lower + 1 : 2 + lower] = values.at[1];
    }
    return fragment;
  }

 private:
  Convert convert_;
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
    constexpr int kWordValues = 32 / Finder::kBits;
    const int rows = atom * Finder::kAtomRows;
    const auto words = *reinterpret_cast<const Bytes16*>(shared_memory + this->offset(stage_offset, rows, k));
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < ScalarLanes::kSide; ++i) {
      const int column = this->row_ + rows + i;
      const float scale = kSpec.promote ? 1 : groups.scale(column, this->group_of(k));
      float zero = 0;
      if constexpr (kWeight.zero != Type::none)
        zero = decode<kWeight.zero, float>(groups.zero_bits(column, this->group_of(k)));
#pragma unroll
      for (int pass = 0; pass < fragment_k(kSpec); ++pass)
        fragment.at[pass][i] = (unpack<kWeight.type, float>(words.at[i], k % kWordValues + pass) - zero) * scale;
    }
    return fragment;
  }
};

template <GemmSpec kSpec, class Atom, bool kIsB>
using ReaderOf = Select<!(kIsB ? kSpec.b : kSpec.a).is_widened(), PlainReader<kSpec, Atom, kIsB>,
                        Select<is_scalar(kSpec.family), ScalarWeightReader<kSpec>, WideningReader<kSpec, kIsB>>>;

}  // namespace tgemm
