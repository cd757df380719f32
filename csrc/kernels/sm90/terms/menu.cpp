// The tiles for float32 as terms, and the pass before them.
#include "kernels/passes/host.h"
#include "kernels/sm90/host.h"

namespace tgemm::sm90 {
namespace {

constexpr Tile tile(int16_t tokens, int warpgroups, uint8_t slices = 1) {
  return {.m = tokens,
          .n = static_cast<int16_t>(warpgroups * kWgmmaRows),
          .k = kTermRun,
          .warps_n = static_cast<uint8_t>(warpgroups * kWarpgroupWarps),
          .slices = slices};
}

// A warpgroup waits for its own instructions, so an SM needs several.
constexpr MenuEntry kMenu[] = {
    {.tile = tile(16, 2), .cluster = true},
    {.tile = tile(32, 2), .cluster = true},
    {.tile = tile(32, 1, 3), .cluster = true},
    {.tile = tile(64, 2), .cluster = true, .batched = true},
    {.tile = tile(64, 3), .cluster = true, .batched = true},
    {.tile = tile(128, 1, 2), .cluster = true},
    {.tile = tile(128, 2), .cluster = true, .batched = true},
    {.tile = tile(16, 4), .niche = Niche::whole_blocks},
};

constexpr MenuEntry kGroupedMenu[] = {
    {.tile = tile(16, 2)}, {.tile = tile(32, 2)}, {.tile = tile(64, 2)}, {.tile = tile(128, 2)}, {.tile = tile(16, 4)},
};

static_assert(is_short(kMenu) && is_short(kGroupedMenu), "every kernel is a compile that a user waits for");

// The corrections and the weight's terms are gone before the epilogue starts.
bool fits_in_registers(const GemmSpec& kernel) {
  constexpr int kForTheLoop = 24;
  return kernel.tile.thread_accumulators() + kernel.epilogue.needs.registers + kForTheLoop <=
         consumer_registers(kernel);
}

}  // namespace

Standing terms_standing(const Problem& problem) {
  return multiplies_terms(problem) ? Standing::competes : Standing::stays_out;
}

std::span<const MenuEntry> terms_menu() { return kMenu; }

std::span<const MenuEntry> terms_grouped_menu() { return kGroupedMenu; }

std::optional<GemmSpec> configure_terms(GemmSpec draft, const Problem& problem, const DeviceFacts& /*device*/) {
  const int slices = draft.tile.slices;
  // Slices change the order of the sum.
  if (slices > 1 && problem.request.batch_invariant) return std::nullopt;
  draft.a = {.type = Type::f32, .mma_type = Type::bf16, .terms = kTerms};
  draft.b.mma_type = Type::bf16;
  draft.swapped = draft.promote = true;
  if (draft.grouped) draft.row_step = static_cast<uint8_t>(wgmma_columns(draft));
  draft.stages = static_cast<uint8_t>(Sm90Memory::most_stages(draft) / slices * slices);
  if (draft.stages >= max(4, 2 * slices) && fits_in_registers(draft)) return draft;
  return std::nullopt;
}

void launch_terms(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  GemmCall of_terms = call;
  const Workspace terms = split_into_terms(stream, of_terms);
  params.groups.settled = false;  // the pass lets the product start before the kernel that came first has ended
  launch(stream, of_terms, plan, params);
}

}  // namespace tgemm::sm90
