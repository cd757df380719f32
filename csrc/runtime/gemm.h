// A product's way from a call to its launches.
#pragma once

#include "core/call.h"
#include "core/plan.h"
#include "runtime/stream.h"

namespace tgemm {

// The call must be simplified.
void run_gemm(Stream& stream, const GemmCall& whole, const Request& request);

}  // namespace tgemm
