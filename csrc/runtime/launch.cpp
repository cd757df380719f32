#include "runtime/launch.h"

#include "core/operands.h"
#include "core/reuse.h"
#include "runtime/passes.h"
#include "runtime/sm90_params.h"

namespace tgemm {
namespace {

// A split that needs more than this runs as several launches, each on some of the rows or matrices.
constexpr int64_t kWorkspaceLimit = 256L << 20;

bool uses_workspace(const Plan& plan) {
  return plan.kernel.split_mode == SplitMode::serial || plan.kernel.split_mode == SplitMode::batched;
}

TileCounts tiles_of(const Call& call, const Plan& plan) {
  return count_tiles(plan.kernel.tile, call.matrices(), call.m, call.n, call.k_bytes());
}

// The workspace is [splits, matrices, M, halves, half_pitch], padded so that every quad is aligned.
struct WorkspaceShape {
  int64_t half_pitch;
  int64_t row_pitch;
  int64_t split_stride;
  int64_t bytes;

  WorkspaceShape(const Call& call, const Plan& plan)
      : half_pitch(round_up(call.n / plan.kernel.epilogue.halves(), kQuad)),
        row_pitch(half_pitch * plan.kernel.epilogue.halves()),
        split_stride(call.matrices() * call.m * row_pitch),
        bytes(plan.splits * split_stride * bytes_of(call.epilogue.accumulator)) {}

  // The call of a reduce over this workspace.
  Call as_partials(Call call, const c10::DataPtr& memory, int splits) const {
    call.tensors[kA] = {reinterpret_cast<uintptr_t>(memory.get()), call.epilogue.accumulator, row_pitch, 1};
    call.stack(kA, kOut, call.m * row_pitch);
    call.k = splits;
    return call;
  }
};

// `params` comes with its workspace, if the plan has one.
void launch_kernel(Stream& stream, const Call& call, const Plan& plan, GemmParams params) {
  const GemmSpec& spec = plan.kernel;
  const DeviceFacts& device = stream.gpu().facts();
  const TileCounts tiles = tiles_of(call, plan);
  const Reuse reuse = reuse_of(plan, tiles, device);
  const auto cluster_ctas = static_cast<int>(plan.cluster.ctas());
  const bool in_cluster = spec.split_mode == SplitMode::cluster;
  const bool persistent = spec.family == Family::sm90 && !in_cluster;
  params.schedule = make_schedule(tiles, plan.cluster, plan.splits, in_cluster, reuse.raster_tiles,
                                  persistent ? device.resident_clusters.at(cluster_ctas) : kMaxIndex);
  params.epilogue = call.epilogue_params();
  // A kernel that leaves the epilogue to `reduce` covers the whole product, gated or not.
  params.epilogue.n = static_cast<uint32_t>(call.n / spec.epilogue.halves());
  params.scale_b_columns = Divisor::of(call.block_scales.segment);

  const Kernel& kernel = stream.gpu().kernel(spec);
  const int64_t blocks = int64_t{params.schedule.clusters} * cluster_ctas;
  const int cluster_size = in_cluster ? plan.splits : cluster_ctas;
  if (spec.family == Family::sm90) {
    Sm90Params sm90 = sm90_params(call, plan, reuse, params);
    stream.launch(kernel, {blocks, sm90_threads(spec.tile), cluster_size}, &sm90);
  } else {
    MultistageParams multistage{rows_of_k(call, kA), rows_of_k(call, kB), static_cast<uint32_t>(call.k_units()),
                                params};
    stream.launch(kernel, {blocks, spec.tile.threads(), cluster_size}, &multistage);
  }
}

void launch_with_workspace(Stream& stream, const Call& call, const Plan& plan) {
  const WorkspaceShape shape(call, plan);
  const c10::DataPtr workspace = Stream::workspace(shape.bytes);
  const Call partials = shape.as_partials(call, workspace, plan.splits);
  GemmParams params{
      .partials = {partials.view(kA), shape.split_stride, shape.half_pitch, static_cast<uint32_t>(plan.splits), true}};
  if (plan.kernel.split_mode == SplitMode::batched) {
    launch_kernel(stream, call, plan, params);
    return run_reduce(stream, partials, shape.split_stride);
  }
  // The counters are this launch's own and are zeroed for it, so no other launch, whole or cut short, affects them.
  const int64_t tiles = tiles_of(call, plan).units(plan.cluster, 1) * plan.cluster.ctas();
  const c10::DataPtr counters = stream.filled_workspace(tiles * int64_t{sizeof(uint32_t)}, 0);
  params.counters = static_cast<uint32_t*>(counters.get());
  launch_kernel(stream, call, plan, params);
}

}  // namespace

void run_plan(Stream& stream, const Call& whole, const Plan& plan) {
  const auto too_big = [&](const Call& call) {
    return tiles_of(call, plan).units(plan.cluster, plan.splits) > kMaxIndex / kMaxCluster ||
           (uses_workspace(plan) && WorkspaceShape(call, plan).bytes > kWorkspaceLimit);
  };
  whole.for_each_slice(too_big, [&](const Call& call) {
    if (uses_workspace(plan)) return launch_with_workspace(stream, call, plan);
    launch_kernel(stream, call, plan, {});
  });
}

}  // namespace tgemm
