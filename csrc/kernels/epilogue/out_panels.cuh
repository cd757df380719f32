#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/tile/element.cuh"
#include "kernels/tile/panel_layout.h"
#include "kernels/tile/place.cuh"

namespace tgemm {

// A warp's way from fragments to the output. A fragment holds a few bytes of many rows, so it goes through a
// swizzled panel, which leaves as whole rows. The panels are the warp's own: it waits for no other warp.
template <Type kOut, int kTileColumns, int kMemoryBytes, bool kTma>
class OutPanels {
 public:
  static constexpr int kRowBytes = panel_row_bytes(kOut, kTileColumns);
  using Layout = PanelLayout<bits_of(kOut), kRowBytes>;
  using Pairs = PairBits<kOut>[Layout::kGroups][2];

  // `stored` counts the warp's panels across tiles: the oldest buffer is the one to wait for.
  TGEMM_DEVICE OutPanels(uint8_t* memory, uint32_t& stored) : memory_(memory), stored_(stored) {}

  TGEMM_DEVICE void store(const Pairs& pairs, const Place& place, const EpilogueParams& params, const TensorMap& map) {
    uint8_t* const panel = memory_ + stored_++ % kPanels * kOnePanel;
    if (kTma && lane_index() == 0) ptx::tma_store_wait<kPanels - 1>();
    __syncwarp();
    write(panel, pairs);
    if constexpr (kTma) ptx::fence_for_tma();
    __syncwarp();
    const Place in_units{place.batch, place.row, place.column / kColumnsPerUnit};
    if constexpr (kTma) {
      if (lane_index() == 0) ptx::tma_store(map, {in_units.column, place.row, place.batch}, shared_address(panel));
    } else {
      copy_out(panel, in_units, params);
    }
  }

 private:
  static constexpr int kOnePanel = kStripRows * kRowBytes;
  static constexpr int kPanels = kMemoryBytes / kOnePanel;
  using Unit = Bits<kOut>;
  static constexpr uint32_t kColumnsPerUnit = values_per_unit(kOut);

  TGEMM_DEVICE static void write(uint8_t* panel, const Pairs& pairs) {
    const int lane = lane_index();
    if constexpr (bits_of(kOut) == 16) {
#pragma unroll
      for (int group = 0; group < Layout::kGroups; group += 2) {
        ptx::stmatrix(shared_address(panel) + Layout::stmatrix_offset(lane, group), pairs[group][0], pairs[group][1],
                      pairs[group + 1][0], pairs[group + 1][1]);
      }
    } else {
#pragma unroll
      for (int group = 0; group < Layout::kGroups; ++group) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const PairBits<kOut> own = pairs[group][lower];
          const PairBits<kOut> swapped = pairs[group ^ Layout::kGroupSwap][lower];
          *reinterpret_cast<PairBits<kOut>*>(panel + Layout::store_offset(lane, group, lower)) =
              Layout::swaps_groups(lane) ? swapped : own;
        }
      }
    }
  }

  // For an output that TMA cannot address. Neighbouring lanes take neighbouring columns.
  TGEMM_DEVICE static void copy_out(const uint8_t* panel, const Place& place, const EpilogueParams& params) {
    constexpr uint32_t kRowUnits = kRowBytes / sizeof(Unit);
    constexpr uint32_t kRowLanes = lesser<uint32_t>(kRowUnits, kWarpThreads);
    constexpr uint32_t kRowsAtOnce = kWarpThreads / kRowLanes;
    const uint32_t first_row = lane_index() / kRowLanes;
    const uint32_t rows = params.m - place.row;
#pragma unroll 1
    for (uint32_t unit = lane_index() % kRowLanes; unit < kRowUnits; unit += kRowLanes) {
      if (place.column + unit >= ceil_div(params.n, kColumnsPerUnit)) return;
      Unit* out = place.moved(first_row, unit).in<Unit>(params.out);
#pragma unroll 8
      for (uint32_t above = 0; above < kStripRows; above += kRowsAtOnce) {
        const uint32_t row = above + first_row;
        const Unit bits = *reinterpret_cast<const Unit*>(panel + Layout::byte_offset(row, unit * sizeof(Unit)));
        if (row < rows) *out = bits;
        out += kRowsAtOnce * params.out.row_stride;
      }
    }
  }

  uint8_t* memory_;
  uint32_t& stored_;
};

}  // namespace tgemm
