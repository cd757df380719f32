// A warp's staging buffers, through which its fragments of the output leave and those of tile inputs arrive.
#pragma once

#include "device/epilogue/program.cuh"
#include "device/layout/fragment.h"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"

namespace tgemm {

// TMA clips a box at the end of the tensor, and not of a group, so a group's last rows leave by plain stores.
enum class Store : uint8_t { plain, tma, tma_inside_group };

// Those rows of a staging buffer that `corner` has left, to an output that TMA could address.
template <Type kType, int kRowBytes, int kThreads>
TGEMM_DEVICE void store_vectors(const uint8_t* buffer, const OutCoord& corner, const EpilogueParams& params, int thread,
                                Slot slot = kOut) {
  constexpr uint32_t kRowVectors = kRowBytes / kVectorBytes;
  const uint32_t byte = thread % kRowVectors * kVectorBytes;
  const uint32_t column = byte / bytes_of(kType);
  if (corner.column + column >= params.n) return;
#pragma unroll 1
  for (uint32_t row = thread / kRowVectors; corner.row + row < corner.row_end; row += kThreads / kRowVectors) {
    *reinterpret_cast<Bytes16*>(corner.moved(row, column).in<Bits<kType>>(params.views[slot])) =
        *reinterpret_cast<const Bytes16*>(buffer + StagingLayout<8, kRowBytes>::byte_offset(row, byte));
  }
}

// A warp's way from fragments to the output. A fragment holds a few bytes of many rows, so it goes through a
// swizzled staging buffer, which leaves as whole rows. The buffers are the warp's own: it waits for no other warp.
template <Type kType, int kTileColumns, int kMemoryBytes, Store kStore>
class OutStaging {
 public:
  static constexpr int kRowBytes = staging_row_bytes(kType, kTileColumns);
  using Layout = StagingLayout<bits_of(kType), kRowBytes>;
  using Pairs = PairBits<kType>[Layout::kGroups][2];

  // `stored` counts the warp's staging buffers across tiles: the oldest buffer is the one to wait for.
  TGEMM_DEVICE OutStaging(uint8_t* memory, uint32_t& stored) : memory_(memory), stored_(stored) {}

  // Only the first result has a tensor map. The others lie as it does.
  TGEMM_DEVICE void store(const Pairs& pairs, const OutCoord& coord, const EpilogueParams& params, const TensorMap& map,
                          Slot slot = kOut) {
    uint8_t* const buffer = memory_ + stored_++ % kBuffers * kBufferBytes;
    if (kTma && lane_index() == 0) ptx::tma_store_wait<kBuffers - 1>();
    __syncwarp();
    write(buffer, pairs);
    if constexpr (kTma) ptx::fence_for_tma();
    __syncwarp();
    const OutCoord in_units{{coord.batch, coord.row, coord.column / kColumnsPerUnit}, coord.row_end};
    if constexpr (kStore == Store::plain) {
      copy_out(buffer, in_units, params, slot);
    } else if (slot == kOut && (kStore == Store::tma || coord.rows_left() >= kSubtileRows)) {
      const BatchIndex batch = kStore == Store::tma ? coord.batch : BatchIndex{};
      if (lane_index() == 0) ptx::tma_store(map, {in_units.column, coord.row, batch}, shared_address(buffer));
    } else {
      const uint32_t row_end = slot == kOut ? coord.row_end : min(coord.row_end, coord.row + kSubtileRows);
      store_vectors<kType, kRowBytes, kWarpThreads>(buffer, {coord, row_end}, params, lane_index(), slot);
      if (lane_index() == 0) ptx::tma_store_nothing();
    }
  }

 private:
  static constexpr bool kTma = kStore != Store::plain;
  static constexpr int kBufferBytes = kSubtileRows * kRowBytes;
  static constexpr int kBuffers = kMemoryBytes / kBufferBytes;
  using Unit = Bits<kType>;
  static constexpr uint32_t kColumnsPerUnit = values_per_pack(kType);

  TGEMM_DEVICE static void write(uint8_t* buffer, const Pairs& pairs) {
    const int lane = lane_index();
    if constexpr (bits_of(kType) == 16) {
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
          const PairBits<kType> own = pairs[group][lower];
          const PairBits<kType> swapped = pairs[group ^ Layout::kGroupSwap][lower];
          *reinterpret_cast<PairBits<kType>*>(buffer + Layout::store_offset(lane, group, lower)) =
              Layout::swaps_groups(lane) ? swapped : own;
        }
      }
    }
  }

  // For an output that TMA cannot address. Neighbouring lanes take neighbouring columns.
  TGEMM_DEVICE static void copy_out(const uint8_t* buffer, const OutCoord& coord, const EpilogueParams& params,
                                    Slot slot) {
    constexpr uint32_t kRowUnits = kRowBytes / sizeof(Unit);
    constexpr uint32_t kRowLanes = min<uint32_t>(kRowUnits, kWarpThreads);
    constexpr uint32_t kRowsAtOnce = kWarpThreads / kRowLanes;
    const uint32_t first_row = lane_index() / kRowLanes;
    const uint32_t rows = coord.rows_left();
#pragma unroll 1
    for (uint32_t unit = lane_index() % kRowLanes; unit < kRowUnits; unit += kRowLanes) {
      if (coord.column + unit >= ceil_div(params.n, kColumnsPerUnit)) return;
      Unit* out = coord.moved(first_row, unit).in<Unit>(params.views[slot]);
#pragma unroll 8
      for (uint32_t above = 0; above < kSubtileRows; above += kRowsAtOnce) {
        const uint32_t row = above + first_row;
        const Unit bits = *reinterpret_cast<const Unit*>(buffer + Layout::byte_offset(row, unit * sizeof(Unit)));
        if (row < rows) *out = bits;
        out += kRowsAtOnce * params.views[slot].row_stride;
      }
    }
  }

  uint8_t* memory_;
  uint32_t& stored_;
};

