// The plan of a problem on a GPU: the one that tuning measured as the fastest, or else the planner's.
#pragma once

#include <map>
#include <string>

#include "core/plan.h"

namespace tgemm {

struct TunedPlans {
  std::string file;
  std::map<std::string, std::map<std::string, Request>> by_gpu_and_problem;
};

// Replaces the earlier tuned plans, on every thread.
void use_tuned_plans(TunedPlans plans);

// `device` must live as long as the process. Each thread remembers at least its last kRememberedPlans.
constexpr size_t kRememberedPlans = 512;
Plan plan_for(const Problem& problem, const std::string& gpu, const DeviceFacts& device);

// How often this thread has had to search.
int64_t search_count();

}  // namespace tgemm
