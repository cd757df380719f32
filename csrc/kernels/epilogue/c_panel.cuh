#pragma once

#include "kernels/ptx/memory.cuh"
#include "kernels/tile/element.cuh"
#include "kernels/tile/panel_layout.h"
#include "kernels/tile/place.cuh"

namespace tgemm {

// The output's trip in reverse: a warp reads whole rows of c into a panel, and each lane picks its fragment there.
template <Type kC, int kTileColumns>
class CPanel {
 public:
  static constexpr int kRowBytes = panel_row_bytes(kC, kTileColumns);
  using Layout = PanelLayout<bits_of(kC), kRowBytes>;

  TGEMM_DEVICE explicit CPanel(uint8_t* memory) : memory_(memory) {}

  // `place` is in the output, and `half` is 1 for the up columns of a gated one.
  TGEMM_DEVICE void fetch(const EpilogueParams& params, const Place& place, int half) const {
    const Element* const c = place.moved(0, half * params.n).in<const Element>(params.c);
    __syncwarp();
    if (params.c_in_vectors && place.column + Layout::kColumns <= params.n) {
      copy_vectors(c, params.c.row_stride, params.m - place.row);
    } else if (place.column < params.n) {
      copy_elements(c, params.c, params.m - place.row, params.n - place.column);
    }
    __syncwarp();
  }

  template <class Value>
  TGEMM_DEVICE Value at(int group, int lower, int element) const {
    const int offset = Layout::pair_offset(lane_index(), group % Layout::kGroups, lower);
    const auto pair = *reinterpret_cast<const Vector<Element, 2>*>(memory_ + offset);
    return decode<kC, Value>(pair.at[element]);
  }

  // Brings a tile of c as far as L2, while the tile's math runs.
  template <int kTileRows, int kThreads>
  TGEMM_DEVICE static void prefetch(const EpilogueParams& params, const Place& tile, int half, int thread) {
    constexpr int kLineColumns = 128 / sizeof(Element);
    constexpr int kLines = ceil_div(kTileColumns, kLineColumns);
#pragma unroll 1
    for (int i = thread; i < kTileRows * kLines; i += kThreads) {
      const Place line = tile.moved(i / kLines, i % kLines * kLineColumns);
      if (line.row < params.m && line.column < params.n) {
        ptx::prefetch_to_l2(line.moved(0, half * params.n).in<const Element>(params.c));
      }
    }
  }

 private:
  using Element = Bits<kC>;

  TGEMM_DEVICE void copy_vectors(const Element* c, int64_t row_stride, uint32_t rows) const {
    constexpr int kRowVectors = kRowBytes / kVectorBytes;
    constexpr int kRowsAtOnce = lesser(kStripRows, kWarpThreads / kRowVectors);
    const int vector = lane_index() % kRowVectors;
    const int first_row = lane_index() / kRowVectors % kStripRows;
    Bytes16 held[kStripRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kStripRows / kRowsAtOnce; ++i) {
      const uint32_t row = min(static_cast<uint32_t>(first_row + i * kRowsAtOnce), rows - 1);
      held[i] = reinterpret_cast<const Bytes16*>(c + row * row_stride)[vector];
    }
#pragma unroll
    for (int i = 0; i < kStripRows / kRowsAtOnce; ++i) {
      *reinterpret_cast<Bytes16*>(memory_ + Layout::byte_offset(first_row + i * kRowsAtOnce, vector * kVectorBytes)) =
          held[i];
    }
  }

  TGEMM_DEVICE void copy_elements(const Element* c, const View& view, uint32_t rows, uint32_t columns) const {
#pragma unroll 1
    for (uint32_t i = lane_index(); i < kStripRows * Layout::kColumns; i += kWarpThreads) {
      const uint32_t row = i / Layout::kColumns;
      const uint32_t column = i % Layout::kColumns;
      if (row < rows && column < columns) {
        *reinterpret_cast<Element*>(memory_ + Layout::offset(row, column)) =
            c[row * view.row_stride + column * view.column_stride];
      }
    }
  }

  uint8_t* memory_;
};

}  // namespace tgemm
