// How a kernel can read a and b.
#pragma once

#include "core/call.h"
#include "core/spec.h"

namespace tgemm {

// a or b as rows of K: M of them, or N.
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

Lines operand_lines(const Call& call, Slot slot, Major major);

// How the family reads the operand as it lies. Nothing if it has to be repacked.
std::optional<OperandSpec> direct_layout(const Call& call, Slot slot, Family family);

// How the family reads an operand once it is repacked.
OperandSpec repacked_layout(Type type, Family family);

}  // namespace tgemm
