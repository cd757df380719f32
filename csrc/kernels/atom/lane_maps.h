// Which part of an atom each lane reads, and which sums it holds. Host tests prove from these functions that every
// sum has one owner and that no access has a bank conflict.
#pragma once

#include "abi/multistage.h"
#include "kernels/tile/panel_layout.h"

namespace tgemm {

struct Cell {
  int row;
  int column;
};

// 4 x 8 lanes with 4 x 4 sums each. They lie in Z order, as shared memory serves a wide load in one pass only if
// neighbouring lanes share addresses.
struct ScalarLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 32;
  static constexpr int kSide = 4;
  static constexpr int kRun = kSide;  // this many of a lane's sums are neighbours in a row

  static constexpr Spot source(int lane, bool is_b, Major /*major*/) {
    return {kSide * (is_b ? lane / 2 % 8 : lane / 16 * 2 + lane % 2), 0};
  }

  static constexpr Cell cell(int lane, int sum) {
    return {source(lane, false, Major::mn).row + sum / kSide, source(lane, true, Major::mn).row + sum % kSide};
  }
};

// mma from Turing on: two fragments of 16 x 8, fed by ldmatrix.
struct MmaLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;
  static constexpr int kRun = 2;

  // Eight lanes name the lines of each matrix. An instruction wants its registers side by side, so a's matrices go
  // down the rows first, and b's along K.
  static constexpr Spot source(int lane, bool is_b, Major major) {
    const int matrix = lane / 8;
    const Spot corner{8 * (is_b ? matrix / 2 : matrix % 2), kVectorBytes * (is_b ? matrix % 2 : matrix / 2)};
    if (major == Major::k) return {corner.row + lane % 8, corner.k_byte};
    return {corner.row, corner.k_byte + lane % 8 * 2};
  }

  static constexpr Cell cell(int lane, int sum) {
    return {fragment_row(lane, sum / 2 % 2), fragment_column(lane, sum / 4) + sum % 2};
  }
};

// The same sums in float64. A lane reads one element, and another 8 rows below it.
struct DoubleMmaLanes : MmaLanes {
  static constexpr Spot source(int lane, bool /*is_b*/, Major /*major*/) { return {lane / 4, lane % 4 * 8}; }
};

// Volta: lanes 4q to 4q + 3, and those 16 above, compute product q of four. The products interleave by four rows and
// four columns, so that eight neighbouring lanes read eight neighbouring rows.
struct VoltaLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;
  static constexpr int kRun = 2;

  static constexpr Spot source(int lane, bool is_b, Major /*major*/) {
    const int product = lane / 4 % 4;
    return {lane / 16 * 8 + (is_b ? product / 2 : product % 2) * 4 + lane % 4, 0};
  }

  static constexpr Cell cell(int lane, int sum) {
    const int product = lane / 4 % 4;
    return {lane / 16 * 8 + product % 2 * 4 + (sum & 2) + (lane & 1),
            (sum & 4) * 2 + product / 2 * 4 + (lane & 2) + (sum & 1)};
  }
};

// wmma takes one address for the warp, and does not say who holds what.
struct OpaqueLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;

  static constexpr Spot source(int /*lane*/, bool /*is_b*/, Major /*major*/) { return {0, 0}; }
};

}  // namespace tgemm
