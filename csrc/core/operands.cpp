#include "core/operands.h"

#include <bit>
#include <numeric>

#include "core/family.h"
#include "core/kernel_kinds.h"

namespace tgemm {
namespace {

constexpr int64_t kTmaStrideLimit = 1L << 40;

bool out_takes_tma(const Call& call) {
  const Lines lines = out_lines(call);
  return call.epilogue.stores > 0 && tma_addresses(call, kOut, lines) &&
         (call.tensors[kOut].padded || lines.length * bytes_of(call.epilogue.out) % kVectorBytes == 0);
}

OperandSpec repacked_layout(Type type, Family family) {
  return {.type = type, .copy_bytes = static_cast<uint8_t>(widest_copy(type, family, Major::k))};
}

Major major_of_groups(const GemmCall& call, Slot slot) {
  const Matrix& matrix = call.tensors[slot];
  const bool in_vectors = matrix.column_stride == 1 && call.block_scales.segment == 1 && !call.epilogue.alternating &&
                          call.out_columns() * bytes_of(matrix.type) % kVectorBytes == 0 &&
                          call.rows_aligned(slot, kVectorBytes);
  return in_vectors ? Major::mn : Major::k;
}

// 1, 2, 3, 4, 6, 8, 12 and so on. The groups' sizes are a guess anyway, and so a few plans serve every number of rows.
int64_t coarse_rows(int64_t rows) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows)));
  return rows < power + ceil_div(power, 2) ? power : power + power / 2;
}

OperandSpec with_groups(OperandSpec b, const GemmCall& call) {
  b.zero = call.tensors[kZeroB].type;
  b.zero_major = major_of_groups(call, kZeroB);
  if (call.group == 0) return b;
  b.scale = call.tensors[kScaleB].type;
  b.scale_major = major_of_groups(call, kScaleB);
  b.group = static_cast<uint8_t>(min<int64_t>(call.group, kScaleBlock));
  return b;
}

bool comes_in_chunks(const GemmCall& call, Slot slot, Major major, int bytes) {
  const Matrix& matrix = call.tensors[slot];
  const Lines lines = operand_lines(call, slot, major);
  const auto aligned = [&](int64_t elements) { return elements * bytes_of(matrix.type) % bytes == 0; };
  const int halves = slot == kB && major == Major::mn ? call.epilogue.halves() : 1;
  return (lines.length == 1 || lines.element_stride == 1) && (matrix.padded || aligned(lines.length / halves)) &&
         matrix.address % bytes == 0 && aligned(lines.line_stride) && aligned(matrix.run_stride.value_or(0)) &&
         std::all_of(call.batch.begin(), call.batch.end(),
                     [&](const BatchDim& dim) { return aligned(dim.stride[slot]); });
}

Needs needs_of(const GemmCall& call) {
  return {.a = call.tensors[kA].type,
          .b = call.tensors[kB].type,
          .interleaved = call.tensors[kA].run_stride.has_value(),
          .block_scales = call.block_scales.any(),
          .grouped = call.grouping.has_value(),
          .gathers = call.gathers(),
          .whole_blocks = call.epilogue.needs_whole_blocks(),
          .least_term_bytes = (call.grouping ? call.m : Call::kSliceRows) * term_bytes(call.k)};
}

int64_t repacked_bytes(const GemmCall& call, Slot slot, const std::optional<OperandSpec>& direct) {
  return direct ? 0 : call.along(slot).matrices() * operand_of(call, slot).rows * call.k_bytes(slot);
}

