#pragma once

#include "abi/multistage.h"

namespace tgemm {

// How the threads of a block cover an operand's tile, or each half of a gated one: each starts on a spot of its own,
// and all move on by `step`. Neighbouring threads follow the direction that is contiguous in global memory.
struct CopyMap {
  OperandSpec operand;
  int rows;
  int k_bytes;
  int line_threads;
  Spot step;

  constexpr CopyMap(const GemmSpec& spec, bool is_b)
      : operand(is_b ? spec.b : spec.a),
        rows(is_b ? spec.out_columns() : spec.tile.m),
        k_bytes(spec.tile.k_bytes),
        line_threads(lesser(line_bytes(spec.family) / operand.copy_bytes, kWarpThreads)),
        step(spot_of(line_threads, spec.tile.team_threads() / line_threads)) {}

  constexpr Spot start(int thread) const { return spot_of(thread % line_threads, thread / line_threads); }
  constexpr bool holds(Spot spot) const { return spot.row < rows && spot.k_byte < k_bytes; }
  constexpr bool keeps_all_busy() const { return step.row <= rows && step.k_byte <= k_bytes; }

  constexpr int copies() const { return ceil_div(rows, step.row) * copies_along_k(); }
  constexpr Spot copy(int index) const {
    return {index / copies_along_k() * step.row, index % copies_along_k() * step.k_byte};
  }

 private:
  constexpr int copies_along_k() const { return ceil_div(k_bytes, step.k_byte); }

  // Words that are transposed on their way go one sector of four rows at a time, which spreads them over all banks.
  constexpr int line_bytes(Family family) const {
    if (operand.major == Major::mn) return rows * bytes_of(operand.type);
    return is_scalar(family) ? 32 : k_bytes;
  }

  constexpr Spot spot_of(int copy_in_line, int line) const {
    const int size = bytes_of(operand.type);
    const int byte = copy_in_line * operand.copy_bytes;
    return operand.major == Major::k ? Spot{line, byte} : Spot{byte / size, line * size};
  }
};

}  // namespace tgemm
