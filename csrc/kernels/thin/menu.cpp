// The tiles of the thin kernel, and which of them fit a problem.
#include "core/cost_model.h"
#include "core/operands.h"
#include "kernels/thin/host.h"

namespace tgemm::thin {
namespace {

constexpr Tile tile(int16_t rows, uint8_t slices) { return {.m = rows, .n = kQuad, .slices = slices}; }

// A tiny matrix has a thread to itself. The fewer tiles a product has, the more threads share the K of each.
constexpr MenuEntry kMenu[] = {
    {.tile = tile(1, 1)},
    {.tile = tile(1, 8)},
    {.tile = tile(1, 32), .batched = true},
    {.tile = tile(1, 128), .batched = true},
    {.tile = tile(4, 1)},
    {.tile = tile(4, 8)},
    {.tile = tile(4, 32), .batched = true},
    {.tile = tile(4, 128), .batched = true},
    {.tile = tile(8, 8)},
    {.tile = tile(8, 32), .batched = true},
    {.tile = tile(16, 8)},
    {.tile = tile(16, 32), .batched = true},
};

static_assert(is_short(kMenu), "every kernel is a compile that a user waits for");

// The number of slices decides the order of the sum, and every height of tile has this one.
constexpr int kInvariantSlices = 32;

int accumulator_registers(const GemmSpec& spec) {
  return spec.tile.m * spec.tile.n * bytes_of(spec.epilogue.accumulator) / 4;
}

// An a whose K is not contiguous takes a load for each value, in each tile. Only then is that cheaper than repacking.
bool is_shorter_than_a_launch(const GemmCall& call) {
  constexpr double kMostProducts = 1 << 23;
  constexpr int64_t kDeepest = 1024;
  return call.k <= kDeepest && real(call.matrices()) * real(call.m) * real(call.n) * real(call.k) <= kMostProducts;
}

}  // namespace

bool serves(Family family) { return family == Family::thin; }

std::span<const MenuEntry> menu() { return kMenu; }

int resident_ctas(const GemmSpec& spec) {
  constexpr int kMostBesideAnother = 16;
  return accumulator_registers(spec) > kMostBesideAnother || spec.epilogue.user.any() ? 1 : 2;
}

int tiles_per_sm(const GemmSpec& spec) { return resident_ctas(spec) * Teams(spec).count; }

// Single elements can be read at any pitch and address.
int copy_bytes(const GemmCall& call, Slot slot, Family family, Major major) {
  // Only the product that sums the columns of an interleaved b comes here with runs.
  if (call.tensors[slot].run_stride) return 0;
  const Type type = call.tensors[slot].type;
  if (slot == kA && major == Major::mn) return is_shorter_than_a_launch(call) ? bytes_of(type) : 0;
  return widest_chunk(call, slot, major, widest_copy(type, family, major), bytes_of(type));
}

std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& device) {
  if (draft.split_mode != SplitMode::none && draft.split_mode != SplitMode::batched) return std::nullopt;
  draft.tile.n = static_cast<int16_t>(kQuad * draft.epilogue.halves());
  draft.tile.k = static_cast<int16_t>(thin_depth(draft.a.type));
  if (problem.request.batch_invariant && draft.tile.slices != kInvariantSlices) return std::nullopt;
  // Both halves of a gated b are held widened, beside the accumulators.
  const int most_accumulators = draft.epilogue.gated ? 32 : 64;
  if (accumulator_registers(draft) > most_accumulators || thin_shared_bytes(draft) > device.shared_bytes)
    return std::nullopt;
  return draft;
}

}  // namespace tgemm::thin
