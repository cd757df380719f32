#pragma once

#include "core/call.h"
#include "runtime/stream.h"

namespace tgemm {

// Both take a simplified call.
Problem problem_of(const Call& call, const Request& request, int architecture);
void run_gemm(Stream& stream, const Call& whole, const Request& request);

}  // namespace tgemm
