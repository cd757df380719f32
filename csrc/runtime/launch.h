#pragma once

#include "core/call.h"
#include "core/plan.h"
#include "runtime/stream.h"

namespace tgemm {

// Runs a plan on a call whose operands its kernel can read, with the workspace and the second kernel of a split.
void run_plan(Stream& stream, const GemmCall& whole, const Plan& plan);

// Likewise for the products of a joined problem.
void run_joined_plan(Stream& stream, std::span<const GemmCall> calls, const Plan& plan);

}  // namespace tgemm