// `a` and `b` are the direct layouts of `family`.
std::optional<Contender> thin_operands(const GemmCall& call, const Request& request, Family family,
                                       const std::optional<OperandSpec>& a, const std::optional<OperandSpec>& b) {
  constexpr int64_t kThickest = 32;
  constexpr int64_t kFewColumns = 64;
  // It sums K in an order of its own.
  const bool is_free = !request.family && !request.batch_invariant && request.splits == 0 && !call.epilogue.apart;
  // Tensor cores take a wide weight of narrow values at memory's speed, however few the rows, if it lies well.
  const bool is_served = a && b && !is_scalar(family) && bits_of(a->type) < 32 && call.n > kFewColumns;
  if (!is_free || is_served || min(call.m, call.n) > kThickest || !can_run(Family::thin, needs_of(call), request))
    return std::nullopt;
  const std::optional<OperandSpec> own_a = direct_layout(call, kA, Family::thin);
  const std::optional<OperandSpec> own_b = direct_layout(call, kB, Family::thin);
  return Contender{own_a.value_or(repacked_layout(call.tensors[kA].type, Family::thin)),
                   own_b.value_or(repacked_layout(call.tensors[kB].type, Family::thin)),
                   repacked_bytes(call, kA, a) + repacked_bytes(call, kB, b) - repacked_bytes(call, kA, own_a) -
                       repacked_bytes(call, kB, own_b)};
}

// `a` and `b` are the direct layouts of simt. The pass that splits a reads any layout.
std::optional<Contender> terms_operands(const GemmCall& call, const Request& request, int architecture,
                                        const std::optional<OperandSpec>& a, const std::optional<OperandSpec>& b) {
  // FMAs round a short sum so few times that terms would be no more accurate.
  constexpr int64_t kShortestK = 64;
  // Where M may have no say, this is the least N and K at which terms are seldom the slower.
  constexpr int64_t kLeastInvariant = 128;
  const bool is_free = call.tensors[kA].type == Type::f32 && !request.tf32 && !request.family && call.k >= kShortestK;
  if (!is_free || !runs_on(Family::sm90, architecture) || !can_run(Family::sm90, needs_of(call), request))
    return std::nullopt;
  // Whether the terms of groups fit in the workspace depends on M.
  if (request.batch_invariant && (call.grouping || min(call.n, call.k) < kLeastInvariant)) return std::nullopt;
  const std::optional<OperandSpec> own_b = direct_layout(call, kB, Family::sm90);
  const OperandSpec repacked = repacked_layout(Type::f32, Family::sm90);
  return Contender{repacked, own_b.value_or(repacked),
                   repacked_bytes(call, kA, a) + repacked_bytes(call, kB, b) - repacked_bytes(call, kB, own_b)};
}

}  // namespace

Operand operand_of(const Call& call, Slot slot) {
  const Matrix& matrix = call.tensors[slot];
  if (slot == kA) return {call.rows_of_a(), matrix.row_stride, matrix.column_stride};
  return {call.epilogue.apart ? call.out_columns() : call.n, matrix.column_stride, matrix.row_stride};
}

View rows_of_k(const Call& call, Slot slot) {
  View view = call.view(slot);
  if (slot == kB) std::swap(view.row_stride, view.column_stride);
  return view;
}

Lines operand_lines(const GemmCall& call, Slot slot, Major major) {
  const Operand operand = operand_of(call, slot);
  if (major == Major::k) return {call.k_units(slot), operand.k_stride, operand.rows, operand.row_stride};
  return {operand.rows, operand.row_stride, call.k_units(slot), operand.k_stride};
}

Lines out_lines(const Call& call) {
  const Matrix& out = call.tensors[kOut];
  return {units_of(out.type, call.out_columns()), out.column_stride, call.m, out.row_stride};
}

bool tma_addresses(const Call& call, Slot slot, const Lines& matrix) {
  const int64_t size = bytes_of(call.tensors[slot].type);
  const auto valid = [&](int64_t stride) {
    return stride * size % kVectorBytes == 0 && stride * size < kTmaStrideLimit;
  };
  return call.tensors[slot].address % kVectorBytes == 0 && (matrix.length == 1 || matrix.element_stride == 1) &&
         (matrix.lines == 1 || (matrix.line_stride >= matrix.length && valid(matrix.line_stride))) &&
         std::all_of(call.batch.begin(), call.batch.end(),
                     [&](const BatchDim& dim) { return valid(dim.stride[slot]); });
}

