#include "runtime/launch.h"

#include "core/kernel_kinds.h"
#include "core/waves.h"
#include "kernels/passes/host.h"

namespace tgemm {
namespace {

bool uses_workspace(const Plan& plan) {
  return plan.kernel.split_mode == SplitMode::serial || plan.kernel.split_mode == SplitMode::batched;
}

TileCounts tiles_of(const GemmCall& call, const Plan& plan) {
  return count_tiles(plan, call.matrices(), call.m, call.n, call.k);
}

// Rows that name their own matrices are a group each.
TileCounts grouped_tiles(const GemmCall& call, const Plan& plan) {
  return count_tiles(plan, call.grouping.value().groups.count, call.m, call.n, call.k);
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
};

GroupSource group_source(const GemmCall& call, Slot slot, const GemmSpec& spec) {
  const Type type = slot == kScaleB ? spec.b.scale : spec.b.zero;
  if (type == Type::none) return {};
  if ((slot == kScaleB ? spec.b.scale_major : spec.b.zero_major) == Major::mn) return {call.view(slot), true};
  const Matrix& matrix = call.tensors[slot];
  const int64_t bytes = min(spec.window_bytes(type), kVectorBytes);
  const auto aligned = [&](int64_t stride) { return stride * bytes_of(type) % bytes == 0; };
  return {call.view(slot), call.group <= kScaleBlock && matrix.row_stride == 1 && matrix.address % bytes == 0 &&
                               aligned(matrix.column_stride) &&
                               std::all_of(call.batch.begin(), call.batch.end(),
                                           [&](const BatchDim& dim) { return aligned(dim.stride[slot]); })};
}

void add_writes(const GemmCall& call, std::vector<AddressRange>& writes) {
  for (int sink = 0; sink < call.epilogue.sinks(); ++sink)
    writes.push_back(call.range_of(sink_slot(sink), call.m, call.n));
  if (call.epilogue.quantize) writes.push_back(call.range_of(kOutScale, call.m, call.n));
}

// For as long as it lives, the stream's launches write the results of these calls and nothing else.
class DeclaredWrites {
 public:
  DeclaredWrites(Stream& stream, std::span<const GemmCall> calls) : stream_(stream) {
    if (calls[0].epilogue.interleaved) return;
    stream.declare_writes([calls] {
      std::vector<AddressRange> writes;
      for (const GemmCall& call : calls) add_writes(call, writes);
      return writes;
    });
  }

  DeclaredWrites(const DeclaredWrites&) = delete;
  DeclaredWrites& operator=(const DeclaredWrites&) = delete;
  ~DeclaredWrites() { stream_.declare_writes(); }

