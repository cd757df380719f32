#pragma once

#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/memory.cuh"
#include "kernels/split_k/finish_rows.cuh"

namespace tgemm {

// The parts of a tile are the blocks of a cluster. Each has left kRows of its sums in its own shared memory, and now
// adds up and finishes an equal share of them.
template <GemmSpec kSpec, int kRows, int kPitch, class Table>
TGEMM_DEVICE void meet_in_cluster(const GemmParams& params, const Work& work, const Place& tile, uint32_t first_row,
                                  const Table& terms, const Sum<kSpec.epilogue>* own) {
  constexpr int kOutColumns = kSpec.out_columns();
  using Sums = Quad<kSpec.epilogue>;
  const auto load = [&](uint32_t part, uint32_t row, int half, uint32_t column) {
    const uint32_t address =
        ptx::cluster_address(shared_address(own + row * kPitch + half * kOutColumns + column), part);
    Vector<Bytes16, sizeof(Sums) / kVectorBytes> vectors;
#pragma unroll
    for (uint32_t byte = 0; byte < sizeof(Sums); byte += kVectorBytes)
      vectors.at[byte / kVectorBytes] = ptx::load_from_cluster(address + byte);
    return bit_cast<Sums>(vectors);
  };
  ptx::sync_cluster_shared_memory();
  const uint32_t parts = params.schedule.parts;
  finish_rows<kSpec, kRows>(params.epilogue, tile, first_row, terms, {parts, work.part, parts}, load);
}

}  // namespace tgemm
