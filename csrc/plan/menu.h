// The Hopper kernels that the planner can choose from.
#pragma once

#include <span>

#include "plan/plan.h"

namespace tgemm {

// A tile, and the split modes in which the planner tries it unasked. Each mode is one more kernel to compile.
struct MenuEntry {
  Tile tile;
  bool cluster = false;
  bool batched = false;
};

std::span<const MenuEntry> menu();

// Nothing if the tile cannot take the problem's layout, or would not fit in registers or shared memory.
std::optional<Sm90Spec> kernel_for(const Problem& problem, const Tile& tile, SplitMode split);

}  // namespace tgemm
