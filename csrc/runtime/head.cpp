#include "runtime/head.h"

#include "runtime/operands.h"

namespace tgemm {
namespace {

// About how much the first wave of blocks covers. `rows` are the operand's: those of each half, for a gated weight.
struct FirstWave {
  int64_t matrices;
  int64_t rows;
};

FirstWave first_wave(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule) {
  const GemmSpec& spec = plan.kernel;
  const int64_t patches = ceil_div(int64_t{schedule.clusters}, plan.parts);
  const int64_t across = lesser<int64_t>(ceil_div(patches, int64_t{schedule.band_rows.value}), schedule.columns);
  return {ceil_div(patches, int64_t{schedule.per_matrix.value}),
          slot == kA ? lesser(call.m, ceil_div(patches, across) * plan.patch.m * spec.tile.m)
                     : lesser(call.n / spec.epilogue.halves(), across * plan.patch.n * spec.out_columns())};
}

}  // namespace

Head head_of(const Call& call, Slot slot, const Plan& plan, const Schedule& schedule) {
  const GemmSpec& spec = plan.kernel;
  const Operand operand = operand_of(call, slot);
  const int64_t halves = slot == kB ? spec.epilogue.halves() : 1;
  const int64_t part_units = int64_t{schedule.steps_per_part} * spec.step_units();
  auto [matrices, rows] = first_wave(call, slot, plan, schedule);

  // The groups are parts, halves or matrices. What that leaves out is merely loaded later.
  int64_t groups = 1;
  int64_t group_stride = 0;
  if (plan.parts > 1) {
    groups = plan.parts;
    group_stride = part_units * operand.k_stride;
    rows *= halves;
  } else if (halves > 1) {
    groups = halves;
    group_stride = operand.rows / halves * operand.row_stride;
  } else if (matrices > 1 && call.batch[0].stride[slot] != 0) {
    groups = lesser(matrices, call.batch[0].size);
    group_stride = call.batch[0].stride[slot];
  }

  // More than half of the ring, or of a short K, would hold up the first step.
  const int64_t steps = lesser<int64_t>(spec.stages / 2, ceil_div(int64_t{schedule.steps_per_part}, 2));
  const int64_t units = lesser(steps * spec.step_units(), call.k_units() - (plan.parts - 1) * part_units);
  const int64_t size = bytes_of(spec.a.type);
  const bool k_major = (slot == kA ? spec.a : spec.b).major == Major::k;
  const int64_t lines = k_major ? rows : units;
  const int64_t line_pieces = ceil_div((k_major ? units : rows) * size, kStepBytes);
  return {.data = reinterpret_cast<const uint8_t*>(call.tensors[slot].address),
          .line_stride = (k_major ? operand.row_stride : operand.k_stride) * size,
          .group_stride = group_stride * size,
          .line_pieces = Divisor::of(line_pieces),
          .group_lines = Divisor::of(lines),
          .pieces = static_cast<uint32_t>(groups * lines * line_pieces)};
}

}  // namespace tgemm
