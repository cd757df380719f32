#include "runtime/sm90_launch.h"

#include "plan/reuse.h"
#include "runtime/passes.h"
#include "runtime/tensor_map.h"

namespace tgemm {
namespace {

// A split that needs more than this runs as several launches, each on some of the rows or matrices.
constexpr int64_t kWorkspaceLimit = 256L << 20;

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

  // A call whose output is this workspace, with one batch dimension for the parts of all matrices.
  Call as_output(const Call& product, const c10::DataPtr& memory, int parts) const {
    Call call{.m = product.m, .n = row_pitch, .epilogue = {.out = product.epilogue.accumulator}};
    call.tensors[kOut] = {reinterpret_cast<uintptr_t>(memory.get()), call.epilogue.out, row_pitch, 1};
    call.batch.emplace_back(BatchDim{parts * product.matrices()}).stride[kOut] = call.m * row_pitch;
    return call;
  }

  // The call of a reduce over this workspace.
  Call as_partials(Call call, const c10::DataPtr& memory, int parts) const {
    call.tensors[kA] = {reinterpret_cast<uintptr_t>(memory.get()), call.epilogue.accumulator, row_pitch, 1};
    call.stack(kA, kOut, call.m * row_pitch);
    call.k = parts;
    return call;
  }
};

// `half_rows` is the tile's size along the operand's rows: of each half, for a gated weight.
void describe_operand(const Call& call, Slot slot, Major major, int64_t rows, int half_rows, bool streamed,
                      OperandMaps& maps, OperandParams& params) {
  params.rows = static_cast<uint32_t>(rows);
  for (size_t i = 0; i < call.batch.size(); ++i) {
    const bool broadcast = call.batch[i].stride[slot] == 0;
    params.batch_mask.at[i] = broadcast ? 0 : ~0U;
    if (broadcast) streamed = false;
  }
  params.streamed = streamed;
  const int whole_rows = major == Major::k ? half_rows : kMnMajorBox;
  const int edge_rows = major == Major::k ? static_cast<int>(rows % half_rows) : 0;
  maps.whole = operand_map(call, slot, major, edge_rows == rows ? edge_rows : whole_rows);
  maps.edge = edge_rows == 0 || edge_rows == rows ? maps.whole : operand_map(call, slot, major, edge_rows);
}

Sm90Params params_of(const Call& call, const Plan& plan, const DeviceFacts& device) {
  const Sm90Spec& spec = plan.kernel;
  const TileCounts tiles = tiles_of(call, plan);
  // A kernel that leaves the epilogue to `reduce` covers the whole product, gated or not.
  const int64_t columns = call.n / spec.epilogue.halves();
  // The blocks of a cluster split have one unit each.
  const bool in_cluster = spec.split == SplitMode::cluster;
  const int64_t most_clusters = in_cluster ? kMaxIndex : device.resident_clusters.at(plan.patch.blocks());
  const Reuse reuse = reuse_of(plan, tiles, device);

  Sm90Params params{};
  params.schedule = make_schedule(tiles, plan.patch, plan.parts, in_cluster, reuse.band_tiles, most_clusters);
  describe_operand(call, kA, spec.a_major, call.m, spec.tile.m, reuse.a.streamed, params.a_maps, params.a);
  describe_operand(call, kB, spec.b_major, columns, spec.out_columns(), reuse.b.streamed, params.b_maps, params.b);
  if (spec.tma_store && spec.split == SplitMode::none) {
    params.out_map = out_map(call, panel_row_bytes(spec.epilogue.out, spec.out_columns()));
  }
  for (uint32_t column = 0; column < plan.patch.n; ++column) params.patch_row_ranks |= 1U << column * plan.patch.m;

  params.matrices = static_cast<uint32_t>(tiles.matrices);

  params.epilogue = call.epilogue_params();
  params.epilogue.n = static_cast<uint32_t>(columns);
  return params;
}

Grid grid_of(const Plan& plan, const Schedule& schedule) {
  const auto blocks = static_cast<int>(plan.patch.blocks());
  return {int64_t{schedule.clusters} * blocks, plan.kernel.tile.threads(),
          plan.kernel.split == SplitMode::cluster ? plan.parts : blocks};
}

void launch(Stream& stream, const Call& call, const Plan& plan) {
  const Kernel& kernel = stream.gpu().kernel(plan.kernel);
  Sm90Params params = params_of(call, plan, stream.gpu().facts());
  const Grid grid = grid_of(plan, params.schedule);
  if (!uses_workspace(plan)) return stream.launch(kernel, grid, &params);

  const WorkspaceShape shape(call, plan);
  const c10::DataPtr workspace = Stream::workspace(shape.bytes);
  const Call partials = shape.as_partials(call, workspace, plan.parts);

  if (plan.kernel.split == SplitMode::batched) {
    params.out_map = out_map(shape.as_output(call, workspace, plan.parts),
                             panel_row_bytes(plan.kernel.epilogue.out, plan.kernel.tile.n));
    stream.launch(kernel, grid, &params);
    run_reduce(stream, partials, shape.part_stride);
  } else {
    // The counters are this launch's own and are zeroed for it, so no other launch, whole or cut short, affects them.
    const int64_t tiles = tiles_of(call, plan).units(plan.patch, 1) * plan.patch.blocks();
    params.partials = {partials.view(kA), shape.part_stride, shape.half_pitch, static_cast<uint32_t>(plan.parts), true};
    const c10::DataPtr counters = stream.filled_workspace(tiles * int64_t{sizeof(uint32_t)}, 0);
    params.counters = static_cast<uint32_t*>(counters.get());
    stream.launch(kernel, grid, &params);
  }
}

}  // namespace

void run_sm90(Stream& stream, const Call& whole, const Plan& plan) {
  const auto too_big = [&](const Call& call) {
    return tiles_of(call, plan).units(plan.patch, plan.parts) > kMaxIndex / kMaxCluster ||
           (uses_workspace(plan) && WorkspaceShape(call, plan).bytes > kWorkspaceLimit);
  };
  whole.for_each_slice(too_big, [&](const Call& call) { launch(stream, call, plan); });
}

}  // namespace tgemm
