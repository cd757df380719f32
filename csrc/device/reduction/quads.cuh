// What all reductions share: partial sums come back from memory as quads, to be added up in order and finished.
#pragma once

#include "device/concepts.cuh"
#include "device/epilogue/quad.cuh"
#include "device/ptx/barrier.cuh"

namespace tgemm {

// Adds `load(split, i)` into sums[i] in the order of the splits, so that every split mode gives the same bits. The
// loads of kSplitsAtOnce splits are in flight together.
template <int kSplitsAtOnce, class Accum, int kCount, class Load>
TGEMM_DEVICE void sum_splits(Vector<Accum, kQuad> (&sums)[kCount], uint32_t splits, Load load) {
#pragma unroll
  for (auto& sum : sums) sum = {};
#pragma unroll 1
  for (uint32_t first = 0; first < splits; first += kSplitsAtOnce) {
    Vector<Accum, kQuad> loaded[kSplitsAtOnce][kCount] = {};
#pragma unroll
    for (int split = 0; split < kSplitsAtOnce; ++split) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first + split < splits) loaded[split][i] = load(first + split, i);
      }
    }
#pragma unroll
    for (int split = 0; split < kSplitsAtOnce; ++split) {
#pragma unroll
      for (int i = 0; i < kCount * kQuad; ++i) {
        Accum& sum = sums[i / kQuad].at[i % kQuad];
        sum = add(sum, loaded[split][i / kQuad].at[i % kQuad]);
      }
    }
  }
}

// The named barrier of the threads that hold accumulators. Barrier 0 is __syncthreads.
constexpr int kConsumerBarrier = 1;

template <GemmSpec kSpec>
TGEMM_DEVICE void sync_consumer() {
  ptx::sync_threads<kConsumerBarrier, kSpec.tile.threads()>();
}

// One split of the tile, in the workspace of serial or batched split-K.
template <GemmSpec kSpec>
TGEMM_DEVICE PartialTile<Accum<kSpec.epilogue>, int64_t> in_workspace(const OutTile<kSpec>& tile, uint32_t split) {
  const Partials& partials = tile.params.partials;
  return {tile.origin.template in<Accum<kSpec.epilogue>>(partials.view) + split * partials.split_stride,
          partials.view.row_stride, partials.half_stride};
}

// There are `splits` to add. `shares` CTAs divide the tile's quads among them, and this one is number `share`.
struct Share {
  uint32_t splits = 1;
  uint32_t share = 0;
  uint32_t shares = 1;
};

// Finishes kRows of the tile from `first_row` on. `load(split, row, half, column)` gives a quad of those rows.
template <GemmSpec kSpec, int kRows, class Load>
TGEMM_DEVICE void finish_rows(const OutTile<kSpec>& tile, uint32_t first_row, const Share& share, Load load) {
  const EpilogueParams& params = tile.params.epilogue;
  constexpr EpilogueSpec kEpilogue = kSpec.epilogue;
  constexpr int kHalves = kEpilogue.halves();
  constexpr bool kInBlocks = kEpilogue.needs_whole_blocks();
  constexpr int kThreads = kSpec.tile.threads();
  constexpr uint32_t kRowQuads = kSpec.out_columns() / kQuad;
  constexpr int kVectors = kHalves * sizeof(Quad<kEpilogue>) / kVectorBytes;  // for each quad of the output
  // A CTA's own shared memory needs fewer loads in flight.
  constexpr int kMostVectors = kSpec.split_mode == SplitMode::none ? 2 : 4;
  constexpr int kAtOnce = min(ceil_div(kMostVectors, kVectors), ceil_div<int>(kRows * kRowQuads, 4 * kThreads));
  constexpr int kSplitsAtOnce = kSpec.split_mode == SplitMode::none ? 1 : min(4, 8 / (kAtOnce * kVectors));
  const OutCoord corner = tile.origin.moved(first_row, 0);
  if (!corner.has_row() || corner.column >= params.n) return;
  const uint32_t quads = min(static_cast<uint32_t>(kRows), corner.rows_left()) * kRowQuads;
  const uint32_t last_column = (params.n - 1 - corner.column) / kQuad * kQuad;
  const uint32_t stride = share.shares * kThreads;
  // Warps take turns among the shares, so that a few rows still spread over all of the CTAs.
  const uint32_t start = (threadIdx.x / kWarpThreads * share.shares + share.share) * kWarpThreads + lane_index();
#pragma unroll 1
  for (uint32_t first = start; first < quads; first += kAtOnce * stride) {
    Quad<kEpilogue> sums[kAtOnce * kHalves];
    sum_splits<kSplitsAtOnce>(sums, share.splits, [&](uint32_t split, int i) {
      const uint32_t quad = min(first + i / kHalves * stride, quads - 1);
      return load(split, quad / kRowQuads, i % kHalves, min(quad % kRowQuads * kQuad, last_column));
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const uint32_t quad = first + i * stride;
      const uint32_t row = quad / kRowQuads;
      const uint32_t column = quad % kRowQuads * kQuad;
      if (quad >= quads || (!kInBlocks && column > last_column)) continue;
      finish_quad<kEpilogue>(params, corner.moved(row, column), sums + i * kHalves,
                             tile.broadcasts.row(first_row + row),
                             [&](int offset) { return tile.broadcasts.column(column + offset); });
    }
  }
}

}  // namespace tgemm
