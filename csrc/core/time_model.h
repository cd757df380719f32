#pragma once

#include "core/costs.h"
#include "core/plan.h"

namespace tgemm {

// Microseconds that the plan should take. Only its order among the plans of one problem matters.
double modelled_time(const Problem& problem, const Plan& plan, const DeviceFacts& device, const Costs& costs = {});

}  // namespace tgemm
