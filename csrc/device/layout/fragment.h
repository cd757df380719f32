// Where a subtile's values lie in a shared-memory staging buffer, and which lane moves which. Host tests prove from
// these functions that no access has a bank conflict.
#pragma once

#include "device/epilogue/spec.h"

namespace tgemm {

// An accumulator fragment: of each group of 8 columns, a lane holds two neighbours in two rows that are 8 apart.
constexpr int kGroupColumns = 8;
constexpr int fragment_row(int lane, int lower) { return lane / 4 + 8 * lower; }
constexpr int fragment_column(int lane, int group) { return group * kGroupColumns + lane % 4 * 2; }
constexpr int fragment_register(int group, int lower, int element) { return group * 4 + lower * 2 + element; }

// 16 rows of kRowBytes, whose 16-byte vectors are permuted as TMA's swizzle of that width permutes them.
template <int kBits, int kRowBytes>
struct StagingLayout {
  static constexpr int kColumns = kRowBytes * 8 / kBits;
  static constexpr int kGroups = kColumns / kGroupColumns;

  static constexpr int byte_offset(int row, int byte) {
    const int plain = row * kRowBytes + byte;
    return plain ^ (plain / 128 % (kRowBytes / kVectorBytes) * kVectorBytes);
  }

  static constexpr int offset(int row, int column) { return byte_offset(row, column * kBits / 8); }

  // A group of 32 bits or more spans several vectors, and the swizzle leaves two neighbouring rows on the same banks.
  // One of the two therefore writes its groups in another order.
  static constexpr int kGroupSwap = kBits >= 32 ? kGroups / 2 : 0;
  static constexpr bool swaps_groups(int lane) { return fragment_row(lane, 0) * kRowBytes / 128 % 2 == 1; }

  // Where a lane's pair of `group` lies, given where its pair of group 0 does. Spelt this way, the groups of a vector
  // and both rows share an address register.
  static constexpr int moved_to(int first, int group, int lower) {
    const int byte = group * kGroupColumns * kBits / 8;
    return (first ^ (byte - byte % kVectorBytes)) + byte % kVectorBytes + fragment_row(0, lower) * kRowBytes;
  }

  static constexpr int pair_offset(int lane, int group, int lower) {
    return moved_to(offset(fragment_row(lane, 0), fragment_column(lane, 0)), group, lower);
  }

  // Where a lane writes in store number `group`: that group's pair, or the other group's if the lane swaps them.
  static constexpr int store_offset(int lane, int group, int lower) {
    const int first = swaps_groups(lane) ? pair_offset(lane, kGroupSwap, 0) : pair_offset(lane, 0, 0);
    return moved_to(first, group, lower);
  }

  // The row that a lane names in the stmatrix of `group` and the next one.
  static constexpr int stmatrix_offset(int lane, int group) {
    return offset(lane % kSubtileRows, (group + lane / kSubtileRows) * kGroupColumns);
  }
};

}  // namespace tgemm
