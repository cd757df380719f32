#include <bit>
#include <utility>

#include "core/operands.h"
#include "core/program.h"
#include "kernels/passes/host.h"

namespace tgemm {
namespace {

template <class Spec>
void launch(Stream& stream, const Spec& spec, const Grid& grid, void* params) {
  stream.launch<Spec>(spec, source_of, grid, params);
}

// A block of a row goes to one warp.
int64_t quads_per_row(const Call& call) {
  return round_up(ceil_div(call.out_columns(), kQuad), call.epilogue.needs_whole_blocks() ? kWarpThreads : 1);
}

int64_t quads_of(const Call& call) { return call.matrices() * call.m * quads_per_row(call); }

struct Copy {
  Workspace memory;
  RepackSpec spec{};
  RepackJob job{};
  int64_t ctas = 0;
};

Copy replace_by_copy(Stream& stream, GemmCall& call, Slot slot) {
  const Operand operand = operand_of(call, slot);
  const Call own = call.along(slot);
  Matrix& matrix = call.tensors[slot];
  const int size = bytes_of(matrix.type);
  const RepackSpec spec{static_cast<uint8_t>(size), operand.rows > 1 && operand.row_stride < operand.k_stride};

  // Long rows start on a cache line, which TMA loads fastest.
  const int64_t row_bytes =
      round_up(call.k_bytes(slot), call.k_bytes(slot) > 4L * kCacheLine ? kCacheLine : spec.thread_bytes());
  const int64_t bytes = own.matrices() * operand.rows * row_bytes;
  Workspace memory = stream.workspace(bytes);
  const RepackJob job{.source = rows_of_k(own, slot),
                      .target = memory.get(),
                      .batch = own.batch_shape(),
                      .run_stride = matrix.run_stride.value_or(kRunUnits * operand.k_stride),
                      .rows = static_cast<uint32_t>(operand.rows),
                      .columns = static_cast<uint32_t>(call.k_units(slot)),
                      .chunks = static_cast<uint32_t>(row_bytes / spec.thread_bytes()),
                      .threads = static_cast<uint64_t>(bytes / spec.thread_bytes())};

  const int64_t pitch = row_bytes / size;
  matrix = {reinterpret_cast<uintptr_t>(memory.get()), matrix.type, slot == kA ? pitch : 1, slot == kA ? 1 : pitch};
  matrix.padded = true;
  call.stack(slot, slot, operand.rows * pitch);
  return {std::move(memory), spec, job, ceil_div(bytes / spec.thread_bytes(), kRepackThreads)};
}

void launch_copies(Stream& stream, const Copy& first, const Copy& second) {
  if (first.ctas + second.ctas == 0) return;
  RepackParams params{{first.job, second.job}, static_cast<uint32_t>(first.ctas)};
  launch(stream, first.spec, {first.ctas + second.ctas, kRepackThreads}, &params);
}

class Quantizer {
 public:
  Quantizer(Stream& stream, const QuantizeCall& call)
      : stream_(stream),
        call_(call),
        params_{.x = reinterpret_cast<const void*>(call.x.address),
                .q = reinterpret_cast<uint8_t*>(call.q.address),
                .scale = call.scale,
                .segment_stride = call.x.row_stride,
                .element_stride = call.x.column_stride,
                .segment_length = call.length,
                .elements = call.rows * call.length} {}

  void by_row() {
    if (call_.length <= kWarpThreads * kPerThread) return by_short_row();
    if (call_.length > kLongestRowOfOneCta) return in_parts();
    const int64_t threads = round_up(ceil_div(call_.length, kPerThread), kWarpThreads);
    run(QuantizePass::row, {call_.rows, static_cast<int>(min<int64_t>(threads, kQuantizeMaxThreads))});
  }

  // A few rows at a time, so that they are still in L2 when the next launch stores them.
  void in_parts() {
    const Workspace largest = stream_.filled_workspace(call_.rows * int64_t{sizeof(uint32_t)}, 0);
    const int64_t row_bytes = call_.length * bytes_of(call_.x.type);
    const int64_t parts = ceil_div(call_.length, kThreads * kPerThread);
    const int64_t step = parts * max<int64_t>(1, stream_.facts().l2_bytes / kStepsInL2 / row_bytes);
    const int64_t all = call_.rows * parts;
    params_.largest = static_cast<uint32_t*>(largest.get());
    params_.blocks_per_row = Divisor::of(parts);
    for (int64_t first = 0; first < all + step; first += step) {
      const PartRange next{static_cast<uint32_t>(first),
                           static_cast<uint32_t>(std::clamp<int64_t>(all - first, 0, step))};
      params_.to_store = std::exchange(params_.to_measure, next);
      run(QuantizePass::in_parts, {int64_t{next.count} + params_.to_store.count, kThreads});
    }
  }

  void by_block() {
    const int64_t blocks = ceil_div(call_.length, kScaleBlock);
    params_.blocks_per_row = Divisor::of(blocks);
    params_.rows = static_cast<uint32_t>(call_.rows);
    run(QuantizePass::block, {ceil_div(call_.rows * blocks * kScaleBlock, kThreads * kPerThread), kThreads});
  }

