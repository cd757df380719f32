// The kernels that the planner can choose, for tests that look at each.
#pragma once

#include "core/family.h"
#include "core/kernel_kinds.h"

inline tgemm::Problem plain_problem(tgemm::Family family, tgemm::Type type) {
  using namespace tgemm;
  const OperandSpec operand{.type = type, .copy_bytes = static_cast<uint8_t>(widest_copy(type, family, Major::k))};
  return {
      .m = 4096,
      .n = 4096,
      .k = 4096,
      .family = family,
      .a = operand,
      .b = operand,
      .out_takes_tma = true,
      .epilogue = {.accumulator = accumulator_type(type), .out = accumulator_type(type), .exact = is_integer(type)}};
}

// Each tile that can run the problem.
template <class Visit>
void for_each_tile(tgemm::Problem problem, int architecture, Visit visit) {
  using namespace tgemm;
  for (const MenuEntry& entry : kind_of(problem.family, problem.swaps() ? Swap::any_weight : Swap::no).menu()) {
    const Tile& tile = entry.tile;
    problem.request = {.tile_m = tile.m,
                       .tile_n = tile.n,
                       .consumers = tile.consumers,
                       .slices = tile.slices,
                       .splits = 1,
                       .tf32 = true};
    const Plan plan = make_plan(problem, typical_device(architecture));
    if (plan.kernel.tile.m == tile.m && plan.kernel.tile.n == tile.n) visit(plan);
  }
}
