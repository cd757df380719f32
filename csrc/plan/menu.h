// The Hopper kernels that the planner can choose from.
#pragma once

#include <span>

#include "plan/plan.h"

namespace tgemm {

// A tile, and how the planner tries it unasked. Each way is a kernel to compile.
struct MenuEntry {
  Tile tile;
  bool for_promotion = false;  // unsplit, it is the best only where fp8 sums are promoted
  bool cluster = false;
  bool batched = false;
};

std::span<const MenuEntry> menu();

// Nothing if the tile cannot take the problem's layout, or would not fit in registers or shared memory.
std::optional<Sm90Spec> kernel_for(const Problem& problem, const Tile& tile, SplitMode split);

}  // namespace tgemm
