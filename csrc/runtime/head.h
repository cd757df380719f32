#pragma once

#include "abi/sm90.h"
#include "plan/plan.h"
#include "runtime/call.h"

namespace tgemm {

// What a Hopper kernel prefetches of a or b as it starts. All of it lies inside the operand.
Head head_of(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule);

}  // namespace tgemm
