#include "runtime/sm90_launch.h"

#include "runtime/knob.h"
#include "runtime/passes.h"
#include "runtime/tensor_map.h"

namespace tgemm {
namespace {

// A split that needs more than this runs as several launches, each on some of the rows or matrices.
constexpr int64_t kWorkspaceLimit = 256L << 20;

// Rows of the output in one band of the schedule: what the blocks of a wave cover is then about square.
constexpr int kBandRows = 2048;

bool uses_workspace(const Plan& plan) {
  return plan.kernel.split == SplitMode::serial || plan.kernel.split == SplitMode::batched;
}

TileCounts tiles_of(const Call& call, const Plan& plan) {
  return count_tiles(plan.kernel, call.matrices(), call.m, call.n, call.k);
}

// The workspace is [parts, matrices, M, halves, half_pitch], padded so that every quad is aligned.
struct WorkspaceShape {
  int64_t half_pitch;
  int64_t row_pitch;
  int64_t part_stride;
  int64_t bytes;

  WorkspaceShape(const Call& call, const Plan& plan)
      : half_pitch(round_up(call.n / plan.kernel.epilogue.halves(), kQuad)),
        row_pitch(half_pitch * plan.kernel.epilogue.halves()),
        part_stride(call.matrices() * call.m * row_pitch),
        bytes(plan.parts * part_stride * bytes_of(call.epilogue.accumulator)) {}

  // The call of a reduce over this workspace.
  Call as_partials(Call call, const c10::DataPtr& memory, int parts) const {
    call.tensors[kA] = {reinterpret_cast<uintptr_t>(memory.get()), call.epilogue.accumulator, row_pitch, 1};
    call.stack(kA, kOut, call.m * row_pitch);
    call.k = parts;
    return call;
  }
};

OperandParams operand_params(const Call& call, Slot slot, bool one_reader) {
  OperandParams params{.read_once = one_reader};
  for (size_t i = 0; i < call.batch.size(); ++i) {
    const bool broadcast = call.batch[i].stride[slot] == 0;
    params.batch_mask.at[i] = broadcast ? 0 : ~0U;
    if (broadcast) params.read_once = false;
  }
  return params;
}

Sm90Params params_of(const Call& call, const Plan& plan) {
  const Sm90Spec& spec = plan.kernel;
  const Tile& tile = spec.tile;
  const TileCounts tiles = tiles_of(call, plan);
  const bool a_shared = plan.pairing == Pairing::along_n;
  const bool b_shared = plan.pairing == Pairing::along_m;

  // With few rows, TMA brings those alone. wgmma multiplies whatever the rest of the stage holds, and the epilogue
  // drops those rows of the result.
  const int a_boxes = boxes_per_tile(tile.m, spec.a_major, 1, a_shared);
  const int a_rows = a_boxes == 1 && spec.a_major == Major::k && knob("SHORT", 1)
                         ? static_cast<int>(lesser<int64_t>(tile.m, call.m))
                         : tile.m;
  const int b_boxes = boxes_per_tile(tile.n, spec.b_major, spec.epilogue.halves(), b_shared);

  Sm90Params params{};
  params.a_map = operand_map(call, kA, spec.a_major, a_rows / a_boxes);
  params.b_map = operand_map(call, kB, spec.b_major, tile.n / b_boxes);
  if (spec.tma_store) params.out_map = out_map(call, panel_row_bytes(spec.epilogue.out, spec.out_columns()));
  params.schedule = make_schedule(tiles, plan.pairing, plan.parts, knob("BAND", kBandRows) / tile.m);
  params.a = operand_params(call, kA, knob("EVICT", 1) && tiles.unit_columns(plan.pairing) == 1);
  params.b = operand_params(call, kB, knob("EVICT", 1) && tiles.unit_rows(plan.pairing) == 1);
  params.stage_bytes = (a_rows + tile.n) * kStepBytes;
  params.prefetch_steps = b_shared ? 0 : lesser<uint32_t>(params.schedule.steps_per_part, knob("PREFETCH", 0) / tile.n);
  params.epilogue = call.epilogue_params();
  // A kernel that leaves the epilogue to `reduce` covers the whole product, gated or not.
  params.epilogue.n = call.n / spec.epilogue.halves();
  return params;
}

Grid grid_of(Gpu& gpu, const Kernel& kernel, const Plan& plan, int64_t units) {
  const int threads = plan.kernel.tile.threads();
  if (plan.kernel.split == SplitMode::cluster) return {units, threads, plan.parts};
  if (plan.pairing == Pairing::none) return {lesser<int64_t>(units, gpu.facts().multiprocessors), threads};
  return {2 * lesser<int64_t>(units, gpu.resident_pairs(kernel, threads)), threads, 2};
}

void launch(Stream& stream, const Call& call, const Plan& plan) {
  const Kernel& kernel = stream.gpu().kernel(plan.kernel);
  Sm90Params params = params_of(call, plan);
  const Grid grid = grid_of(stream.gpu(), kernel, plan, params.schedule.units);
  if (!uses_workspace(plan)) return stream.launch(kernel, grid, &params);

  const WorkspaceShape shape(call, plan);
  const c10::DataPtr workspace = Stream::workspace(shape.bytes);
  const Call partials = shape.as_partials(call, workspace, plan.parts);
  params.partials = {partials.view(kA), shape.part_stride, shape.half_pitch, static_cast<uint32_t>(plan.parts), true};
  if (plan.kernel.split == SplitMode::batched) {
    stream.launch(kernel, grid, &params);
    run_reduce(stream, partials, shape.part_stride);
  } else {
    // The counters are this launch's own and are zeroed for it, so no other launch, whole or cut short, affects them.
    const int64_t tiles = tiles_of(call, plan).units(plan.pairing, 1) * pair_size(plan.pairing);
    const c10::DataPtr counters = stream.filled_workspace(tiles * int64_t{sizeof(uint32_t)}, 0);
    params.counters = static_cast<uint32_t*>(counters.get());
    stream.launch(kernel, grid, &params);
  }
}

}  // namespace

void run_sm90(Stream& stream, const Call& whole, const Plan& plan) {
  const auto too_big = [&](const Call& call) {
    return tiles_of(call, plan).units(plan.pairing, plan.parts) > kMaxIndex / 2 ||
           (uses_workspace(plan) && WorkspaceShape(call, plan).bytes > kWorkspaceLimit);
  };
  whole.for_each_slice(too_big, [&](const Call& call) { launch(stream, call, plan); });
}

}  // namespace tgemm
