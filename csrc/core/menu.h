// The kernels that the planner can choose from.
#pragma once

#include <span>

#include "core/plan.h"

namespace tgemm {

// Some tiles can be the best only for one kind of problem.
enum class Niche : uint8_t { any, promoted, quantizing };

// A tile, and how the planner tries it unasked. Each way is a kernel to compile.
struct MenuEntry {
  Tile tile;
  Niche niche = Niche::any;
  bool cluster = false;
  bool batched = false;
};

constexpr bool is_short(std::span<const MenuEntry> menu) {
  int kernels = 1;  // reduce
  for (const MenuEntry& entry : menu) {
    if (entry.niche != Niche::quantizing)
      kernels += int{entry.niche == Niche::any} + int{entry.cluster} + int{entry.batched};
  }
  // A niche's own tiles do not count: many of the others cannot run its problems.
  return kernels <= 20;
}

std::span<const MenuEntry> sm90_menu();
std::span<const MenuEntry> multistage_menu();

// Each completes a draft with what is particular to its mainloop. Nothing if the tile cannot take the operands'
// layout, or would not fit in registers or shared memory.
std::optional<GemmSpec> sm90_kernel(GemmSpec draft, const Problem& problem);
std::optional<GemmSpec> multistage_kernel(GemmSpec draft, const Problem& problem, const DeviceFacts& device);

}  // namespace tgemm
