#pragma once

#include "core/call.h"
#include "core/plan.h"
#include "kernels/sm90/spec.h"

namespace tgemm {

// What a Hopper kernel prefetches of a or b as it starts. All of it lies inside the operand.
L2Prefetch l2_prefetch_of(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule);

}  // namespace tgemm
