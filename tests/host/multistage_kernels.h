// The multistage kernels that the planner can choose, for tests that look at each.
#pragma once

#include "core/family.h"
#include "core/menu.h"

inline tgemm::Problem plain_problem(tgemm::Family family, tgemm::Type type) {
  using namespace tgemm;
  const OperandSpec operand{.type = type,
                            .copy_bytes = static_cast<uint8_t>(is_scalar(family) ? word_bytes(type) : kVectorBytes)};
  return {
      .m = 4096,
      .n = 4096,
      .k_bytes = 4096,
      .family = family,
      .a = operand,
      .b = operand,
      .epilogue = {.accumulator = accumulator_type(type), .out = accumulator_type(type), .exact = is_integer(type)}};
}

template <class Visit>
void for_each_tile(tgemm::Problem problem, int architecture, Visit visit) {
  using namespace tgemm;
  for (const MenuEntry& entry : multistage_menu()) {
    problem.request = {.tile_m = entry.tile.m, .tile_n = entry.tile.n, .splits = 1};
    visit(make_plan(problem, typical_device(architecture)).kernel);
  }
}
