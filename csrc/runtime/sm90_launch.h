#pragma once

#include "runtime/call.h"
#include "runtime/stream.h"

namespace tgemm {

// Runs a plan on a call whose operands TMA can address.
void run_sm90(Stream& stream, const Call& whole, const Plan& plan);

}  // namespace tgemm
