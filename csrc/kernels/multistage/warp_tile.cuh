#pragma once

#include "device/layout/element.cuh"
#include "device/scales/block_scales.cuh"
#include "kernels/multistage/lane_maps.h"

namespace tgemm {

// A warp's part of the tile: a grid of atoms, on one slice of each stage's K.
template <GemmSpec kSpec, class Atom>
class WarpTile {
 public:
  using Lanes = typename Atom::Lanes;
  static constexpr int kDown = kSpec.tile.warp_rows() / Lanes::kRows;
  static constexpr int kAcross = kSpec.tile.warp_columns() / Lanes::kColumns;
  static constexpr int kAtomAccumulators = Lanes::kRows * Lanes::kColumns / kWarpThreads;
  static constexpr int kFragmentBytes = kSpec.a.bytes(fragment_k(kSpec));
  static constexpr int kFragments = kSpec.tile.k / kSpec.tile.slices / fragment_k(kSpec);  // in a stage

  template <class Accum>
  struct Accums {
    Accum at[kDown][kAcross][kAtomAccumulators];
  };

  struct Fragments {
    typename Atom::Fragment a[kDown], b[kAcross];
  };

  TGEMM_DEVICE WarpTile() {
    constexpr Tile kTile = kSpec.tile;
    constexpr MultistageMemory kMemory(kSpec);
    const int warp = warp_index();
    corner_ = {warp % kTile.warps_m * kTile.warp_rows(), warp / kTile.warps_m % kTile.warps_n * kTile.warp_columns()};
    slice_ = kTile.slices == 1 ? 0 : warp / (kTile.warps_m * kTile.warps_n);
    const auto first_offset = [&](const StageLayout& layout, bool is_b, int row) {
      const StageCoord coord = Lanes::source(lane_index(), is_b, layout.major);
      return layout.offset({row + coord.row, slice_ * kFragments * kFragmentBytes + coord.k_byte});
    };
    a_offset_ = first_offset(kMemory.a, false, corner_.row);
    b_offset_ = first_offset(kMemory.b, true, corner_.column) + kMemory.a.bytes();
  }

  TGEMM_DEVICE int slice() const { return slice_; }

  TGEMM_DEVICE void load(Fragments& fragments, int stage_offset, int index) const {
    constexpr MultistageMemory kMemory(kSpec);
    const int k_byte = index * kFragmentBytes;
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      fragments.a[i] =
          Atom::template load<kMemory.a, false>(kMemory.a.moved(stage_offset + a_offset_, {i * Lanes::kRows, k_byte}));
    }
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      fragments.b[j] = Atom::template load<kMemory.b, true>(
          kMemory.b.moved(stage_offset + b_offset_, {j * Lanes::kColumns, k_byte}));
    }
  }

  // Instructions that add to the same accumulators lie a whole pass apart.
  template <class Accum>
  TGEMM_DEVICE static void multiply(Accums<Accum>& accumulators, const Fragments& fragments) {
// Unrolled, the many passes over a packed word would unpack all of it at once.
#pragma unroll(Atom::kPasses > 3 ? 1 : Atom::kPasses)
    for (int pass = 0; pass < Atom::kPasses; ++pass) {
      for_each_atom([&](int i, int j) { Atom::multiply(accumulators.at[i][j], fragments.a[i], fragments.b[j], pass); });
    }
  }

  // Moves a k-tile's accumulators into the total, weighed by the block's scales if there are any.
  template <class Accum>
  TGEMM_DEVICE void promote(Accums<float>& total, Accums<Accum>& k_tile, const ScaleTable<kSpec>& scales) const {
    for_each_atom([&](int i, int j) {
#pragma unroll
      for (int sum = 0; sum < kAtomAccumulators; ++sum) {
        const TileCoord coord = coord_of(i, j, sum);
        const float weight = scales.of_row(coord.row) * scales.of_column(coord.column);
        total.at[i][j][sum] = fma(static_cast<float>(k_tile.at[i][j][sum]), weight, total.at[i][j][sum]);
      }
    });
    k_tile = {};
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
      for (int i = 0; i < Lanes::kRun; ++i) run.at[i] = accumulators[first + i];
      const TileCoord coord = Lanes::coord(lane_index(), first);
      *reinterpret_cast<decltype(run)*>(atom + coord.row * pitch + coord.column) = run;
    }
  }

  TileCoord corner_;
  int slice_;
  int a_offset_;
  int b_offset_;
};

}  // namespace tgemm
