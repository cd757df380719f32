// The table of kernel kinds. A kind lives in a folder of kernels/, and the rest of the library knows only its row.
#pragma once

#include <span>

#include "core/call.h"
#include "core/plan.h"
#include "jit/source.h"

namespace tgemm {

class Stream;

// Some tiles can be the best only for one kind of problem.
enum class Niche : uint8_t { any, promoted, whole_blocks, low_bit, small_matrices };

// A tile, and the split modes that the planner tries on it unasked. Each is a kernel to compile.
struct MenuEntry {
  Tile tile;
  int16_t fewest_rows = 0;  // unless 0, the same kernel serves every height from this up to the tile's
  Niche niche = Niche::any;
  bool cluster = false;
  bool batched = false;
};

// Whether one weight needs at most 24 kernels, whatever M is.
constexpr bool is_short(std::span<const MenuEntry> menu) {
  int kernels = 1;  // reduce
  for (const MenuEntry& entry : menu) {
    if (entry.niche != Niche::whole_blocks)
      kernels += int{entry.niche != Niche::promoted} + int{entry.cluster} + int{entry.batched};
  }
  // Tiles for promoted sums do not count unsplit: on those problems they stand in for others that cannot run there.
  return kernels <= 24;
}

// Whether b is the instruction's first operand, and why: to pass through registers, where it can be dequantised, or
// only so that the rows of a come in steps of 8.
enum class Swap : uint8_t { no, any_weight, dense };

// A kind that stands by is tried if the others have no plan, or lack the tile that plan text names.
enum class Standing : uint8_t { stays_out, competes, stands_by };

struct KernelKind {
  const char* name;
  bool (*serves)(Family family);
  Standing (*standing)(const Problem& problem);  // in a problem of a family that it serves
  std::span<const MenuEntry> (*menu)();
  std::span<const MenuEntry> (*grouped_menu)();
  Swap swap;
  bool multicasts;  // the CTAs of a cluster can share their operands

  // How many work tiles the planner gives an SM at one time.
  int (*tiles_per_sm)(const GemmSpec& spec);

  // The widest copy in which the kernel reads an operand as it lies, or 0.
  int (*copy_bytes)(const GemmCall& call, Slot slot, Family family, Major major);

  // Completes a draft. Nothing if the tile cannot take the operands, or would not fit in registers or shared memory.
  std::optional<GemmSpec> (*configure)(GemmSpec draft, const Problem& problem, const DeviceFacts& device);

  // Only the order of these times among the plans of one problem matters. `costs`, unless empty, replace the constants.
  double (*microseconds)(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                         std::span<const double> costs);

  Source (*source)(const GemmSpec& spec);

  // `params` has all but its schedule's grid, which is the kernel's to choose.
  void (*launch)(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params);

  // Several products of one a, with the `params` of each. Null if the kernel cannot, and then it reads no up layer that
  // lies apart either.
  void (*launch_joined)(Stream& stream, std::span<const GemmCall> calls, const Plan& plan,
                        std::span<const GemmParams> params) = nullptr;
};

std::span<const KernelKind> kernel_kinds();

// One with swapped operands only if that is asked for, and the family has one.
const KernelKind& kind_of(Family family, Swap swap = Swap::no);

}  // namespace tgemm