// The output's trip in reverse: a warp reads whole rows of a tile input into a buffer, where each lane picks its
// fragment.
template <class Input, int kTileColumns>
class InputStaging {
 public:
  static constexpr int kRowBytes = staging_row_bytes(Input::kType, kTileColumns);
  using Layout = StagingLayout<bits_of(Input::kType), kRowBytes>;

  TGEMM_DEVICE explicit InputStaging(uint8_t* memory) : memory_(memory) {}

  // `coord` is in the output.
  TGEMM_DEVICE void fetch(const EpilogueParams& params, const OutCoord& coord) const {
    const View& view = params.views[Input::kSlot];
    const Element* const first = Input::at(params, coord).template in<const Element>(view);
    const bool in_vectors = Input::kColumnStep == 1 && (params.in_vectors >> Input::kSlot & 1) != 0;
    __syncwarp();
    if (in_vectors && coord.column + Layout::kColumns <= params.n) {
      copy_vectors(first, view.row_stride, coord.rows_left());
    } else if (coord.column < params.n) {
      copy_elements(first, view, coord.rows_left(), params.n - coord.column);
    }
    __syncwarp();
  }

  template <class Value>
  TGEMM_DEVICE Value at(int group, int lower, int element) const {
    const int offset = Layout::pair_offset(lane_index(), group % Layout::kGroups, lower);
    const auto pair = *reinterpret_cast<const Vector<Element, 2>*>(memory_ + offset);
    return decode<Input::kType, Value>(pair.at[element]);
  }

  // Brings a tile as far as L2, while the tile's math runs.
  template <int kTileRows, int kThreads>
  TGEMM_DEVICE static void prefetch(const EpilogueParams& params, const OutCoord& tile, int thread) {
    constexpr int kLineColumns = kCacheLine / sizeof(Element) / Input::kColumnStep;
    constexpr int kLines = ceil_div(kTileColumns, kLineColumns);
#pragma unroll 1
    for (int i = thread; i < kTileRows * kLines; i += kThreads) {
      const OutCoord line = tile.moved(i / kLines, i % kLines * kLineColumns);
      if (line.has_row() && line.column < params.n) {
        ptx::prefetch_to_l2(Input::at(params, line).template in<const Element>(params.views[Input::kSlot]));
      }
    }
  }

 private:
  using Element = Bits<Input::kType>;

  TGEMM_DEVICE void copy_vectors(const Element* first, int64_t row_stride, uint32_t rows) const {
    constexpr int kRowVectors = kRowBytes / kVectorBytes;
    constexpr int kRowsAtOnce = min(kSubtileRows, kWarpThreads / kRowVectors);
    const int vector = lane_index() % kRowVectors;
    const int first_row = lane_index() / kRowVectors % kSubtileRows;
    Bytes16 held[kSubtileRows / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kSubtileRows / kRowsAtOnce; ++i) {
      const uint32_t row = min(static_cast<uint32_t>(first_row + i * kRowsAtOnce), rows - 1);
      held[i] = reinterpret_cast<const Bytes16*>(first + row * row_stride)[vector];
    }
#pragma unroll
    for (int i = 0; i < kSubtileRows / kRowsAtOnce; ++i) {
      *reinterpret_cast<Bytes16*>(memory_ + Layout::byte_offset(first_row + i * kRowsAtOnce, vector * kVectorBytes)) =
          held[i];
    }
  }

  TGEMM_DEVICE void copy_elements(const Element* first, const View& view, uint32_t rows, uint32_t columns) const {
#pragma unroll 1
    for (uint32_t i = lane_index(); i < kSubtileRows * Layout::kColumns; i += kWarpThreads) {
      const uint32_t row = i / Layout::kColumns;
      const uint32_t column = i % Layout::kColumns;
      if (row < rows && column < columns) {
        *reinterpret_cast<Element*>(memory_ + Layout::offset(row, column)) =
            first[row * view.row_stride + column * Input::kColumnStep * view.column_stride];
      }
    }
  }

  uint8_t* memory_;
};

}  // namespace tgemm
