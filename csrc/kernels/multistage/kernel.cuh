// The kernel of every family but sm90. A block computes one split of one tile. Its accumulators then pass through
// shared memory, which turns any atom's fragments into the quads that the epilogue and the split modes work on.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/reduction/reductions.cuh"
#include "kernels/multistage/atoms.cuh"
#include "kernels/multistage/mainloop.cuh"

namespace tgemm {

// An atom is a warp's product of two fragments. It has
//   Lanes, which says what each lane reads and which accumulators it holds;
//   load, which reads a fragment from shared memory;
//   multiply, which adds one of kPasses splits of the product.
template <Family kFamily, Type kA, Type kB>
constexpr auto atom_of() {
  if constexpr (is_scalar(kFamily)) return ScalarAtom<kA, kB, kFamily == Family::dp4a>();
  else if constexpr (kFamily == Family::wmma) return WmmaAtom<kA, kB>();
  else if constexpr (kFamily == Family::sm70) return VoltaAtom();
  else if constexpr (kA == Type::f64) return DoubleMmaAtom();
  else return MmaAtom<kA, kB, kFamily == Family::sm75>();
}

template <GemmSpec kSpec>
class MultistageGemm {
 public:
  TGEMM_DEVICE static void run(const MultistageParams& operands) {
    const GemmParams& params = operands.gemm;
    const WorkTile work = locate(params.schedule, blockIdx.x, {});
    const Coord tile = tile_origin<kSpec>(params, work);
    const Warp warp;
    const Table broadcasts(shared_memory + kTableOffset);
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();

    Mainloop mainloop(operands, work, tile);
    broadcasts.template fill<kThreads>(params.epilogue, tile, threadIdx.x);
    typename Mainloop::Accumulator accumulators;
    mainloop.multiply(accumulators, warp);

    const uint32_t rows = params.epilogue.m - tile.row;
#pragma unroll 1
    for (uint32_t first_row = 0; first_row < kRows; first_row += kRoundRows) {
      if (first_row > 0) {
        if (first_row >= rows) break;
        __syncthreads();
      }
      warp.template store<kRoundRows, kPitch>(accumulators, first_row, staged() + warp.slice() * kRoundRows * kPitch);
      __syncthreads();
      add_slices<kSpec, kRoundRows, kPitch>(staged());
      finish_round(params, work, tile, first_row, broadcasts);
    }
    if constexpr (kSpec.split_mode == SplitMode::serial) finish_if_last<kSpec>(params, work, tile, broadcasts);
  }

 private:
  using Mainloop = Multistage<kSpec, decltype(atom_of<kSpec.family, kSpec.a.type, kSpec.b.type>())>;
  using Warp = typename Mainloop::Warp;
  using Table = BroadcastTable<kSpec.epilogue, kSpec.tile.m, kSpec.tile.n>;
  using Accums = Quad<kSpec.epilogue>;
  static constexpr int kRows = kSpec.tile.m;
  static constexpr int kOutColumns = kSpec.out_columns();
  static constexpr int kThreads = kSpec.tile.threads();
  static constexpr int kRoundRows = MultistageMemory(kSpec).round_rows;
  static constexpr int kPitch = MultistageMemory(kSpec).staging_pitch;
  static constexpr int kTableOffset = MultistageMemory(kSpec).table;

  TGEMM_DEVICE static Accum<kSpec.epilogue>* staged() {
    return reinterpret_cast<Accum<kSpec.epilogue>*>(shared_memory);
  }

  TGEMM_DEVICE static Accums staged_quad(uint32_t row, int half, uint32_t column) {
    return *reinterpret_cast<const Accums*>(staged() + row * kPitch + half * kOutColumns + column);
  }

  TGEMM_DEVICE static void finish_round(const GemmParams& params, const WorkTile& work, const Coord& tile,
                                        uint32_t first_row, const Table& broadcasts) {
    if constexpr (kSpec.split_mode == SplitMode::none) {
      finish_rows<kSpec, kRoundRows>(
          params.epilogue, tile, first_row, broadcasts, {},
          [](uint32_t /*split*/, uint32_t row, int half, uint32_t column) { return staged_quad(row, half, column); });
    } else if constexpr (kSpec.split_mode == SplitMode::cluster) {
      reduce_in_cluster<kSpec, kRoundRows, kPitch>(params, work, tile, first_row, broadcasts, staged());
      ptx::sync_cluster();  // the other blocks read these accumulators until then
    } else {
      copy_to_workspace(params, work, tile.moved(first_row, 0));
    }
  }

  TGEMM_DEVICE static void copy_to_workspace(const GemmParams& params, const WorkTile& work, const Coord& round) {
    constexpr uint32_t kRowQuads = kSpec.tile.n / kQuad;
    const Partials& partials = params.partials;
#pragma unroll 1
    for (uint32_t quad = threadIdx.x; quad < kRoundRows * kRowQuads; quad += kThreads) {
      const uint32_t row = quad / kRowQuads;
      const int half = quad % kRowQuads * kQuad / kOutColumns;
      const uint32_t column = quad * kQuad % kOutColumns;
      const Coord coord = round.moved(row, column);
      if (coord.row >= params.epilogue.m || coord.column >= params.epilogue.n) continue;
      auto* const target = coord.in<Accum<kSpec.epilogue>>(partials.view) + work.split * partials.split_stride +
                           half * partials.half_stride;
      *reinterpret_cast<Accums*>(target) = staged_quad(row, half, column);
    }
  }
};

}  // namespace tgemm
