// How a kernel can read a and b, and so which Problem a call poses.
#pragma once

#include "core/call.h"
#include "core/plan.h"

namespace tgemm {

// a or b as rows of K: M of them, or N, which counts only the gate's if the up layer lies apart.
struct Operand {
  int64_t rows;
  int64_t row_stride;
  int64_t k_stride;
};

Operand operand_of(const Call& call, Slot slot);
View rows_of_k(const Call& call, Slot slot);

// A matrix as a copy sees it: `lines` runs of `length` elements.
struct Lines {
  int64_t length;
  int64_t element_stride;
  int64_t lines;
  int64_t line_stride;
};

Lines operand_lines(const GemmCall& call, Slot slot, Major major);
Lines out_lines(const Call& call);

bool tma_addresses(const Call& call, Slot slot, const Lines& matrix);

// The most bytes of which the lines, and each half of a gated weight, are whole, aligned chunks, or 0.
int widest_chunk(const GemmCall& call, Slot slot, Major major, int widest, int narrowest);

// How the family reads the operand as it lies. Nothing if it has to be repacked.
std::optional<OperandSpec> direct_layout(const GemmCall& call, Slot slot, Family family);

// The call must be simplified.
Problem problem_of(const GemmCall& call, const Request& request, int architecture);

}  // namespace tgemm