  void by_tile() {
    const int64_t across = ceil_div(call_.length, kScaleBlock);
    const int64_t down = ceil_div(call_.matrix_rows, kScaleBlock);
    params_.blocks_per_row = Divisor::of(across);
    params_.tiles_down = Divisor::of(down);
    params_.rows = static_cast<uint32_t>(call_.matrix_rows);
    run(QuantizePass::tile, {call_.rows / call_.matrix_rows * down * across, kQuantizeTileThreads});
  }

 private:
  static constexpr int kThreads = 256;
  static constexpr int64_t kPerThread = int64_t{kQuantizeHeld} * kQuantizeRun;

  static constexpr int64_t kLongestRowOfOneCta = 4 * kPerThread * kQuantizeMaxThreads;
  static constexpr uint64_t kFewestRuns = 8;
  static constexpr int kStepsInL2 = 4;  // two are in use at a time, and each half of an H100's L2 may hold a copy

  void by_short_row() {
    const auto runs =
        static_cast<uint8_t>(std::bit_ceil(max<uint64_t>(kFewestRuns, ceil_div(call_.length, kQuantizeRun))));
    run(QuantizePass::short_row, {ceil_div(call_.rows * runs, kThreads * kQuantizeHeld), kThreads}, runs);
  }

  void run(QuantizePass pass, const Grid& grid, uint8_t row_runs = 0) {
    const Matrix& x = call_.x;
    const bool in_vectors = x.column_stride == 1 && call_.length % kQuantizeRun == 0 && x.address % kVectorBytes == 0 &&
                            x.row_stride * bytes_of(x.type) % kVectorBytes == 0;
    launch(stream_, QuantizeSpec{x.type, call_.q.type, pass, in_vectors, row_runs}, grid, &params_);
  }

  Stream& stream_;
  const QuantizeCall& call_;
  QuantizeParams params_;
};

}  // namespace

void run_reduce(Stream& stream, const ReduceCall& whole) {
  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || quads_of(call) > kMaxIndex; };
  for_each_slice(whole, too_big, [&](const ReduceCall& call) {
    View partials = call.view(kPartials);
    const int64_t size = bytes_of(call.epilogue.accumulator);
    const int64_t second_half = product_column(call.epilogue.halving(), 0, 1, call.out_columns());
    const int64_t half_stride = call.epilogue.gated ? second_half * partials.column_stride : 0;
    if (call.epilogue.alternating) partials.column_stride *= 2;
    const bool in_quads = partials.column_stride == 1 && call.rows_aligned(kPartials, kVectorBytes) &&
                          call.split_stride * size % kVectorBytes == 0 && half_stride * size % kVectorBytes == 0;
    ReduceParams params{
        .partials = {partials, call.split_stride, half_stride, static_cast<uint32_t>(call.splits), in_quads},
        .epilogue = call.epilogue_params(),
        .quads_per_row = Divisor::of(quads_per_row(call)),
        .rows = Divisor::of(call.m),
        .quads = static_cast<uint32_t>(quads_of(call))};
    launch(stream, ReduceSpec{call.epilogue}, {ceil_div(quads_of(call), kReduceThreads), kReduceThreads}, &params);
  });
}

void run_tail_reduce(Stream& stream, const GemmSpec& spec, const GemmParams& gemm) {
  const int64_t rows = min(gemm.schedule.tile_rows, gemm.schedule.rows);
  const int64_t quads = gemm.schedule.split_tiles() * rows * spec.out_columns() / kQuad;
  ReduceParams params{.partials = gemm.partials,
                      .epilogue = gemm.epilogue,
                      .quads_per_row = Divisor::of(spec.out_columns() / kQuad),
                      .rows = Divisor::of(rows),
                      .quads = static_cast<uint32_t>(quads),
                      .tail_tile = {gemm.schedule.tile_rows, spec.out_shape().columns},
                      .tail = gemm.schedule};
  launch(stream, ReduceSpec{spec.epilogue}, {ceil_div(quads, kReduceThreads), kReduceThreads}, &params);
}

void run_merge(Stream& stream, const Call& call, const Call& partials, int sink) {
  const int64_t lines = call.matrices() * call.m;
  const SinkKind kind = program_of(call.epilogue.user.id).sinks[sink].kind;
  MergeParams params{.partials = partials.view(sink_slot(sink)),
                     .values = call.view(sink_slot(sink)),
                     .indices = call.view(has_value(kind) ? indices_slot(sink) : sink_slot(sink)),
                     .batch = call.batch_shape(),
                     .rows = Divisor::of(call.m),
                     .lines = static_cast<uint32_t>(lines),
                     .columns = static_cast<uint32_t>(call.out_columns())};
  constexpr int64_t kColumnsForOneWarp = 512L * kScaleBlock;
  const MergeSpec spec{
      partials.tensors[sink_slot(sink)].type, kind,
      static_cast<uint8_t>(call.out_columns() > kColumnsForOneWarp ? kMergeThreads / kWarpThreads : 1)};
  launch(stream, spec, {ceil_div(lines * spec.row_warps * kWarpThreads, kMergeThreads), kMergeThreads}, &params);
}

