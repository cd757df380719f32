// A product's way from a call to its launches.
#pragma once

#include "core/call.h"
#include "core/plan.h"
#include "runtime/stream.h"

namespace tgemm {

// The call must be simplified.
void run_gemm(Stream& stream, const GemmCall& whole, const Request& request);

// Products of one a, each with one result: in one launch if they can be.
void run_joined(Stream& stream, std::span<const GemmCall> calls, const Request& request);

}  // namespace tgemm
