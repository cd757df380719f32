// The plan of a problem on a GPU: the one that tuning measured as the fastest, or else the planner's.
#pragma once

#include <map>
#include <string>

#include "runtime/gpu.h"

namespace tgemm {

struct TunedPlans {
  std::string file;
  std::map<std::string, std::map<std::string, Request>> by_gpu_and_problem;
};

// Replaces those of before, on every thread.
void use_tuned_plans(TunedPlans plans);

Plan plan_for(const Problem& problem, Gpu& gpu);

}  // namespace tgemm
