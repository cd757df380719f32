// The kernel of every family but sm90. A block computes one part of one tile. Its sums then pass through shared
// memory, which turns any atom's fragments into the quads that the epilogue and the split modes work on.
#pragma once

#include "kernels/atom/mma.cuh"
#include "kernels/atom/scalar.cuh"
#include "kernels/atom/wmma.cuh"
#include "kernels/epilogue/term_table.cuh"
#include "kernels/mainloop/multistage.cuh"
#include "kernels/split_k/cluster.cuh"
#include "kernels/split_k/serial.cuh"
#include "kernels/split_k/sliced.cuh"

namespace tgemm {

// An atom is a warp's product of two fragments. It has
//   Lanes, which says what each lane reads and which sums it holds;
//   load, which reads a fragment from shared memory;
//   multiply, which adds one of kPasses parts of the product.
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
    const Work work = locate(params.schedule, blockIdx.x, {});
    const Place tile = place_of<kSpec>(params, work);
    const Warp warp;
    const Table terms(shared_memory + kTableOffset);
    ptx::let_next_kernel_start();
    ptx::wait_for_previous_kernel();

    Mainloop mainloop(operands, work, tile);
    terms.template fill<kThreads>(params.epilogue, tile, threadIdx.x);
    typename Mainloop::Accumulator sums;
    mainloop.multiply(sums, warp);

    const uint32_t rows = params.epilogue.m - tile.row;
#pragma unroll 1
    for (uint32_t first_row = 0; first_row < kRows; first_row += kRoundRows) {
      if (first_row > 0) {
        if (first_row >= rows) break;
        __syncthreads();
      }
      warp.template store<kRoundRows, kPitch>(sums, first_row, staged() + warp.slice() * kRoundRows * kPitch);
      __syncthreads();
      add_slices<kSpec, kRoundRows, kPitch>(staged());
      finish_round(params, work, tile, first_row, terms);
    }
    if constexpr (kSpec.split == SplitMode::serial) finish_if_last<kSpec>(params, work, tile, terms);
  }

 private:
  using Mainloop = Multistage<kSpec, decltype(atom_of<kSpec.family, kSpec.a.type, kSpec.b.type>())>;
  using Warp = typename Mainloop::Warp;
  using Table = TermTable<kSpec.epilogue, kSpec.tile.m, kSpec.tile.n>;
  using Sums = Quad<kSpec.epilogue>;
  static constexpr int kRows = kSpec.tile.m;
  static constexpr int kOutColumns = kSpec.out_columns();
  static constexpr int kThreads = kSpec.tile.team_threads();
  static constexpr int kRoundRows = MultistageMemory(kSpec).round_rows;
  static constexpr int kPitch = MultistageMemory(kSpec).sums_pitch;
  static constexpr int kTableOffset = MultistageMemory(kSpec).table;

  TGEMM_DEVICE static Sum<kSpec.epilogue>* staged() { return reinterpret_cast<Sum<kSpec.epilogue>*>(shared_memory); }

  TGEMM_DEVICE static Sums staged_quad(uint32_t row, int half, uint32_t column) {
    return *reinterpret_cast<const Sums*>(staged() + row * kPitch + half * kOutColumns + column);
  }

  TGEMM_DEVICE static void finish_round(const GemmParams& params, const Work& work, const Place& tile,
                                        uint32_t first_row, const Table& terms) {
    if constexpr (kSpec.split == SplitMode::none) {
      finish_rows<kSpec, kRoundRows>(
          params.epilogue, tile, first_row, terms, {},
          [](uint32_t /*part*/, uint32_t row, int half, uint32_t column) { return staged_quad(row, half, column); });
    } else if constexpr (kSpec.split == SplitMode::cluster) {
      meet_in_cluster<kSpec, kRoundRows, kPitch>(params, work, tile, first_row, terms, staged());
      ptx::meet_cluster();  // the other blocks read these sums until then
    } else {
      copy_to_workspace(params, work, tile.moved(first_row, 0));
    }
  }

  TGEMM_DEVICE static void copy_to_workspace(const GemmParams& params, const Work& work, const Place& round) {
    constexpr uint32_t kRowQuads = kSpec.tile.n / kQuad;
    const Partials& partials = params.partials;
#pragma unroll 1
    for (uint32_t quad = threadIdx.x; quad < kRoundRows * kRowQuads; quad += kThreads) {
      const uint32_t row = quad / kRowQuads;
      const int half = quad % kRowQuads * kQuad / kOutColumns;
      const uint32_t column = quad * kQuad % kOutColumns;
      const Place place = round.moved(row, column);
      if (place.row >= params.epilogue.m || place.column >= params.epilogue.n) continue;
      auto* const target =
          place.in<Sum<kSpec.epilogue>>(partials.view) + work.part * partials.part_stride + half * partials.half_stride;
      *reinterpret_cast<Sums*>(target) = staged_quad(row, half, column);
    }
  }
};

}  // namespace tgemm
