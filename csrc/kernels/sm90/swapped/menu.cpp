// The tiles of the Hopper kernel with swapped operands, and which of them fit a problem.
#include <utility>

#include "kernels/sm90/host.h"

namespace tgemm::sm90 {
namespace {

// `warpgroups` share out the weight's rows, in each slice. `k` is the most that a stage should hold.
constexpr Tile tile(int16_t tokens, int16_t weight_rows, int16_t k, int warpgroups, uint8_t slices = 1) {
  return {.m = tokens,
          .n = weight_rows,
          .k = k,
          .warps_n = static_cast<uint8_t>(warpgroups * kWarpgroupWarps),
          .slices = slices};
}

constexpr MenuEntry kMenu[] = {
    // Few tokens: slices give an SM enough warps to dequantise.
    {.tile = tile(8, 64, 256, 1, 4), .cluster = true},
    {.tile = tile(16, 64, 256, 1, 4), .cluster = true},
    {.tile = tile(32, 64, 256, 1, 4), .cluster = true},
    {.tile = tile(32, 128, 256, 2, 2)},
    {.tile = tile(8, 128, 256, 2, 2), .niche = Niche::whole_blocks, .cluster = true},
    {.tile = tile(16, 128, 256, 2, 2), .niche = Niche::whole_blocks, .cluster = true},
    {.tile = tile(32, 256, 256, 4), .niche = Niche::whole_blocks},
    {.tile = tile(64, 64, 128, 1, 2), .fewest_rows = 40, .cluster = true},
    {.tile = tile(64, 128, 256, 2), .fewest_rows = 40, .batched = true},
    // Many: each weight is dequantised once for all tokens of a tile. Each height takes registers, so a kernel has few.
    {.tile = tile(96, 128, 256, 2), .fewest_rows = 72, .cluster = true},
    {.tile = tile(96, 256, 128, 2), .niche = Niche::whole_blocks},
    {.tile = tile(128, 128, 256, 2), .fewest_rows = 104, .cluster = true},
    {.tile = tile(128, 192, 128, 3), .fewest_rows = 72, .cluster = true},
    {.tile = tile(160, 128, 128, 2), .fewest_rows = 136, .cluster = true, .batched = true},
    {.tile = tile(256, 128, 64, 2), .fewest_rows = 176, .cluster = true, .batched = true},
};

// Many groups fill the GPU without splitting K, so tiles of few tokens can be wide.
constexpr MenuEntry kGroupedMenu[] = {
    {.tile = tile(8, 64, 256, 1, 4)}, {.tile = tile(8, 128, 256, 2, 2)}, {.tile = tile(8, 192, 256, 3)},
    {.tile = tile(8, 256, 256, 4)},   {.tile = tile(16, 256, 256, 4)},   {.tile = tile(32, 128, 256, 2)},
    {.tile = tile(32, 256, 256, 4)},  {.tile = tile(64, 128, 256, 2)},   {.tile = tile(96, 256, 128, 2)},
    {.tile = tile(128, 128, 256, 2)}, {.tile = tile(128, 192, 128, 3)},  {.tile = tile(256, 128, 64, 2)},
};

// Dense weights, beside the plain menu: numbers of tokens that no tile of 64-row instructions fits.
constexpr MenuEntry kDenseMenu[] = {
    {.tile = tile(16, 64, 128, 1), .cluster = true},
    {.tile = tile(32, 64, 128, 1), .cluster = true},
    {.tile = tile(16, 128, 128, 2), .niche = Niche::whole_blocks, .cluster = true},
    {.tile = tile(32, 128, 128, 2), .niche = Niche::whole_blocks, .cluster = true},
    {.tile = tile(144, 128, 128, 2), .fewest_rows = 136, .cluster = true},
    {.tile = tile(208, 128, 128, 2), .fewest_rows = 152},
    {.tile = tile(192, 192, 128, 3), .fewest_rows = 104},
    {.tile = tile(208, 192, 128, 3)},
};

static_assert(is_short(kMenu) && is_short(kGroupedMenu), "every kernel is a compile that a user waits for");

// More k-tiles in flight than this only lengthen the set-up, unless a slice would have fewer than three stages.
constexpr int kMostKTiles = 8;

// Integer instructions come in steps of 16 tokens, tall promoted tiles take two instructions, and the tallest tile
// lacks the registers for more heights.
uint8_t height_step(const GemmSpec& kernel) {
  constexpr int kTallest = 256;
  const bool is_halved = kernel.promote && wgmma_tokens(kernel, kernel.tile.m) < kernel.tile.m;
  const int step = (is_integer(kernel.a.type) ? 16 : 8) * (is_halved ? 2 : 1);
  return static_cast<uint8_t>(max(step, kernel.tile.m == kTallest ? 16 : 8));
}

// With few tokens, the staged epilogue is as quick.
bool finishes_in_registers(const GemmSpec& kernel) {
  const Tile& tile = kernel.tile;
  return kernel.split_mode == SplitMode::none && tile.m >= 64 && tile.slices == 1 && swapped_mmas(tile) == 1 &&
         bits_of(kernel.epilogue.out) == 16 && kernel.epilogue.needs.tile_inputs == 0 && !kernel.combines &&
         kernel.epilogue.only_fills_out();
}

bool fits_in_registers(const GemmSpec& kernel) {
  const int mmas = swapped_mmas(kernel.tile);
  const int block_registers = kScaleBlock * bits_of(kernel.b.mma_type) / 64;
  const bool reads_ahead = kernel.tile.k > kScaleBlock || mmas > 1;
  const int beside = kernel.promote ? wgmma_columns(kernel) / 2 + block_registers * (reads_ahead ? 2 : 1)
                                    : 2 * 4 * mmas * swapped_batch(kernel);
  const int for_the_loop = 24 + (kernel.b.zero != Type::none ? 8 : 0) + (kernel.block_scales.a ? 16 : 0);
  return kernel.tile.thread_accumulators() + max<int>(beside, kernel.epilogue.needs.registers) + for_the_loop <=
         consumer_registers(kernel);
}

}  // namespace

Standing swapped_standing(const Problem& problem) {
  if (!may_swap(problem)) return Standing::stays_out;
  return is_low_bit(problem.a.type, problem.b.type) || problem.grouped ? Standing::competes : Standing::stands_by;
}

Standing swapped_dense_standing(const Problem& problem) {
  const Request& request = problem.request;
  // A caller who fixes the split gets the tiles that have every mode.
  const bool wants_plain = request.splits > 1 || request.split_mode != SplitMode::none || request.consumers != 0;
  const bool competes = may_swap(problem) && !is_low_bit(problem.a.type, problem.b.type);
  return competes && !(wants_plain && is_free_to_swap(problem)) ? Standing::competes : Standing::stays_out;
}

std::span<const MenuEntry> swapped_menu() { return kMenu; }

std::span<const MenuEntry> swapped_grouped_menu() { return kGroupedMenu; }

std::span<const MenuEntry> swapped_dense_menu() { return kDenseMenu; }

std::optional<GemmSpec> configure_swapped(GemmSpec draft, const Problem& problem, const DeviceFacts& /*device*/) {
  Tile& tile = draft.tile;
  // Slices change the order of the sum.
  if (tile.slices > 1 && problem.request.batch_invariant) return std::nullopt;
  draft.swapped = true;
  // Below this width an instruction is no quicker. Several widths need more registers than three warpgroups have.
  constexpr int kNarrowest = 32;
  if (draft.grouped && tile.m > kNarrowest && consumer_warpgroups(tile) <= 2)
    draft.row_step = static_cast<uint8_t>(max(kNarrowest, tile.m / 4));
  if (draft.varies_by_launch()) {
    draft.row_step = height_step(draft);
    draft.fewest_rows = static_cast<int16_t>(round_up(int{draft.fewest_rows}, draft.row_step));
  }
  // Against fp8, short groups are MXFP4's, and only e5m2 has the range to take in their scales.
  if (is_low_bit(draft.a.type, draft.b.type))
    draft.b.mma_type = draft.promote && !draft.promotes_groups() ? Type::e5m2 : draft.a.type;
  // To this mainloop, a dense weight's block scales are those of groups.
  if (std::exchange(draft.block_scales.b, false)) draft.b.scale = Type::f32;
  draft.block_scales.segment = kScaleBlock;
  draft.tma_store = problem.out_takes_tma && finishes_in_registers(draft);

  // A row of the weight is one box of TMA, or three of e4m7. A stage holds at least a box of a, and whole blocks if
  // they are promoted.
  const int box_of_b = draft.b.type == Type::e4m7 ? kScaleBlock : 8 * kSwizzleBytes / bits_of(draft.b.type);
  const int shortest = draft.promote ? kScaleBlock : 8 * kSwizzleBytes / bits_of(draft.a.type);
  const int longest = draft.block_scales.a ? kScaleBlock : min(box_of_b, max<int>(tile.k, shortest));
  for (int k = longest; k >= shortest; k /= 2) {
    tile.k = static_cast<int16_t>(k);
    const int wanted = max(kMostKTiles * draft.k_tile() / k, 3 * tile.slices);
    draft.stages = static_cast<uint8_t>(min(Sm90Memory::most_stages(draft), wanted) / tile.slices * tile.slices);
    if (draft.stages >= max(4, 2 * tile.slices) && fits_in_registers(draft)) return draft;
  }
  return std::nullopt;
}

std::optional<GemmSpec> configure_swapped_dense(GemmSpec draft, const Problem& problem, const DeviceFacts& device) {
  const bool many_tokens = draft.tile.m >= kWgmmaRows;
  // Promoted sums leave no registers for many.
  if (wgmma_tokens(draft, draft.tile.m) % height_step(draft) != 0 || (draft.promote && many_tokens))
    return std::nullopt;
  const bool is_crowded = wgmma_tokens(draft, draft.tile.m) < draft.tile.m;
  if (is_crowded && (draft.epilogue.activation != Activation::none || draft.epilogue.user.any())) return std::nullopt;
  const std::optional<GemmSpec> kernel = configure_swapped(draft, problem, device);
  // The staged epilogue would cost many tokens more than they gain, unless it is shared out or spares a repacking.
  const bool may_stage = !many_tokens || draft.split_mode == SplitMode::cluster || draft.b.major == Major::mn;
  if (kernel && !kernel->tma_store && !may_stage && !problem.request.swapped) return std::nullopt;
  return kernel;
}

}  // namespace tgemm::sm90
