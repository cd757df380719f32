// The Hopper kernel's arguments: its tensor maps, which are encoded for each launch so that none can go stale, and what
// it prefetches.
#include <bit>
#include <cmath>

#include "core/operands.h"
#include "core/waves.h"
#include "kernels/sm90/host.h"
#include "runtime/stream.h"

namespace tgemm::sm90 {
namespace {

// How much L2 fetches on a miss. One line is quicker than two with low-bit weights and with batched splits.
CUtensorMapL2promotion l2_fetch_size(const GemmSpec& spec) {
  const bool one_line = is_low_bit(spec.a.type, spec.b.type) || spec.split_mode == SplitMode::batched;
  return one_line ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
}

TensorMap encode(const Call& call, const GemmSpec& spec, Slot slot, const Lines& matrix, int box_bytes, int box_lines,
                 cuuint32_t line_step = 1) {
  constexpr std::array kTypeBySize{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                   CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  constexpr std::array kSwizzleByVectors{CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B,
                                         CU_TENSOR_MAP_SWIZZLE_64B, CU_TENSOR_MAP_SWIZZLE_128B};
  constexpr int kRank = 2 + kBatchDims;
  const auto size = static_cast<unsigned>(bytes_of(call.tensors[slot].type));
  const auto line_bytes = static_cast<cuuint64_t>(matrix.lines == 1 ? round_up(matrix.length * size, kVectorBytes)
                                                                    : matrix.line_stride * size);
  std::array<cuuint64_t, kRank> sizes{static_cast<cuuint64_t>(matrix.length), static_cast<cuuint64_t>(matrix.lines), 1,
                                      1, 1};
  std::array<cuuint64_t, kRank - 1> strides{line_bytes, line_bytes, line_bytes, line_bytes};
  for (size_t i = 0; i < call.batch.size(); ++i) {
    // A broadcast dimension keeps size 1, and the kernel masks its coordinate.
    if (call.batch[i].stride[slot] == 0) continue;
    sizes[2 + i] = call.batch[i].size;
    strides[1 + i] = call.batch[i].stride[slot] * size;
  }
  const std::array<cuuint32_t, kRank> box{box_bytes / size, line_step * box_lines, 1, 1, 1};
  const std::array<cuuint32_t, kRank> steps{1, line_step, 1, 1, 1};

  // wgmma would cut a float32's last bits off. This type makes TMA round them.
  const bool tf32 = slot != kOut && spec.a.mma_type == Type::tf32;
  CUtensorMap map;
  driver().cuTensorMapEncodeTiled(
      &map, tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : kTypeBySize.at(std::countr_zero(size)), kRank,
      reinterpret_cast<void*>(call.tensors[slot].address), sizes.data(), strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      kSwizzleByVectors.at(std::countr_zero(static_cast<unsigned>(box_bytes / kVectorBytes))), l2_fetch_size(spec),
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return std::bit_cast<TensorMap>(map);
}

// A call whose output is the workspace, with one batch dimension for the splits of all matrices.
Call into_workspace(const Call& product, const Partials& partials) {
  const int64_t row_pitch = partials.view.row_stride;
  Call call{.m = product.m, .n = row_pitch};
  call.tensors[kOut] = {reinterpret_cast<uintptr_t>(partials.view.data), product.epilogue.accumulator, row_pitch, 1};
  call.batch.emplace_back(BatchDim{partials.splits * product.matrices()}).stride[kOut] = call.m * row_pitch;
  return call;
}

TensorMap out_map(const Call& call, const GemmSpec& spec) {
  if (spec.swapped)
    return encode(call, spec, kOut, out_lines(call), 2 * kWgmmaRows / spec.epilogue.halves(),
                  swapped_box_tokens(spec.tile));
  return encode(call, spec, kOut, out_lines(call), staging_row_bytes(spec.stored_type(), spec.out_columns()),
                kSubtileRows);
}

// One operand of one launch. Rows of b are counted in each half of a gated weight.
class OperandSetup {
 public:
  OperandSetup(const GemmCall& call, Slot slot, const Plan& plan)
      : call_(call),
        slot_(slot),
        plan_(plan),
        spec_(slot == kA ? plan.kernel.a : plan.kernel.b),
        operand_(operand_of(call, slot)),
        halves_(slot == kB ? plan.kernel.epilogue.halves() : 1),
        rows_(is_apart() ? operand_.rows : operand_.rows / halves_),
        tile_rows_(slot == kA ? plan.tile().m : plan.kernel.out_columns()) {}

  OperandMaps maps() const {
    const bool k_major = spec_.major == Major::k;
    const auto map = [&](int box_rows) {
      return encode(call_, plan_.kernel, slot_, operand_lines(call_, slot_, spec_.major),
                    box_bytes(spec_.bytes(plan_.kernel.tile.k)), box_rows, alternates() ? 2 : 1);
    };
    if (slot_ == kA && call_.grouping) return spec_.gathered ? OperandMaps{} : OperandMaps{map(plan_.kernel.row_step)};
    const int edge_rows = k_major ? static_cast<int>(rows_ % tile_rows_) : 0;
    const TensorMap whole = map(edge_rows == rows_ ? edge_rows : k_major ? tile_rows_ : mn_major_box(spec_.type));
    return {whole, edge_rows == 0 || edge_rows == rows_ ? whole : map(edge_rows)};
  }

  OperandParams params(const OperandReuse& reuse) const {
    OperandParams params{.rows = static_cast<uint32_t>(rows_),
                         .tile_rows = static_cast<uint32_t>(tile_rows_),
                         .streamed = reuse.streamed};
    for (size_t i = 0; i < call_.batch.size(); ++i) {
      const bool broadcast = call_.batch[i].stride[slot_] == 0;
      params.batch_mask.at[i] = broadcast ? 0 : ~0U;
      if (broadcast) params.streamed = false;
    }
    return params;
  }

  // The start of what the first wave reads. All of it lies inside the operand.
  L2Prefetch prefetch(const Schedule& schedule, const DeviceFacts& device) const {
    const GemmSpec& kernel = plan_.kernel;
    const bool split = schedule.whole_units == 0;
    const int64_t splits = split ? schedule.splits : 1;
    const int64_t split_k = int64_t{split ? schedule.k_tiles_per_split : schedule.k_tiles} * kernel.k_tile();
    const int64_t clusters = ceil_div(int64_t{schedule.clusters}, splits);
    const int64_t across = min<int64_t>(ceil_div(clusters, int64_t{schedule.raster_rows.value}), schedule.columns);
    const int64_t tiles = slot_ == kA ? ceil_div(clusters, across) * plan_.cluster.m : across * plan_.cluster.n;
    const int64_t matrices = ceil_div(clusters, int64_t{schedule.per_matrix.value});
    int64_t rows = min(rows_, tiles * tile_rows_);

    // The planes are splits, halves or matrices. What that leaves out is merely loaded later.
    int64_t planes = 1;
    int64_t plane_stride = 0;
    if (splits > 1) {
      planes = splits;
      plane_stride = call_.units_along_k(slot_, split_k) * operand_.k_stride;
      if (!is_apart()) rows *= halves_;
    } else if (alternates()) {
      rows *= halves_;
    } else if (halves_ > 1) {
      planes = halves_;
      plane_stride = is_apart() ? call_.tensors[kB].to_up : rows_ * operand_.row_stride;
    } else if (matrices > 1 && call_.batch[0].stride[slot_] != 0) {
      planes = min(matrices, call_.batch[0].size);
      plane_stride = call_.batch[0].stride[slot_];
    }

    // Memory has about a microsecond before the first load. More, or more than half of the pipeline or of a short K,
    // would hold up the first stage.
    const int64_t stage_bytes = planes * rows * spec_.bytes(kernel.tile.k);
    const int64_t in_time = std::llround(device.bytes_per_microsecond / static_cast<double>(stage_bytes));
    const int64_t stages =
        std::clamp<int64_t>(in_time, 1, min<int64_t>(kernel.stages / 2, ceil_div(split_k / kernel.tile.k, 2)));
    const int64_t units = call_.units_along_k(slot_, min(stages * kernel.tile.k, call_.k - (splits - 1) * split_k));
    const int64_t size = bytes_of(spec_.type);
    const bool k_major = spec_.major == Major::k;
    const int64_t runs = k_major ? rows : units;
    const int64_t run_lines = ceil_div((k_major ? units : rows) * size, kCacheLine);
    return {.data = reinterpret_cast<const uint8_t*>(call_.tensors[slot_].address),
            .run_stride = (k_major ? operand_.row_stride : operand_.k_stride) * size,
            .plane_stride = plane_stride * size,
            .run_lines = Divisor::of(run_lines),
            .plane_runs = Divisor::of(runs),
            .lines = static_cast<uint32_t>(planes * runs * run_lines)};
  }

 private:
  bool alternates() const { return slot_ == kB && plan_.kernel.epilogue.alternating; }
  bool is_apart() const { return slot_ == kB && plan_.kernel.epilogue.apart; }

  const GemmCall& call_;
  Slot slot_;
  const Plan& plan_;
  const OperandSpec& spec_;
  Operand operand_;
  int64_t halves_;
  int64_t rows_;
  int tile_rows_;
};

GatheredRows gathered_rows(const GemmCall& call) {
  const Matrix& a = call.tensors[kA];
  const int64_t pitch = a.row_stride * bytes_of(a.type) / kVectorBytes;
  if (call.rows_of_a() * pitch >= RowMap::kNone) fail("a spans 64 GiB or more, expected less where a_rows gathers it");
  return {reinterpret_cast<const void*>(a.address), static_cast<uint32_t>(pitch),
          static_cast<uint32_t>(ceil_div(call.k_bytes(kA), kVectorBytes))};
}

// Claiming tiles pays where they differ in their rows, and are long enough to hide the atomic's round trip.
Workspace claim_counter(Stream& stream, const GemmCall& call, Groups& groups) {
  constexpr int64_t kFewestRows = 48;
  constexpr int64_t kShortestK = 1024;
  const bool pays = call.m >= kFewestRows * groups.count && call.k >= kShortestK;
  if (!pays) groups.claimed = nullptr;
  if (!pays || groups.claimed != nullptr) return {};
  Workspace counter = stream.filled_workspace(sizeof(uint32_t), 0);
  groups.claimed = static_cast<uint32_t*>(counter.get());
  return counter;
}

TensorMap out_map(const GemmCall& call, const GemmSpec& spec, const Partials& partials) {
  return spec.split_mode == SplitMode::batched ? out_map(into_workspace(call, partials), spec) : out_map(call, spec);
}

// `params` has its grid.
Sm90Params arguments_of(const GemmCall& call, const Plan& plan, const GemmParams& params, const DeviceFacts& device) {
  const GemmSpec& spec = plan.kernel;
  const OperandSetup a(call, kA, plan);
  const OperandSetup b(call, kB, plan);
  Sm90Params sm90{
      .a_maps = a.maps(), .b_maps = {b.maps()}, .matrices = static_cast<uint32_t>(call.matrices()), .gemm = params};
  if (spec.epilogue.apart) {
    GemmCall of_up = call;
    Matrix& weight = of_up.tensors[kB];
    weight.address += weight.to_up * bytes_of(weight.type);
    sm90.b_maps[1] = OperandSetup(of_up, kB, plan).maps();
  }
  if (spec.grouped) {
    // Where a group has more rows, the weight's bytes are better kept than those of the output.
    constexpr int64_t kFewRows = 16;
    if (spec.a.gathered) sm90.gathered = gathered_rows(call);
    sm90.a = a.params({});
    sm90.b = b.params({.streamed = call.m <= kFewRows * params.groups.count});
  } else {
    const Waves waves = waves_of(plan, count_tiles(plan, call.matrices(), call.m, call.n, call.k), device);
    sm90.prefetches[0] = b.prefetch(params.schedule, device);
    sm90.prefetches[1] = a.prefetch(params.schedule, device);
    sm90.a = a.params(spec.is_joined() ? OperandReuse{} : waves.a);
    sm90.b = b.params(waves.b);
  }
  if (spec.tma_store) sm90.out_map = out_map(call, spec, params.partials);
  for (uint32_t column = 0; column < plan.cluster.n; ++column) sm90.cluster_row_mask |= 1U << column * plan.cluster.m;
  return sm90;
}

// Under a cluster split, each unit has a CTA of its own.
int64_t most_clusters(const Plan& plan, const DeviceFacts& device) {
  return plan.kernel.split_mode == SplitMode::cluster ? kMaxIndex : device.resident_clusters.at(plan.cluster.ctas());
}

Grid grid_of(const Plan& plan, int64_t ctas) {
  const bool in_cluster = plan.kernel.split_mode == SplitMode::cluster;
  return {ctas, sm90_threads(plan.kernel.tile), in_cluster ? plan.splits : static_cast<int>(plan.cluster.ctas())};
}

}  // namespace

void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  if (stream.rehearses()) return stream.launch(plan.kernel, source, {}, nullptr);  // tensor maps need the driver
  Schedule& schedule = params.schedule;
  schedule.clusters = static_cast<uint32_t>(min<int64_t>(schedule.units, most_clusters(plan, stream.facts())));
  const Workspace claimed = plan.kernel.grouped ? claim_counter(stream, call, params.groups) : Workspace();
  Sm90Params sm90 = arguments_of(call, plan, params, stream.facts());
  stream.launch(plan.kernel, source, grid_of(plan, int64_t{schedule.clusters} * plan.cluster.ctas()), &sm90);
}

// Each product gets the fewest clusters that finish it in as few waves as all can have.
void launch_joined(Stream& stream, std::span<const GemmCall> calls, const Plan& plan,
                   std::span<const GemmParams> params) {
  if (stream.rehearses()) return stream.launch(plan.kernel, source, {}, nullptr);
  const auto clusters_for = [&](int64_t waves) {
    int64_t clusters = 0;
    for (const GemmParams& each : params) clusters += ceil_div(int64_t{each.schedule.units}, waves);
    return clusters;
  };
  const int64_t resident = max(most_clusters(plan, stream.facts()), std::ssize(calls));
  int64_t waves = ceil_div(clusters_for(1), resident);
  while (clusters_for(waves) > resident) ++waves;

  JoinedParams joined{};
  uint32_t ctas = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    GemmParams own = params[i];
    own.schedule.clusters = static_cast<uint32_t>(ceil_div(int64_t{own.schedule.units}, waves));
    own.schedule.first_cta = ctas;
    joined.products[i] = arguments_of(calls[i], plan, own, stream.facts());
    ctas += own.schedule.clusters * plan.cluster.ctas();
    std::fill(std::begin(joined.ends) + i, std::end(joined.ends), ctas);
  }
  stream.launch(plan.kernel, source, grid_of(plan, ctas), &joined);
}

}  // namespace tgemm::sm90