 private:
  Stream& stream_;
};

// If so, a kernel loads the weight before it waits for the one before.
bool is_weight_settled(const Stream& stream, const GemmCall& call) {
  constexpr int64_t kShortestGroup = 16;
  if (call.grouping || !stream.follows_known_writes()) return false;
  return std::ranges::none_of(std::array{kB, kScaleB, kZeroB}, [&](Slot slot) {
    const int64_t rows = slot == kB ? call.k_units(kB) : ceil_div(call.k, kShortestGroup);
    const AddressRange own = call.range_of(slot, rows, call.epilogue.apart ? call.out_columns() : call.n);
    const int64_t to_up = call.tensors[slot].to_up * bytes_of(call.tensors[slot].type);
    return Stream::chain_writes(own) || Stream::chain_writes({own.first + to_up, own.end + to_up});
  });
}

GemmParams params_of(const GemmCall& call, const Plan& plan, Stream& stream) {
  const DeviceFacts& device = stream.facts();
  GemmParams params{.schedule = call.grouping ? grouped_schedule_of(plan, grouped_tiles(call, plan), call.m)
                                              : schedule_of(plan, tiles_of(call, plan), call.m, device),
                    .epilogue = call.epilogue_params(),
                    .k = static_cast<uint32_t>(call.k),
                    .weight_is_settled = is_weight_settled(stream, call),
                    .scale_b_columns = Divisor::of(call.block_scales.segment),
                    .group_repeats = Divisor::of(max<int64_t>(1, call.group / kScaleBlock)),
                    .group_scales = group_source(call, kScaleB, plan.kernel),
                    .group_zeros = group_source(call, kZeroB, plan.kernel)};
  // A kernel that leaves the epilogue to `reduce` covers the whole product, gated or not.
  params.epilogue.n = static_cast<uint32_t>(call.n / plan.kernel.epilogue.halves());
  return params;
}

void run_split(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  const WorkspaceShape shape(call, plan);
  const Workspace workspace = stream.workspace(shape.bytes);
  ReduceCall reduce{call, plan.splits, shape.split_stride};
  reduce.tensors[kPartials] = {reinterpret_cast<uintptr_t>(workspace.get()), call.epilogue.accumulator, shape.row_pitch,
                               1};
  reduce.stack(kPartials, kOut, call.m * shape.row_pitch);
  params.partials = {reduce.view(kPartials), shape.split_stride, shape.half_pitch, params.schedule.splits, true};
  if (plan.kernel.split_mode == SplitMode::batched) {
    plan.kind->launch(stream, call, plan, params);
    return run_reduce(stream, reduce);
  }
  // The counters are this launch's own and are zeroed for it, so no other launch, whole or cut short, affects them.
  const Workspace counters = stream.filled_workspace(params.schedule.split_tiles() * int64_t{sizeof(uint32_t)}, 0);
  params.counters = static_cast<uint32_t*>(counters.get());
  plan.kind->launch(stream, call, plan, params);
}

// The workspace is [leftover tiles, splits, tile rows, tile columns]. A second kernel adds the splits, as it can spread
// that over all SMs and needs no counters, whose memset would rule out a programmatic dependent launch.
void run_with_tail(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  const GemmSpec& spec = plan.kernel;
  const int64_t splits = params.schedule.splits;
  const int64_t tile_elements = spec.tile.m * spec.tile.n;
  const Workspace workspace =
      stream.workspace(params.schedule.split_tiles() * splits * tile_elements * bytes_of(spec.epilogue.accumulator));
  const View tiles{workspace.get(), spec.tile.n, 1, {splits * tile_elements}};
  params.partials = {tiles, tile_elements, spec.out_columns(), params.schedule.splits, true};
  plan.kind->launch(stream, call, plan, params);
  run_tail_reduce(stream, spec, params);
}

void run_groups(Stream& stream, const GemmCall& call, const Plan& plan, const Grouping& grouping) {
  GemmParams params = params_of(call, plan, stream);
  params.groups = grouping.groups;
  params.combine = grouping.combine.value_or(Combine{});
  params.counters = grouping.counters;
  plan.kind->launch(stream, call, plan, params);
}

}  // namespace

void run_plan(Stream& stream, const GemmCall& whole, const Plan& plan) {
  if (whole.grouping) return run_groups(stream, whole, plan, *whole.grouping);
  const DeclaredWrites writes(stream, {&whole, 1});
  const auto too_big = [&](const GemmCall& call) {
    const int64_t partials = uses_workspace(plan) ? WorkspaceShape(call, plan).bytes : 0;
    const int64_t terms = plan.kernel.multiplies_terms() ? call.along(kA).matrices() * call.m * term_bytes(call.k) : 0;
    return tiles_of(call, plan).units(plan.cluster, plan.splits) > kMaxIndex / kMaxCluster ||
           partials + terms > kWorkspaceLimit;
  };
  for_each_slice(whole, too_big, [&](const GemmCall& call) {
    const GemmParams params = params_of(call, plan, stream);
    if (uses_workspace(plan)) return run_split(stream, call, plan, params);
    if (plan.splits == 1 && params.schedule.splits > 1) return run_with_tail(stream, call, plan, params);
    plan.kind->launch(stream, call, plan, params);
  });
}

void run_joined_plan(Stream& stream, std::span<const GemmCall> calls, const Plan& plan) {
  const DeclaredWrites writes(stream, calls);
  std::vector<GemmParams> params;
  for (const GemmCall& call : calls) params.push_back(params_of(call, plan, stream));
  plan.kind->launch_joined(stream, calls, plan, params);
}

}  // namespace tgemm