std::array<Workspace, 2> repack_operands(Stream& stream, GemmCall& call, const GemmSpec& kernel) {
  const auto copy = [&](Slot slot, Major major) {
    const std::optional<OperandSpec> direct = direct_layout(call, slot, kernel.family);
    return direct && direct->major == major ? Copy() : replace_by_copy(stream, call, slot);
  };
  Copy a = kernel.multiplies_terms() ? Copy() : copy(kA, kernel.a.major);
  Copy b = copy(kB, kernel.b.major);
  if (a.spec == b.spec) {
    launch_copies(stream, a, b);
  } else {
    launch_copies(stream, a, {});
    launch_copies(stream, b, {});
  }
  return {std::move(a.memory), std::move(b.memory)};
}

Workspace split_into_terms(Stream& stream, GemmCall& call) {
  const Call own = call.along(kA);
  Matrix& a = call.tensors[kA];
  const int64_t runs = ceil_div(call.k, kTermRun);
  const int64_t threads = own.matrices() * call.m * runs * kSplitRunLanes;
  Workspace terms = stream.workspace(own.matrices() * call.m * term_bytes(call.k));
  SplitParams params{.source = own.view(kA),
                     .target = terms.get(),
                     .batch = own.batch_shape(),
                     .a_rows = call.epilogue_params().a_rows,
                     .rows = Divisor::of(call.m),
                     .runs = Divisor::of(runs),
                     .columns = static_cast<uint32_t>(call.k),
                     .threads = static_cast<uint32_t>(threads),
                     .in_vectors = a.column_stride == 1 && own.rows_aligned(kA, kVectorBytes)};
  const SplitSpec spec{call.m > 1 && a.row_stride < a.column_stride};
  launch(stream, spec, {ceil_div(threads, kSplitThreads), kSplitThreads}, &params);

  a = {.address = reinterpret_cast<uintptr_t>(terms.get()), .type = a.type, .column_stride = 1, .in_terms = true};
  a.row_stride = call.k_units(kA);
  call.stack(kA, kA, call.m * a.row_stride);
  if (call.grouping) call.grouping->a_rows.reset();
  return terms;
}

Workspace run_cast(Stream& stream, Call& call, const CastCall& cast) {
  const Call own = call.along(cast.slot);
  const int64_t elements = own.matrices() * cast.rows * cast.columns;
  Workspace copy = stream.workspace(elements * int64_t{sizeof(float)});
  CastParams params{.source = own.view(cast.slot),
                    .target = static_cast<float*>(copy.get()),
                    .batch = own.batch_shape(),
                    .rows = static_cast<uint32_t>(cast.rows),
                    .columns = static_cast<uint32_t>(cast.columns),
                    .elements = static_cast<uint64_t>(elements)};
  launch(stream, CastSpec{call.tensors[cast.slot].type}, {ceil_div(elements, kCastThreads), kCastThreads}, &params);
  call.tensors[cast.slot] = {reinterpret_cast<uintptr_t>(copy.get()), Type::f32, cast.columns, 1};
  call.stack(cast.slot, cast.slot, cast.rows * cast.columns);
  return copy;
}

void run_order(Stream& stream, OrderParams params) {
  const Grid grid{ceil_div(params.pairs, kOrderThreads * kOrderHeld), kOrderThreads};
  const Workspace counts =
      grid.ctas > 1 ? stream.workspace(grid.ctas * (params.experts + 1) * int64_t{sizeof(uint32_t)}) : Workspace();
  params.counts = static_cast<uint32_t*>(counts.get());
  if (counts) launch(stream, OrderSpec{.only_counts = true}, grid, &params);
  launch(stream, OrderSpec{}, grid, &params);
}

void run_combine(Stream& stream, const Combine& combine, Type type, int64_t tokens) {
  const bool in_vectors =
      combine.columns * bytes_of(type) % kVectorBytes == 0 &&
      (reinterpret_cast<uintptr_t>(combine.rows) | reinterpret_cast<uintptr_t>(combine.out)) % kVectorBytes == 0;
  const auto run = static_cast<uint8_t>(in_vectors ? kVectorBytes / bytes_of(type) : 1);
  const int64_t runs = tokens * (combine.columns / run);
  if (runs > kMaxIndex)
    fail("the experts' result has ", tokens, " rows of ", combine.columns, ", expected fewer than 2^31 vectors");
  CombineParams params{combine, Divisor::of(combine.columns / run), static_cast<uint32_t>(runs)};
  launch(stream, CombineSpec{type, run}, {ceil_div(runs, kCombineThreads), kCombineThreads}, &params);
}

void run_quantize(Stream& stream, const QuantizeCall& call) {
  Quantizer quantizer(stream, call);
  switch (call.granularity) {
    case Granularity::tensor: return quantizer.in_parts();
    case Granularity::row: return quantizer.by_row();
    case Granularity::block: return quantizer.by_block();
    case Granularity::tile: return quantizer.by_tile();
  }
}

}  // namespace tgemm
