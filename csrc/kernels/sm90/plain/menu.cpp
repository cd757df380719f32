// The tiles of the Hopper kernel, and which of them fit a problem.
#include "core/operands.h"
#include "kernels/sm90/host.h"

namespace tgemm::sm90 {
namespace {

constexpr Tile tile(int16_t m, int16_t n, int warpgroups, uint8_t consumers = 1) {
  return {.m = m, .n = n, .warps_m = static_cast<uint8_t>(warpgroups * kWarpgroupWarps), .consumers = consumers};
}

constexpr MenuEntry kMenu[] = {
    // Few rows: the width spreads N over the SMs.
    {.tile = tile(64, 32, 1), .cluster = true},
    {.tile = tile(64, 48, 1)},
    {.tile = tile(64, 64, 1)},
    {.tile = tile(64, 96, 1)},
    {.tile = tile(64, 128, 1), .batched = true},
    {.tile = tile(64, 256, 1), .niche = Niche::whole_blocks, .cluster = true},
    // Cooperative: sizes that fit a problem into whole waves.
    {.tile = tile(128, 64, 2)},
    {.tile = tile(128, 80, 2)},
    {.tile = tile(128, 96, 2)},
    {.tile = tile(128, 112, 2), .batched = true},
    {.tile = tile(128, 128, 2)},
    {.tile = tile(128, 192, 2), .niche = Niche::promoted, .batched = true},
    {.tile = tile(128, 224, 2)},
    {.tile = tile(128, 256, 2)},
    {.tile = tile(192, 112, 3), .niche = Niche::promoted},
    {.tile = tile(192, 128, 3)},
    {.tile = tile(192, 192, 3)},
    {.tile = tile(256, 128, 2)},
    // Ping-pong: the epilogue hides behind the next tile.
    {.tile = tile(128, 128, 1, 2)},
    {.tile = tile(128, 144, 1, 2)},
    {.tile = tile(128, 160, 1, 2)},
    {.tile = tile(128, 192, 1, 2)},
};

// A warpgroup skips the rows that a group's tile lacks.
constexpr MenuEntry kGroupedMenu[] = {
    {.tile = tile(64, 128, 1)},  {.tile = tile(64, 256, 1)},  {.tile = tile(128, 128, 2)},
    {.tile = tile(128, 192, 2)}, {.tile = tile(128, 256, 2)}, {.tile = tile(128, 128, 1, 2)},
};

static_assert(is_short(kMenu) && is_short(kGroupedMenu), "every kernel is a compile that a user waits for");

bool is_lean(const EpilogueSpec& epilogue) {
  const int most_broadcasts = std::max(epilogue.needs.row_words, epilogue.needs.column_words);
  const bool plain_out = epilogue.out == Type::f32 || bits_of(epilogue.out) == 16;
  return epilogue.activation == Activation::none && !epilogue.has_c() && !epilogue.zero_a && !epilogue.user.any() &&
         (plain_out ? most_broadcasts <= 1 : epilogue.exact && most_broadcasts == 0);
}

// Several sinks may hold more than a program's estimate can say.
bool has_crowded_sinks(const GemmSpec& kernel) {
  const EpilogueSpec& epilogue = kernel.epilogue;
  const bool is_tight = kernel.tile.n == 256 && (kernel.promote || epilogue.needs.heavy_steps > 0);
  return !epilogue.gated && (epilogue.stores > (is_tight ? 1 : 2) ||
                             (epilogue.reductions > 1 && epilogue.needs.registers == kMostProgramRegisters));
}

bool fits_in_registers(const GemmSpec& kernel) {
  const int accumulators = kernel.tile.thread_accumulators();
  const int k_tile_accumulators = kernel.promote ? wgmma_columns(kernel) / 2 : 0;
  const int weights = kernel.block_scales.b ? 3 * held_segments(kernel) : 0;  // of two rows, and the next wgmma's scale
  // Integer sums are converted while the scales of their columns are on their way.
  const bool by_column = kernel.block_scales.b && kernel.block_scales.segment == 1;
  const int converted = by_column && is_integer(kernel.a.type) && kernel.tile.n == 256 ? 2 * k_tile_accumulators : 0;
  constexpr int kForTheLoop = 12;
  constexpr int kMostBesideAnyEpilogue = 160;
  constexpr int kForAnyEpilogue = 32;
  if (accumulators > kMostProgramRegisters && has_crowded_sinks(kernel)) return false;
  if (const int program = kernel.epilogue.needs.registers;
      program > 0 && accumulators + kForAnyEpilogue + program > consumer_registers(kernel))
    return false;
  return accumulators + k_tile_accumulators + weights + converted + kForTheLoop <= consumer_registers(kernel) &&
         (accumulators <= kMostBesideAnyEpilogue || kernel.split_mode == SplitMode::batched ||
          is_lean(kernel.epilogue));
}

}  // namespace

bool serves(Family family) { return family == Family::sm90; }

Standing standing(const Problem& problem) {
  if (multiplies_terms(problem)) return Standing::stays_out;
  if (!may_swap(problem)) return Standing::competes;
  if (!is_free_to_swap(problem) || is_low_bit(problem.a.type, problem.b.type)) return Standing::stays_out;
  // With a handful of rows in a group, only swapped operands waste no math, and no room in the stages.
  constexpr int64_t kHandful = 4;
  return problem.grouped && problem.m <= kHandful * problem.matrices ? Standing::stands_by : Standing::competes;
}

std::span<const MenuEntry> menu() { return kMenu; }

std::span<const MenuEntry> grouped_menu() { return kGroupedMenu; }

int copy_bytes(const GemmCall& call, Slot slot, Family /*family*/, Major major) {
  const Matrix& matrix = call.tensors[slot];
  // The boxes of a gated weight's up half must start on 16 bytes too.
  const bool up_aligned = slot == kA || major == Major::k || !call.epilogue.gated ||
                          call.out_columns() * bytes_of(matrix.type) % kVectorBytes == 0;
  const bool by_tma = up_aligned && !matrix.run_stride && tma_addresses(call, slot, operand_lines(call, slot, major));
  const bool in_vectors = slot != kA || !call.gathers() || matrix.padded || call.k_bytes(kA) % kVectorBytes == 0;
  return by_tma && in_vectors ? kVectorBytes : 0;
}

std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& /*device*/) {
  draft.tile.k = static_cast<int16_t>(draft.k_tile());
  if (draft.b.type == Type::f32) draft.b.major = Major::k;  // it is repacked if need be
  if (draft.grouped) draft.row_step = kWgmmaRows;
  draft.tma_store = draft.split_mode == SplitMode::none ? problem.out_takes_tma && !draft.combines
                                                        : draft.split_mode == SplitMode::batched;
  draft.stages = static_cast<uint8_t>(Sm90Memory::most_stages(draft));
  const int columns = draft.out_columns();
  const bool whole_boxes = draft.b.major == Major::k || columns % mn_major_box(draft.b.type) == 0;
  const bool whole_buffers = columns % 16 == 0 && columns * bits_of(draft.stored_type()) % (8 * kVectorBytes) == 0;
  const bool splittable = (draft.split_mode == SplitMode::none && !draft.combines) || draft.tile.consumers == 1;
  if (whole_boxes && whole_buffers && splittable && fits_in_registers(draft) && draft.stages >= 3) return draft;
  return std::nullopt;
}

}  // namespace tgemm::sm90
