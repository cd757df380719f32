// Which products of one a can be one launch, each weight staying where it lies.
#pragma once

#include "core/call.h"
#include "core/plan.h"

namespace tgemm {

// The problem of products that keep their own outputs, if one kernel serves them all.
std::optional<Problem> joined_problem(std::span<const GemmCall> calls, const Request& request, int architecture);

// One gated call, if its kernel can read both weights. Each call has the gated epilogue and one of the weights.
std::optional<GemmCall> with_up_apart(const GemmCall& gate, const GemmCall& up, const Request& request,
                                      int architecture);

}  // namespace tgemm
