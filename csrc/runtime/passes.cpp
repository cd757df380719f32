#include "runtime/passes.h"

#include <algorithm>

namespace tgemm {
namespace {

// To quantise, a warp takes one block of a row.
int64_t quads_per_row(const Call& call) {
  return round_up(ceil_div(call.out_columns(), kQuad), call.epilogue.quantize ? kWarpThreads : 1);
}

int64_t quads_of(const Call& call) { return call.matrices() * call.m * quads_per_row(call); }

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
    const int64_t threads = round_up(ceil_div(call_.length, kPerThread), kWarpThreads);
    run(QuantizePass::row, {call_.rows, static_cast<int>(min<int64_t>(threads, kQuantizeMaxThreads))});
  }

  void by_tensor() {
    const c10::DataPtr tensor_max = stream_.filled_workspace(sizeof(uint32_t), 0);
    params_.tensor_max = static_cast<uint32_t*>(tensor_max.get());
    params_.segment_length = kThreads * kPerThread;
    params_.segment_stride = params_.segment_length * params_.element_stride;
    const Grid grid{ceil_div(call_.length, params_.segment_length), kThreads};
    run(QuantizePass::tensor_max, grid);
    run(QuantizePass::tensor_apply, grid);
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

  void run(QuantizePass pass, const Grid& grid) {
    const Matrix& x = call_.x;
    const bool in_vectors = x.column_stride == 1 && call_.length % kQuantizeRun == 0 && x.address % kVectorBytes == 0 &&
                            x.row_stride * bytes_of(x.type) % kVectorBytes == 0;
    stream_.launch(stream_.gpu().kernel(QuantizeSpec{x.type, call_.q.type, pass, in_vectors}), grid, &params_);
  }

  Stream& stream_;
  const QuantizeCall& call_;
  QuantizeParams params_;
};

}  // namespace

void run_reduce(Stream& stream, const Call& whole, int64_t split_stride) {
  const Kernel& kernel = stream.gpu().kernel(ReduceSpec{whole.epilogue});

  const auto too_big = [](const Call& call) { return call.batch.size() > kBatchDims || quads_of(call) > kMaxIndex; };
  whole.for_each_slice(too_big, [&](const Call& call) {
    const int64_t size = bytes_of(call.epilogue.accumulator);
    const int64_t half_stride = call.epilogue.gated ? call.out_columns() * call.tensors[kA].column_stride : 0;
    const bool in_quads = call.tensors[kA].column_stride == 1 && call.rows_aligned(kA, kVectorBytes) &&
                          split_stride * size % kVectorBytes == 0 && half_stride * size % kVectorBytes == 0;
    ReduceParams params{.partials = {call.view(kA), split_stride, half_stride, static_cast<uint32_t>(call.k), in_quads},
                        .epilogue = call.epilogue_params(),
                        .quads_per_row = Divisor::of(quads_per_row(call)),
                        .rows = Divisor::of(call.m),
                        .quads = static_cast<uint32_t>(quads_of(call))};
    stream.launch(kernel, {ceil_div(quads_of(call), kReduceThreads), kReduceThreads}, &params);
  });
}

// An epilogue over no partials at all copies its c.
c10::DataPtr widen_block_scales(Stream& stream, Call& call, Slot slot) {
  const int64_t blocks = ceil_div(call.k, kScaleBlock);
  Call widening{.m = slot == kScaleA ? call.m : blocks,
                .n = slot == kScaleA ? blocks : ceil_div(call.n, call.block_scales.segment),
                .batch = call.along(slot).batch,
                .epilogue = {.accumulator = Type::f32, .out = Type::f32, .c = call.tensors[slot].type}};
  const int64_t elements = widening.m * widening.n;
  c10::DataPtr copy = Stream::workspace(widening.matrices() * elements * int64_t{sizeof(float)});
  widening.tensors[kC] = call.tensors[slot];
  for (BatchDim& dim : widening.batch) dim.stride[kC] = dim.stride[slot];
  widening.tensors[kOut] = call.tensors[slot] = {reinterpret_cast<uintptr_t>(copy.get()), Type::f32, widening.n, 1};
  widening.stack(kOut, slot, elements);
  run_reduce(stream, widening, 0);
  call.stack(slot, slot, elements);
  return copy;
}

void run_quantize(Stream& stream, const QuantizeCall& call) {
  Quantizer quantizer(stream, call);
  switch (call.granularity) {
    case Granularity::tensor: return quantizer.by_tensor();
    case Granularity::row: return quantizer.by_row();
    case Granularity::block: return quantizer.by_block();
    case Granularity::tile: return quantizer.by_tile();
  }
}

}  // namespace tgemm
