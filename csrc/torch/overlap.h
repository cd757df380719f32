#pragma once

#include "torch/arguments.h"

namespace tgemm {

// Refuses an `out` that overlaps itself or any input, unless that input is a `c` with the very same elements.
void check_out_overlap(GemmArguments& args);

}  // namespace tgemm
