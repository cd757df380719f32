// The tiles of the multistage kernel, and which of them fit a problem.
#include <utility>

#include "core/operands.h"
#include "kernels/multistage/host.h"

namespace tgemm::multistage {
namespace {

constexpr MenuEntry kMenu[] = {
    {.tile = {.m = 128, .n = 256, .warps_m = 2, .warps_n = 4}},
    {.tile = {.m = 128, .n = 128, .warps_m = 2, .warps_n = 2}, .batched = true},
    {.tile = {.m = 64, .n = 128, .warps_m = 2, .warps_n = 2}},
    {.tile = {.m = 64, .n = 64, .warps_m = 2, .warps_n = 2}, .batched = true},
    {.tile = {.m = 128, .n = 32, .warps_m = 4}},
    {.tile = {.m = 32, .n = 32}, .niche = Niche::small_matrices},
    {.tile = {.m = 32, .n = 256, .warps_n = 8}, .niche = Niche::whole_blocks},
    {.tile = {.m = 16, .n = 64, .warps_n = 2}, .batched = true},
    // A low-bit weight's bytes are few beside those of a, so its tiles are wide.
    {.tile = {.m = 64, .n = 256, .warps_n = 8}, .niche = Niche::low_bit, .batched = true},
    {.tile = {.m = 64, .n = 192, .warps_n = 4, .slices = 2}, .niche = Niche::low_bit},
    {.tile = {.m = 16, .n = 128, .warps_n = 4}, .niche = Niche::low_bit, .batched = true},
    // A small tile has work for few warps, so more of them take slices of K.
    {.tile = {.m = 32, .n = 64, .warps_n = 2, .slices = 2}, .batched = true},
    {.tile = {.m = 16, .n = 32, .slices = 4}, .batched = true},
};

static_assert(is_short(kMenu), "every kernel is a compile that a user waits for");

constexpr int kMostWarps = 8;
constexpr int kMostStages = 4;
constexpr int kLongestChain = 4096;  // of float32 FMAs into one sum
constexpr int kSmallestStage = 64;   // bytes of K for each slice: two fragments, to load one behind the other's math

// A newer GPU that has dropped an instruction gets a sequence of others, which needs registers.
bool is_emulated(const GemmSpec& kernel, int architecture) {
  const Type operand = kernel.a.mma_type;
  if (is_scalar(kernel.family) || architecture < 90) return false;
  if (is_fp8(operand)) return architecture < 120;
  return bits_of(operand) == 4 || (architecture > 90 && kernel.family == Family::sm75);
}

// Whether a warp can hold 128 accumulators beside a weight's dequantising.
bool has_room_to_dequantize(const GemmSpec& kernel, int architecture) {
  // Before Hopper ptxas needs a few more registers, which only sm_80 has left, and only without zero points.
  if (architecture < 90 && (architecture != 80 || kernel.b.zero != Type::none)) return false;
  return kernel.family == Family::sm80 && !kernel.a.is_widened() && !kernel.promote && bits_of(kernel.b.type) == 4 &&
         min(kernel.a.copy_bytes, kernel.b.copy_bytes) == kVectorBytes && !kernel.a.gathered &&
         kernel.epilogue.needs.registers <= kMostProgramRegisters / 2;
}

// Accumulators may take half of a thread's registers, and fewer where fragments, copies or promotion need many.
int most_thread_accumulators(const GemmSpec& kernel, int architecture) {
  const Type operand = kernel.a.type;
  if (kernel.epilogue.needs.registers > kMostProgramRegisters / 2 && !kernel.b.is_widened()) return 64;
  if (kernel.b.is_widened())
    return kernel.promote || is_scalar(kernel.family) ? 32 : has_room_to_dequantize(kernel, architecture) ? 128 : 64;
  if (kernel.family == Family::simt && bits_of(operand) < 32) return 64;  // unpacked values
  if (kernel.family == Family::simt && kernel.epilogue.gated) return 64;  // two sources for each of many words
  const bool narrow_copies = !is_scalar(kernel.family) && min(kernel.a.copy_bytes, kernel.b.copy_bytes) < kVectorBytes;
  const bool on_tensor_cores_of_volta = kernel.family == Family::wmma || kernel.family == Family::sm70;
  return kernel.promote || operand == Type::f64 || narrow_copies || on_tensor_cores_of_volta ? 64 : 128;
}

// A stage's length is counted in values of K.
int shortest_stage(const GemmSpec& kernel) {
  return kernel.tile.slices * 8 * kSmallestStage / bits_of(kernel.a.mma_type);
}

int longest_stage(const GemmSpec& kernel, int architecture) {
  const bool short_stages = is_scalar(kernel.family) && kernel.a.type != Type::f64;
  const bool crowded = is_fp8(kernel.a.mma_type) && !kernel.promote && is_emulated(kernel, architecture);
  if (short_stages || crowded) return shortest_stage(kernel);
  // Few rows of a against a low-bit weight leave room for more of the weight.
  if (kernel.b.is_widened() && kernel.tile.m <= 32) return kScaleBlock;
  if (has_room_to_dequantize(kernel, architecture) && (kernel.tile.slices > 1 || kernel.tile.warp_rows() > 64))
    return kScaleBlock;
  // Bytes whose scales must first be converted leave no registers for a long stage.
  const OperandSpec& b = kernel.b;
  if (bits_of(b.type) == 8 && b.scale != Type::none && b.scale != b.mma_type) return shortest_stage(kernel);
  return shortest_stage(kernel) *
         (copies_asynchronously(kernel.family, architecture) && kernel.tile.slices == 1 ? 2 : 1);
}

// Tensor cores that lack fp8, or cannot mix it with a low-bit weight, take it as float16, whose sums need no promoting.
void choose_mma_types(GemmSpec& draft, int architecture) {
  const bool low_bit = is_low_bit(draft.a.type, draft.b.type);
  if (is_scalar(draft.family)) {
    if (low_bit) draft.b.mma_type = Type::f32;
  } else if (is_fp8(draft.a.type) && (low_bit || draft.family == Family::sm75 || architecture < 89)) {
    // MXFP4's scales go into its values, and want bfloat16's range.
    const bool short_groups = draft.b.group < kScaleBlock;
    draft.a.mma_type = draft.b.mma_type = short_groups && draft.family == Family::sm80 ? Type::bf16 : Type::f16;
    draft.promote = draft.block_scales.any() || (draft.b.scale != Type::none && !short_groups);
  } else if (low_bit) {
    draft.b.mma_type = draft.a.type;
  }
}

}  // namespace

bool serves(Family family) {
  constexpr std::array kFamilies{Family::simt, Family::dp4a, Family::wmma, Family::sm70, Family::sm75, Family::sm80};
  return std::find(kFamilies.begin(), kFamilies.end(), family) != kFamilies.end();
}

std::span<const MenuEntry> menu() { return kMenu; }

int copy_bytes(const GemmCall& call, Slot slot, Family family, Major major) {
  const Type type = call.tensors[slot].type;
  // If all lines are one, every CTA queues for the same few slices of L2.
  const Lines lines = operand_lines(call, slot, major);
  if (lines.lines > 1 && lines.line_stride == 0) return 0;
  return widest_chunk(call, slot, major, widest_copy(type, family, major), word_bytes(type));
}

std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& device) {
  Tile& tile = draft.tile;
  choose_mma_types(draft, device.architecture);
  // Slices change the order of the sum, and lengthen a stage, which must not span two blocks of scales.
  if (tile.slices > 1 && (problem.request.batch_invariant || draft.block_scales.any())) return std::nullopt;
  if (is_low_bit(draft.a.type, draft.b.type) && shortest_stage(draft) > kScaleBlock) return std::nullopt;
  const int most_accumulators =
      most_thread_accumulators(draft, device.architecture) / (is_emulated(draft, device.architecture) ? 2 : 1);
  // With 128 scalar accumulators, a warp that has a scheduler to itself runs at two thirds of the speed.
  const int best_accumulators = is_scalar(draft.family) ? min(most_accumulators, 64) : most_accumulators;
  // Side by side, no two warps dequantise the same weights.
  if (is_low_bit(draft.a.type, draft.b.type) && !is_scalar(draft.family) && !draft.a.is_widened() &&
      tile.thread_accumulators() <= best_accumulators && tile.warp_columns() >= kSubtileRows * tile.warps_m) {
    tile.warps_n *= std::exchange(tile.warps_m, 1);
  }
  if (tile.thread_accumulators() > best_accumulators && tile.warps() < kMostWarps) tile.warps_n *= 2;
  if (tile.thread_accumulators() > most_accumulators) return std::nullopt;

  // One long chain of float32 additions loses more bits than cuBLAS, which splits a deep K or a small output's. Small
  // tiles have the registers to promote runs of K. That changes the order of the sum, unless no other tile may run.
  if (draft.family == Family::simt && draft.a.type == Type::f32) {
    const bool is_deep = problem.k > kLongestChain;
    const bool has_room = tile.thread_accumulators() <= 64;
    if (is_deep && !has_room) return std::nullopt;
    draft.promote = has_room && (is_deep || !problem.request.batch_invariant);
  }

  // Where registers leave room for two CTAs on an SM, shared memory should too.
  const int share = device.shared_bytes_for(tile.warps() < kMostWarps ? 2 : 1);
  const bool asynchronous = copies_asynchronously(draft.family, device.architecture);
  for (const int capacity : {share, device.shared_bytes}) {
    for (int k = longest_stage(draft, device.architecture); k >= shortest_stage(draft); k /= 2) {
      tile.k = static_cast<int16_t>(k);
      for (draft.stages = asynchronous ? kMostStages : 2; draft.stages >= (asynchronous ? 3 : 2); --draft.stages) {
        if (MultistageMemory(draft).total <= capacity) return draft;
      }
    }
  }
  return std::nullopt;
}

}  // namespace tgemm::multistage
