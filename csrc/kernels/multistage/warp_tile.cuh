#pragma once

#include "device/layout/element.cuh"
#include "device/scales/block_scales.cuh"
#include "kernels/multistage/readers.cuh"

namespace tgemm {

// A warp's part of the tile: a grid of atoms, on one slice of each stage's K.
template <GemmSpec kSpec, class Atom>
class WarpTile {
 public:
  using Lanes = typename Atom::Lanes;
  static constexpr int kDown = kSpec.tile.warp_rows() / Lanes::kRows;
  static constexpr int kAcross = kSpec.tile.warp_columns() / Lanes::kColumns;
  static constexpr int kAtomAccumulators = Lanes::kRows * Lanes::kColumns / kWarpThreads;
  static constexpr int kFragmentK = fragment_k(kSpec);
  static constexpr int kFragments = kSpec.tile.k / kSpec.tile.slices / kFragmentK;  // in a stage

  template <class Accum>
  struct Accums {
    Accum at[kDown][kAcross][kAtomAccumulators];
  };

  using AReader = ReaderOf<kSpec, Atom, false>;
  using BReader = ReaderOf<kSpec, Atom, true>;

  struct Fragments {
    typename AReader::Fragment a[kDown];
    typename BReader::Fragment b[kAcross];
  };

  TGEMM_DEVICE WarpTile() : WarpTile(warp_index()) {}

  TGEMM_DEVICE int slice() const { return slice_; }

  TGEMM_DEVICE void load(Fragments& fragments, int stage_offset, const GroupTable<kSpec>& groups, int index) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) fragments.a[i] = a_.read(stage_offset, groups, i, index * kFragmentK);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) fragments.b[j] = b_.read(stage_offset, groups, j, index * kFragmentK);
  }

  // Instructions that add to the same accumulators lie a whole pass apart.
  template <class Accum>
  TGEMM_DEVICE static void multiply(Accums<Accum>& accumulators, const Fragments& fragments) {
// Unrolled, the many passes over a packed word would unpack all of it at once.
#pragma unroll(Atom::kPasses > 3 && !kSpec.b.is_widened() ? 1 : Atom::kPasses)
    for (int pass = 0; pass < Atom::kPasses; ++pass) {
      for_each_atom([&](int i, int j) { Atom::multiply(accumulators.at[i][j], fragments.a[i], fragments.b[j], pass); });
    }
  }

  // Both at once. Each fragment of a is loaded as the one before is done with, so that a tall tile has room for them.
  template <class Accum>
  TGEMM_DEVICE void multiply_and_load(Accums<Accum>& accumulators, const Fragments& fragments, Fragments& next,
                                      int stage_offset, const GroupTable<kSpec>& groups, int index) {
    static_assert(Atom::kPasses == 1);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) next.b[j] = b_.read(stage_offset, groups, j, index * kFragmentK);
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) Atom::multiply(accumulators.at[i][j], fragments.a[i], fragments.b[j], 0);
      next.a[i] = a_.read(stage_offset, groups, i, index * kFragmentK);
    }
  }

  // Adds the accumulators of a run of K to the total, times its scales if there are any.
  template <class Accum>
  TGEMM_DEVICE void promote(Accums<float>& total, Accums<Accum>& run, const ScaleTable<kSpec>& scales,
                            const GroupTable<kSpec>& groups) const {
    for_each_atom([&](int i, int j) {
#pragma unroll
      for (int sum = 0; sum < kAtomAccumulators; ++sum) {
        const TileCoord coord = coord_of(i, j, sum);
        const float weight = scales.of_row(coord.row) * scales.of_column(coord.column) *
                             (kSpec.promotes_groups() ? groups.scale(coord.column, 0) : 1);
        total.at[i][j][sum] = fma(static_cast<float>(run.at[i][j][sum]), weight, total.at[i][j][sum]);
      }
    });
    run = {};
  }

  // Writes the accumulators of the tile's rows from `first_row` on, kRows of them.
  template <int kRows, int kPitch, class Accum>
  TGEMM_DEVICE void store(const Accums<Accum>& accumulators, int first_row, Accum* target) const {
    for_each_atom([&](int i, int j) {
      const int row = corner_.row + i * Lanes::kRows - first_row;
      if (kRows < kSpec.tile.m && (row < 0 || row >= kRows)) return;
      Accum* const atom = target + row * kPitch + corner_.column + j * Lanes::kColumns;
      if constexpr (kSpec.family == Family::wmma) {
        Atom::store(accumulators.at[i][j], atom, kPitch);
      } else {
        store_runs(accumulators.at[i][j], atom, kPitch);
      }
    });
  }

 private:
  static constexpr int kWarpsDown = kSpec.tile.warps_m;
  static constexpr int kWarpsAcross = kSpec.tile.warps_n;
  static constexpr bool kSumsByFma = kSpec.family == Family::simt && kSpec.epilogue.accumulator == Type::f32;

  TGEMM_DEVICE explicit WarpTile(int warp)
      : corner_{warp % kWarpsDown * kDown * Lanes::kRows, warp / kWarpsDown % kWarpsAcross * kAcross * Lanes::kColumns},
        slice_(kSpec.tile.slices == 1 ? 0 : warp / (kWarpsDown * kWarpsAcross)),
        a_(corner_.row, slice_ * kFragments * kFragmentK),
        b_(corner_.column, slice_ * kFragments * kFragmentK) {}

  // Back and forth, so that each atom shares a fragment with the one before.
  template <class Visit>
  TGEMM_DEVICE static void for_each_atom(Visit visit) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) visit(i, i % 2 == 0 ? j : kAcross - 1 - j);
    }
  }

  TGEMM_DEVICE TileCoord coord_of(int i, int j, int sum) const {
    const TileCoord coord = Lanes::coord(lane_index(), sum);
    return {corner_.row + i * Lanes::kRows + coord.row, corner_.column + j * Lanes::kColumns + coord.column};
  }

  template <class Accum>
  TGEMM_DEVICE static void store_runs(const Accum* accumulators, Accum* atom, int pitch) {
#pragma unroll
    for (int first = 0; first < kAtomAccumulators; first += Lanes::kRun) {
      Vector<Accum, Lanes::kRun> run;
#pragma unroll
      for (int i = 0; i < Lanes::kRun; ++i) {
        run.at[i] = accumulators[first + i];
        if constexpr (BReader::kUnbias != 1) run.at[i] *= BReader::kUnbias;
        if constexpr (kSumsByFma) run.at[i] = ptx::in_another_register(run.at[i]);
      }
      const TileCoord coord = Lanes::coord(lane_index(), first);
      *reinterpret_cast<decltype(run)*>(atom + coord.row * pitch + coord.column) = run;
    }
  }

  TileCoord corner_;
  int slice_;
  AReader a_;
  BReader b_;
};

}  // namespace tgemm
