#include "runtime/head.h"

#include "core/operands.h"

namespace tgemm {
namespace {

// About how much the first wave of blocks covers. `rows` are the operand's: those of each half, for a gated weight.
struct FirstWave {
  int64_t matrices;
  int64_t rows;
};

FirstWave first_wave(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule) {
  const GemmSpec& spec = plan.kernel;
  const int64_t clusters = ceil_div(int64_t{schedule.clusters}, plan.splits);
  const int64_t across = min<int64_t>(ceil_div(clusters, int64_t{schedule.raster_rows.value}), schedule.columns);
  return {ceil_div(clusters, int64_t{schedule.per_matrix.value}),
          slot == kA ? min(call.m, ceil_div(clusters, across) * plan.cluster.m * spec.tile.m)
                     : min(call.n / spec.epilogue.halves(), across * plan.cluster.n * spec.out_columns())};
}

}  // namespace

L2Prefetch l2_prefetch_of(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule) {
  const GemmSpec& spec = plan.kernel;
  const Operand operand = operand_of(call, slot);
  const int64_t halves = slot == kB ? spec.epilogue.halves() : 1;
  const int64_t split_units = int64_t{schedule.k_tiles_per_split} * spec.k_tile_units();
  auto [matrices, rows] = first_wave(call, slot, plan, schedule);

  // The groups are splits, halves or matrices. What that leaves out is merely loaded later.
  int64_t groups = 1;
  int64_t group_stride = 0;
  if (plan.splits > 1) {
    groups = plan.splits;
    group_stride = split_units * operand.k_stride;
    rows *= halves;
  } else if (halves > 1) {
    groups = halves;
    group_stride = operand.rows / halves * operand.row_stride;
  } else if (matrices > 1 && call.batch[0].stride[slot] != 0) {
    groups = min(matrices, call.batch[0].size);
    group_stride = call.batch[0].stride[slot];
  }

  // More than half of the ring, or of a short K, would hold up the first k-tile.
  const int64_t k_tiles = min<int64_t>(spec.stages / 2, ceil_div(int64_t{schedule.k_tiles_per_split}, 2));
  const int64_t units = min(k_tiles * spec.k_tile_units(), call.k_units() - (plan.splits - 1) * split_units);
  const int64_t size = bytes_of(spec.a.type);
  const bool k_major = (slot == kA ? spec.a : spec.b).major == Major::k;
  const int64_t lines = k_major ? rows : units;
  const int64_t row_lines = ceil_div((k_major ? units : rows) * size, kKTileBytes);
  return {.data = reinterpret_cast<const uint8_t*>(call.tensors[slot].address),
          .line_stride = (k_major ? operand.row_stride : operand.k_stride) * size,
          .group_stride = group_stride * size,
          .row_lines = Divisor::of(row_lines),
          .group_lines = Divisor::of(lines),
          .chunks = static_cast<uint32_t>(groups * lines * row_lines)};
}

}  // namespace tgemm