int widest_chunk(const GemmCall& call, Slot slot, Major major, int widest, int narrowest) {
  for (int bytes = widest; bytes >= narrowest; bytes /= 2) {
    if (comes_in_chunks(call, slot, major, bytes)) return bytes;
  }
  return 0;
}

std::optional<OperandSpec> direct_layout(const GemmCall& call, Slot slot, Family family) {
  const Matrix& matrix = call.tensors[slot];
  const bool low_bit = is_low_bit(call.tensors[kA].type, call.tensors[kB].type);
  // A group may start on any row, and neighbouring columns may belong to two halves.
  const bool by_rows = slot == kA ? call.grouping.has_value() : call.epilogue.alternating;
  // wgmma transposes 16-bit values alone, but a weight on its way to registers can be read a word at a time.
  const bool by_words = family == Family::sm90 && slot == kB && matrix.type == Type::f32 && !call.grouping;
  const bool takes_mn = by_words || (transposes(family, matrix.type) && !(low_bit && family == Family::sm90));
  for (const Major major : {Major::k, Major::mn}) {
    if (major == Major::mn && (by_rows || !takes_mn)) break;
    if (const int bytes = kind_of(family).copy_bytes(call, slot, family, major)) {
      return OperandSpec{.type = matrix.type,
                         .major = major,
                         .copy_bytes = static_cast<uint8_t>(bytes),
                         .interleaved = matrix.run_stride.has_value()};
    }
  }
  return std::nullopt;
}

Problem problem_of(const GemmCall& call, const Request& request, int architecture) {
  const Family family = choose_family(needs_of(call), request, architecture);
  const std::optional<OperandSpec> a = direct_layout(call, kA, family);
  const std::optional<OperandSpec> b = direct_layout(call, kB, family);
  // Only the pitch counts, so that a call's bits do not depend on where its tensors lie.
  const auto alignment = [&](Slot slot, const std::optional<OperandSpec>& direct) {
    const int64_t pitch = direct ? operand_lines(call, slot, direct->major).line_stride : 0;
    return static_cast<uint8_t>(std::gcd(pitch * bytes_of(call.tensors[slot].type), kCacheLine));
  };
  const auto positive = [](int64_t size) { return std::max<int64_t>(size, 1); };
  Problem problem{.matrices = positive(call.matrices()),
                  .m = positive(call.m),
                  .n = positive(call.n),
                  .k = positive(call.k),
                  .family = family,
                  .a = a.value_or(repacked_layout(call.tensors[kA].type, family)),
                  .b = with_groups(b.value_or(repacked_layout(call.tensors[kB].type, family)), call),
                  .a_alignment = alignment(kA, a),
                  .b_alignment = alignment(kB, b),
                  .out_takes_tma = out_takes_tma(call),
                  .block_scales = call.block_scales.b ? call.block_scales : BlockScaleSpec{.a = call.block_scales.a},
                  .epilogue = call.epilogue,
                  .request = request,
                  .thin = thin_operands(call, request, family, a, b),
                  .terms = terms_operands(call, request, architecture, a, b)};
  if (const OperandSpec& weight = problem.b; weight.scale != Type::none && weight.scale_major == Major::k) {
    const int64_t pitch = call.tensors[kScaleB].column_stride * bytes_of(weight.scale);
    problem.scale_alignment = static_cast<uint8_t>(std::gcd(pitch, kVectorBytes));
  }
  if (call.grouping) {
    problem.m = coarse_rows(problem.m);
    problem.a.gathered = call.gathers();
    problem.a_alignment = kCacheLine;
    problem.grouped = true;
    problem.by_row = call.grouping->groups.by_row;
    problem.combines = call.grouping->combine.has_value();
  }
  return problem;
}

}  // namespace tgemm
