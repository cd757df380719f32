#include "plan/menu.h"

namespace tgemm {
namespace {

constexpr MenuEntry kMenu[] = {
    // Few rows: the width spreads N over the SMs.
    {.tile = {64, 32, 1, 1}, .cluster = true},
    {.tile = {64, 48, 1, 1}},
    {.tile = {64, 64, 1, 1}},
    {.tile = {64, 96, 1, 1}},
    {.tile = {64, 128, 1, 1}, .batched = true},
    // One team: sizes that fit a problem into whole waves.
    {.tile = {128, 64, 2, 1}},
    {.tile = {128, 96, 2, 1}},
    {.tile = {128, 128, 2, 1}, .batched = true},
    {.tile = {128, 192, 2, 1}, .for_promotion = true, .batched = true},
    {.tile = {128, 224, 2, 1}},
    {.tile = {128, 256, 2, 1}},
    {.tile = {192, 128, 3, 1}},
    {.tile = {192, 192, 3, 1}},
    {.tile = {256, 128, 2, 1}, .for_promotion = true},
    // Two teams: the epilogue hides behind the next tile.
    {.tile = {128, 128, 1, 2}},
    {.tile = {128, 160, 1, 2}},
    {.tile = {128, 192, 1, 2}},
};

constexpr int kernels_for_one_weight() {
  int count = 1;  // reduce
  for (const MenuEntry& entry : kMenu) count += int{!entry.for_promotion} + int{entry.cluster} + int{entry.batched};
  return count;
}

// Promoted fp8 takes fewer: most large tiles leave it no registers.
static_assert(kernels_for_one_weight() <= 20, "every kernel is a compile that a user waits for");

bool is_lean(const EpilogueSpec& epilogue) {
  const int most_terms = std::max(epilogue.row_terms(), epilogue.column_terms());
  const bool plain_out = epilogue.out == Type::f32 || bits_of(epilogue.out) == 16;
  return epilogue.activation == Activation::none && !epilogue.has_c() && !epilogue.zero_a &&
         (plain_out ? most_terms <= 1 : epilogue.exact && most_terms == 0);
}

// The limits count a thread's sums.
bool fits_in_registers(const Sm90Spec& kernel) {
  const Tile& tile = kernel.tile;
  const int sums = tile.blocks() * tile.n / 2;
  const int step_sums = kernel.promote ? tile.n / 2 : 0;
  const int most = tile.consumers() == 3 ? 128 : 192;
  constexpr int kMostBesideAnyEpilogue = 160;
  return sums + step_sums <= most && (sums <= kMostBesideAnyEpilogue || is_lean(kernel.epilogue));
}

bool can_run(const Sm90Spec& kernel) {
  const int columns = kernel.out_columns();
  const bool whole_boxes = kernel.b_major == Major::k || columns % kMnMajorBox == 0;
  const bool whole_panels = columns % 16 == 0 && columns * bits_of(kernel.epilogue.out) % (8 * kVectorBytes) == 0;
  const bool splittable = kernel.split == SplitMode::none || kernel.tile.teams == 1;
  return whole_boxes && whole_panels && splittable && fits_in_registers(kernel) && Sm90Memory(kernel).stages >= 3;
}

}  // namespace

std::span<const MenuEntry> menu() { return kMenu; }

std::optional<Sm90Spec> kernel_for(const Problem& problem, const Tile& tile, SplitMode split) {
  // Under batched split-K the epilogue belongs to the reduce kernel, so all epilogues share one main kernel.
  const Type sum = problem.epilogue.accumulator;
  const EpilogueSpec sums_only{.accumulator = sum, .out = sum, .exact = is_integer(sum)};
  const Sm90Spec kernel{.tile = tile,
                        .a = problem.a,
                        .b = problem.b,
                        .a_major = problem.a_major,
                        .b_major = problem.b_major,
                        .promote = problem.promotes(),
                        .tma_store = split == SplitMode::none ? problem.out_takes_tma : split == SplitMode::batched,
                        .split = split,
                        .epilogue = split == SplitMode::batched ? sums_only : problem.epilogue};
  if (!can_run(kernel)) return std::nullopt;
  return kernel;
}

}  // namespace tgemm
