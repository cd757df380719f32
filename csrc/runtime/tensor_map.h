// What TMA can address, and the maps that tell it how. A map is encoded for each launch, so none can go stale.
#pragma once

#include <optional>

#include "abi/sm90.h"
#include "runtime/call.h"

namespace tgemm {

// a or b as rows of K: M of them, or N.
struct Operand {
  int64_t rows;
  int64_t row_stride;
  int64_t k_stride;
};

Operand operand_of(const Call& call, Slot slot);

// The layout in which TMA and wgmma can take the operand as it lies. Without one it has to be repacked.
std::optional<Major> direct_major(const Call& call, Slot slot);

bool out_takes_tma(const Call& call);

TensorMap operand_map(const Call& call, Slot slot, Major major, int box_rows);
TensorMap out_map(const Call& call, int panel_row_bytes);

}  // namespace tgemm
