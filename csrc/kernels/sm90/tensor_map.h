// What TMA can address, and the maps that tell it how. A map is encoded for each launch, so none can go stale.
#pragma once

#include "core/operands.h"
#include "kernels/sm90/spec.h"

namespace tgemm {

bool tma_addresses(const Call& call, Slot slot, const Lines& matrix);
bool out_takes_tma(const Call& call);

TensorMap operand_map(const Call& call, Slot slot, Major major, int box_rows);
TensorMap out_map(const Call& call, int staging_row_bytes);

}  // namespace tgemm
