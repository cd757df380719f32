// The parts that a matrix kernel is made of, and what each promises. Every kernel has this shape:
//
//   for (const WorkTile work : scheduler) {
//     mainloop.multiply(accumulator, work);
//     ReductionOf<kSpec>::complete(epilogue_of(accumulator), OutTile<kSpec>(params, work, broadcasts));
//   }
#pragma once

#include "core/spec.h"
#include "device/epilogue/broadcasts.cuh"

namespace tgemm {

// A work tile in the output, with what finishing it takes.
template <GemmSpec kSpec>
struct OutTile {
  using Table = BroadcastTable<kSpec.epilogue, kSpec.tile.m, kSpec.out_columns()>;

  const GemmParams& params;
  const WorkTile& work;
  OutCoord origin;
  Table broadcasts;

  TGEMM_DEVICE OutTile(const GemmParams& params, const WorkTile& work, const Table& broadcasts)
      : params(params), work(work), origin(origin_of(params.epilogue, work)), broadcasts(broadcasts) {}
};

// Where a tile's partial sums go: (row, column) of a half, to data[row * row_stride + half * half_stride + column].
template <class Accum, class Stride>
struct PartialTile {
  Accum* data;
  Stride row_stride;
  Stride half_stride;
};

// A range of the work tiles of one CTA. Every role of the CTA walks through its own copy, and finds the same tiles.
template <class S>
concept Scheduler = requires(S scheduler, WorkTile work) {
  scheduler.begin() != scheduler.end();
  work = *scheduler;
  ++scheduler;
};

// Takes a tile's accumulators out of the registers, in whichever of these ways its Reduction asks for.
template <class E, GemmSpec kSpec>
concept Epilogue = requires(E epilogue, OutTile<kSpec> tile, PartialTile<Accum<kSpec.epilogue>, int64_t> target,
                            void (*visit)(uint32_t first_row, const Accum<kSpec.epilogue>* rows)) {
  epilogue.finish(tile);                  // through the arithmetic, into the output
  epilogue.write_partials(tile, target);  // as they are, visible to the CTA after its next barrier
  epilogue.write_for_reduce(tile);        // as they are, into the workspace, visible to the next kernel
  epilogue.stage(tile, visit);            // into shared memory, E::kStagedRows at a time, E::kStagedPitch apart
};

// Brings the splits of a tile together, in the order of K, and has the whole sum finished once.
template <class R, class E, GemmSpec kSpec>
concept Reduction = Epilogue<E, kSpec> && requires(E epilogue, OutTile<kSpec> tile) {
  R::complete(epilogue, tile);
};

}  // namespace tgemm
