// A warp's staging buffers, through which its fragments of the output leave and those of c arrive.
#pragma once

#include "device/layout/element.cuh"
#include "device/layout/fragment.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"

namespace tgemm {

// A warp's way from fragments to the output. A fragment holds a few bytes of many rows, so it goes through a
// swizzled staging buffer, which leaves as whole rows. The buffers are the warp's own: it waits for no other warp.
template <Type kOut, int kTileColumns, int kMemoryBytes, bool kTma>
class OutStaging {
 public:
  static constexpr int kRowBytes = staging_row_bytes(kOut, kTileColumns);
  using Layout = StagingLayout<bits_of(kOut), kRowBytes>;
  using Pairs = PairBits<kOut>[Layout::kGroups][2];

  // `stored` counts the warp's staging buffers across tiles: the oldest buffer is the one to wait for.
  TGEMM_DEVICE OutStaging(uint8_t* memory, uint32_t& stored) : memory_(memory), stored_(stored) {}

  TGEMM_DEVICE void store(const Pairs& pairs, const OutCoord& coord, const EpilogueParams& params,
                          const TensorMap& map) {
    uint8_t* const buffer = memory_ + stored_++ % kBuffers * kBufferBytes;
    if (kTma && lane_index() == 0) ptx::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    write(buffer, pairs);
    if constexpr (kTma) ptx::fence_for_tma();
    __syncwarp();
    const OutCoord in_units{{coord.batch, coord.row, coord.column / kColumnsPerUnit}, coord.row_end};
    if constexpr (kTma) {
      if (lane_index() == 0) ptx::tma_store(map, {in_units.column, coord.row, coord.batch}, shared_address(buffer));
    } else {
      copy_out(buffer, in_units, params);
    }
  }

 private:
  static constexpr int kBufferBytes = kSubtileRows * kRowBytes;
  static constexpr int kBuffers = kMemoryBytes / kBufferBytes;
  using Unit = Bits<kOut>;
  static constexpr uint32_t kColumnsPerUnit = values_per_unit(kOut);

  TGEMM_DEVICE static void write(uint8_t* buffer, const Pairs& pairs) {
    const int lane = lane_index();
    if constexpr (bits_of(kOut) == 16) {
#pragma unroll
      for (int group = 0; group < Layout::kGroups; group += 2) {
        ptx::stmatrix<false>(shared_address(buffer) + Layout::stmatrix_offset(lane, group), pairs[group][0],
                             pairs[group][1], pairs[group + 1][0], pairs[group + 1][1]);
      }
    } else {
#pragma unroll
      for (int group = 0; group < Layout::kGroups; ++group) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const PairBits<kOut> own = pairs[group][lower];
          const PairBits<kOut> swapped = pairs[group ^ Layout::kGroupSwap][lower];
          *reinterpret_cast<PairBits<kOut>*>(buffer + Layout::store_offset(lane, group, lower)) =
              Layout::swaps_groups(lane) ? swapped : own;
        }
      }
    }
  }

  // For an output that TMA cannot address. Neighbouring lanes take neighbouring columns.
  TGEMM_DEVICE static void copy_out(const uint8_t* buffer, const OutCoord& coord, const EpilogueParams& params) {
    constexpr uint32_t kRowUnits = kRowBytes / sizeof(Unit);
    constexpr uint32_t kRowLanes = min<uint32_t>(kRowUnits, kWarpThreads);
    constexpr uint32_t kRowsAtOnce = kWarpThreads / kRowLanes;
    const uint32_t first_row = lane_index() / kRowLanes;
    const uint32_t rows = coord.rows_left();
#pragma unroll 1
    for (uint32_t unit = lane_index() % kRowLanes; unit < kRowUnits; unit += kRowLanes) {
      if (coord.column + unit >= ceil_div(params.n, kColumnsPerUnit)) return;
      Unit* out = coord.moved(first_row, unit).in<Unit>(params.out);
#pragma unroll 8
      for (uint32_t above = 0; above < kSubtileRows; above += kRowsAtOnce) {
        const uint32_t row = above + first_row;
        const Unit bits = *reinterpret_cast<const Unit*>(buffer + Layout::byte_offset(row, unit * sizeof(Unit)));
        if (row < rows) *out = bits;
        out += kRowsAtOnce * params.out.row_stride;
      }
    }
  }

  uint8_t* memory_;
  uint32_t& stored_;
};

// The output's trip in reverse: a warp reads whole rows of c into a buffer, where each lane picks its fragment.
template <Type kC, int kTileColumns>
class CStaging {
 public:
  static constexpr int kRowBytes = staging_row_bytes(kC, kTileColumns);
  using Layout = StagingLayout<bits_of(kC), kRowBytes>;

  TGEMM_DEVICE explicit CStaging(uint8_t* memory) : memory_(memory) {}

  // `coord` is in the output, and `half` is 1 for the up columns of a gated one.
  TGEMM_DEVICE void fetch(const EpilogueParams& params, const OutCoord& coord, int half) const {
    const Element* const c = coord.moved(0, half * params.n).in<const Element>(params.c);
    __syncwarp();
    if (params.c_in_vectors && coord.column + Layout::kColumns <= params.n) {
      copy_vectors(c, params.c.row_stride, coord.rows_left());
    } else if (coord.column < params.n) {
      copy_elements(c, params.c, coord.rows_left(), params.n - coord.column);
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
  TGEMM_DEVICE static void prefetch(const EpilogueParams& params, const OutCoord& tile, int half, int thread) {
    constexpr int kLineColumns = 128 / sizeof(Element);
    constexpr int kLines = ceil_div(kTileColumns, kLineColumns);
#pragma unroll 1
    for (int i = thread; i < kTileRows * kLines; i += kThreads) {
      const OutCoord line = tile.moved(i / kLines, i % kLines * kLineColumns);
      if (line.has_row() && line.column < params.n) {
        ptx::prefetch_to_l2(line.moved(0, half * params.n).in<const Element>(params.c));
      }
    }
  }

 private:
  using Element = Bits<kC>;

  TGEMM_DEVICE void copy_vectors(const Element* c, int64_t row_stride, uint32_t rows) const {
    constexpr int kRowVectors = kRowBytes / kVectorBytes;
    constexpr int kRowsAtOnce = min(kSubtileRows, kWarpThreads / kRowVectors);
    const int vector = lane_index() % kRowVectors;
    const int first_row = lane_index() / kRowVectors % kSubtileRows;
    Bytes16 held[kSubtileRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kSubtileRows / kRowsAtOnce; ++i) {
      const uint32_t row = min(static_cast<uint32_t>(first_row + i * kRowsAtOnce), rows - 1);
      held[i] = reinterpret_cast<const Bytes16*>(c + row * row_stride)[vector];
    }
#pragma unroll
    for (int i = 0; i < kSubtileRows / kRowsAtOnce; ++i) {
      *reinterpret_cast<Bytes16*>(memory_ + Layout::byte_offset(first_row + i * kRowsAtOnce, vector * kVectorBytes)) =
          held[i];
    }
  }

  TGEMM_DEVICE void copy_elements(const Element* c, const View& view, uint32_t rows, uint32_t columns) const {
#pragma unroll 1
    for (uint32_t i = lane_index(); i < kSubtileRows * Layout::kColumns; i += kWarpThreads) {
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
