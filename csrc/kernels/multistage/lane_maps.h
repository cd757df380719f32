// Which bytes of a stage each thread copies and reads, and which accumulators it holds. Host tests prove from these
// functions that every accumulator has one owner and that no access has a bank conflict.
#pragma once

#include "device/layout/fragment.h"
#include "kernels/multistage/spec.h"

namespace tgemm {

// How the threads of a CTA cover an operand's tile, or each half of a gated one: each starts on a coordinate of its
// own, and all move on by `delta`. Neighbouring threads follow the direction that is contiguous in global memory.
struct CopyMap {
  OperandSpec operand;
  int rows;
  int k_bytes;
  int line_threads;
  StageCoord delta;

  constexpr CopyMap(const GemmSpec& spec, bool is_b)
      : operand(is_b ? spec.b : spec.a),
        rows(is_b ? spec.out_columns() : spec.tile.m),
        k_bytes(operand.bytes(spec.tile.k)),
        line_threads(min(line_bytes(spec.family) / operand.copy_bytes, kWarpThreads)),
        delta(coord_of(line_threads, spec.tile.threads() / line_threads)) {}

  constexpr StageCoord start(int thread) const { return coord_of(thread % line_threads, thread / line_threads); }
  constexpr bool holds(StageCoord coord) const { return coord.row < rows && coord.k_byte < k_bytes; }
  constexpr bool keeps_all_busy() const { return delta.row <= rows && delta.k_byte <= k_bytes; }

  constexpr int copies() const { return ceil_div(rows, delta.row) * copies_along_k(); }
  constexpr StageCoord copy(int index) const {
    return {index / copies_along_k() * delta.row, index % copies_along_k() * delta.k_byte};
  }

 private:
  constexpr int copies_along_k() const { return ceil_div(k_bytes, delta.k_byte); }

  // A warp that transposes words copies one 32-byte sector from each of four rows, which spreads them over all banks.
  constexpr int line_bytes(Family family) const {
    if (operand.major == Major::mn) return rows * bytes_of(operand.type);
    const int power_of_two = k_bytes & -k_bytes;
    return is_scalar(family) ? min(32, power_of_two) : power_of_two;
  }

  constexpr StageCoord coord_of(int copy_in_line, int line) const {
    const int size = bytes_of(operand.type);
    const int byte = copy_in_line * operand.copy_bytes;
    return operand.major == Major::k ? StageCoord{line, byte} : StageCoord{byte / size, line * size};
  }
};

struct TileCoord {
  int row;
  int column;
};

// 4 x 8 lanes with 4 x 4 accumulators each. They lie in Z order, as shared memory serves a wide load in one pass only
// if neighbouring lanes share addresses.
struct ScalarLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 32;
  static constexpr int kSide = 4;
  static constexpr int kRun = kSide;  // this many of a lane's accumulators are neighbours in a row

  static constexpr StageCoord source(int lane, bool is_b, Major /*major*/) {
    return {kSide * (is_b ? lane / 2 % 8 : lane / 16 * 2 + lane % 2), 0};
  }

  static constexpr TileCoord coord(int lane, int sum) {
    return {source(lane, false, Major::mn).row + sum / kSide, source(lane, true, Major::mn).row + sum % kSide};
  }
};

// A lane's columns of a low-bit weight, for each value of K in a word of a.
template <int kValues>
struct ScalarWeights {
  float at[kValues][ScalarLanes::kSide];
};

// mma from Turing on: two fragments of 16 x 8, fed by ldmatrix.
struct MmaLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;
  static constexpr int kRun = 2;

  // Eight lanes name the lines of each matrix. An instruction wants its registers side by side, so a's matrices go
  // down the rows first, and b's along K.
  static constexpr StageCoord source(int lane, bool is_b, Major major) {
    const int matrix = lane / 8;
    const StageCoord corner{8 * (is_b ? matrix / 2 : matrix % 2), kVectorBytes * (is_b ? matrix % 2 : matrix / 2)};
    if (major == Major::k) return {corner.row + lane % 8, corner.k_byte};
    return {corner.row, corner.k_byte + lane % 8 * 2};
  }

  static constexpr TileCoord coord(int lane, int sum) {
    return {fragment_row(lane, sum / 2 % 2), fragment_column(lane, sum / 4) + sum % 2};
  }
};

// An operand that is widened on its way to mma. All lanes of a quad read a row, and another 8 rows below it.
struct WideningLanes : MmaLanes {
  static constexpr StageCoord source(int lane, bool /*is_b*/, Major /*major*/) { return {lane / 4, 0}; }
};

// The same accumulators in float64. A lane reads one element, and another 8 rows below it.
struct DoubleMmaLanes : MmaLanes {
  static constexpr StageCoord source(int lane, bool /*is_b*/, Major /*major*/) { return {lane / 4, lane % 4 * 8}; }
};

// Volta: lanes 4q to 4q + 3, and those 16 above, compute product q of four. The products interleave by four rows and
// four columns, so that eight neighbouring lanes read eight neighbouring rows.
struct VoltaLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;
  static constexpr int kRun = 2;

  static constexpr StageCoord source(int lane, bool is_b, Major /*major*/) {
    const int product = lane / 4 % 4;
    return {lane / 16 * 8 + (is_b ? product / 2 : product % 2) * 4 + lane % 4, 0};
  }

  static constexpr TileCoord coord(int lane, int sum) {
    const int product = lane / 4 % 4;
    return {lane / 16 * 8 + product % 2 * 4 + (sum & 2) + (lane & 1),
            (sum & 4) * 2 + product / 2 * 4 + (lane & 2) + (sum & 1)};
  }
};

// wmma takes one address for the warp, and does not say who holds what.
struct OpaqueLanes {
  static constexpr int kRows = 16;
  static constexpr int kColumns = 16;

  static constexpr StageCoord source(int /*lane*/, bool /*is_b*/, Major /*major*/) { return {0, 0}; }
};

}  // namespace tgemm
