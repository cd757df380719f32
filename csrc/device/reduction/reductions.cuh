// The Reductions, one for each split mode. Outside a cluster no CTA ever waits for another, so none can deadlock.
#pragma once

#include "device/ptx/barrier.cuh"
#include "device/ptx/memory.cuh"
#include "device/reduction/combine.cuh"
#include "device/reduction/quads.cuh"

namespace tgemm {

// Whole tiles are finished at once. The splits of a last wave's tiles are left for the reduce kernel.
template <GemmSpec kSpec>
struct TailReduction {
  template <Epilogue<kSpec> E>
  TGEMM_DEVICE static void complete(E& epilogue, const OutTile<kSpec>& tile) {
    // In this order the usual path follows the mainloop in the code, and so in the instruction cache.
    if (tile.work.splits > 1) leave_split(epilogue, tile);
    else epilogue.finish(tile);
  }

 private:
  template <class E>
  TGEMM_DEVICE static void leave_split(E& epilogue, const OutTile<kSpec>& tile) {
    const WorkTile& work = tile.work;
    constexpr int kRowStride = kSpec.tile.n;
    constexpr int kHalfStride = kSpec.out_columns();
    constexpr uint32_t kElements = kSpec.tile.m * kSpec.tile.n;
    auto* const tiles = static_cast<Accum<kSpec.epilogue>*>(tile.params.partials.view.data);
    auto* const own = tiles + uint64_t{work.split_tile * work.splits + work.split} * kElements;
    epilogue.write_partials(tile, PartialTile<Accum<kSpec.epilogue>, int>{own, kRowStride, kHalfStride});
  }
};

// The reduce kernel adds all splits, and runs the epilogue.
template <GemmSpec kSpec>
struct BatchedReduction {
  template <Epilogue<kSpec> E>
  TGEMM_DEVICE static void complete(E& epilogue, const OutTile<kSpec>& tile) {
    epilogue.write_for_reduce(tile);
  }
};

// Whether all other splits of the tile have written what they have.
template <GemmSpec kSpec>
TGEMM_DEVICE bool arrives_last(const OutTile<kSpec>& tile) {
  constexpr int kThreads = kSpec.tile.threads();
  sync_consumer<kSpec>();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();  // releases all threads' writes, which the barrier ordered before it
    last = atomicAdd(tile.params.counters + tile.work.split_tile, 1) == tile.work.splits - 1;
    __threadfence();  // acquires the other splits'
  }
  return ptx::sync_threads_any<kConsumerBarrier, kThreads>(last);
}

// Every split leaves its partial sums in the workspace, and the one that arrives last adds all of them.
template <GemmSpec kSpec>
struct SerialReduction {
  template <Epilogue<kSpec> E>
  TGEMM_DEVICE static void complete(E& epilogue, const OutTile<kSpec>& tile) {
    epilogue.write_partials(tile, in_workspace(tile, tile.work.split));
    if (!arrives_last(tile)) return;
    const auto load = [&](uint32_t split, uint32_t row, int half, uint32_t column) {
      const auto [data, row_stride, half_stride] = in_workspace(tile, split);
      return *reinterpret_cast<const Quad<kSpec.epilogue>*>(data + row * row_stride + half * half_stride + column);
    };
    finish_rows<kSpec, kSpec.tile.m>(tile, 0, {.splits = tile.work.splits}, load);
  }
};

// Each pair of a token is finished as a row of its own, and the one that arrives last adds all of them.
template <GemmSpec kSpec>
struct CombiningReduction {
  template <Epilogue<kSpec> E>
  TGEMM_DEVICE static void complete(E& epilogue, const OutTile<kSpec>& tile) {
    constexpr uint32_t kColumns = kSpec.out_columns();
    constexpr uint32_t kThreads = kSpec.tile.threads();
    epilogue.finish(tile);
    if (!arrives_last(tile)) return;
    const Combine& combine = tile.params.combine;
    const uint32_t token = combine.top_k.divide(tile.work.row).quotient;
    const uint32_t end = min(tile.work.column + kColumns, combine.columns);
#pragma unroll 1
    for (uint32_t column = tile.work.column + threadIdx.x; column < end; column += kThreads)
      combine_columns<kSpec.epilogue.out, 1>(combine, token, column);
  }
};

// The splits are the CTAs of a cluster. Each stages its partial sums in its own shared memory, and then adds up and
// finishes an equal share of everyone's.
template <GemmSpec kSpec>
struct ClusterReduction {
  template <Epilogue<kSpec> E>
  TGEMM_DEVICE static void complete(E& epilogue, const OutTile<kSpec>& tile) {
    using Sums = Quad<kSpec.epilogue>;
    constexpr int kOutColumns = kSpec.out_columns();
    epilogue.stage(tile, [&](uint32_t first_row, const Accum<kSpec.epilogue>* own) {
      const auto load = [&](uint32_t split, uint32_t row, int half, uint32_t column) {
        const uint32_t address =
            ptx::cluster_address(shared_address(own + row * E::kStagedPitch + half * kOutColumns + column), split);
        Vector<Bytes16, sizeof(Sums) / kVectorBytes> vectors;
#pragma unroll
        for (uint32_t byte = 0; byte < sizeof(Sums); byte += kVectorBytes)
          vectors.at[byte / kVectorBytes] = ptx::load_from_cluster(address + byte);
        return bit_cast<Sums>(vectors);
      };
      const WorkTile& work = tile.work;
      ptx::sync_cluster_shared_memory();
      finish_rows<kSpec, E::kStagedRows>(tile, first_row, {work.splits, work.split, work.splits}, load);
      ptx::sync_cluster();  // the other CTAs read these rows until then
    });
  }
};

template <GemmSpec kSpec>
using ReductionOf =
    Select<kSpec.split_mode == SplitMode::none, Select<kSpec.combines, CombiningReduction<kSpec>, TailReduction<kSpec>>,
           Select<kSpec.split_mode == SplitMode::batched, BatchedReduction<kSpec>,
                  Select<kSpec.split_mode == SplitMode::serial, SerialReduction<kSpec>, ClusterReduction<kSpec>>>>;

}  // namespace tgemm
