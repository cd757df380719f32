// The scales and zero points of a weight's groups, on their way through the pipeline.
#pragma once

#include "core/spec.h"
#include "device/layout/element.cuh"
#include "device/ptx/memory.cuh"

namespace tgemm {

// A stage's values of one tensor, as they are stored: for each column of the tile, a window of neighbouring groups.
// A window is at least the 4 bytes that cp.async needs, so it can hold more groups than the stage has.
template <GemmSpec kSpec, Type kType>
class GroupWindows {
 public:
  TGEMM_DEVICE GroupWindows(int offset, uint32_t first_k) : offset_(offset), first_group_(first_k / kGroup) {}

  // `column` counts through both halves of a gated tile, and `group` from the start of the stage.
  TGEMM_DEVICE Bits<kType> at(int column, int group) const {
    const int in_window = (kStageGroups == kWindow ? 0 : first_group_ % kWindow) + group;
    return reinterpret_cast<const Element*>(shared_memory + offset_)[column * kWindow + in_window];
  }

  // Where the groups start of each column that one of kThreads fills.
  template <int kThreads>
  struct Columns {
    const Bits<kType>* at[ceil_div(kSpec.tile.n, kThreads)];

    TGEMM_DEVICE static Columns of(const GemmParams& params, const View& view, const OutCoord& tile, int thread) {
      Columns columns;
      for_each_column<kThreads, kAll>(
          thread, [&](uint32_t i, uint32_t in_tile) { columns.at[i] = column_of(params, view, tile, in_tile); });
      return columns;
    }
  };

  // Only for a source that is in_windows.
  template <int kThreads>
  TGEMM_DEVICE void copy(const Columns<kThreads>& columns, uint32_t k, int thread) const {
    for_each_column<kThreads, kAll>(thread,
                                    [&](uint32_t i, uint32_t in_tile) { copy_window(columns.at[i], in_tile, k); });
  }

  template <int kThreads>
  TGEMM_DEVICE void prefetch(const Columns<kThreads>& columns, int thread) const {
    for_each_column<kThreads, kAll>(
        thread, [&](uint32_t i, uint32_t /*in_tile*/) { ptx::prefetch_to_l2(columns.at[i] + first_in_window()); });
  }

  // For any source. Groups past the edge are finite, so that the zeros of a there cancel them.
  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const GroupSource& source, const OutCoord& tile, int thread) const {
    if constexpr (kAsync) {
      if (source.in_windows) {
        return for_each_column<kThreads, 4>(thread, [&](uint32_t /*i*/, uint32_t in_tile) {
          copy_window(column_of(params, source.view, tile, in_tile), in_tile, params.k);
        });
      }
    }
    const uint32_t first = first_in_window();
    const uint32_t last = ceil_div(params.k, kGroup) - 1;
    const auto offset_of = [&](uint32_t group) {
      return params.group_repeats.divide(min(group, last)).quotient * source.view.row_stride;
    };
    for_each_column<kThreads, (kWindow <= 4 && kThreads == kWarpThreads ? 2 : 1)>(
        thread, [&](uint32_t /*i*/, uint32_t in_tile) {
          constexpr uint32_t kAtOnce = min(kWindow, 8U);
          const Element* const column = column_of(params, source.view, tile, in_tile);
          auto* const window = reinterpret_cast<Element*>(shared_memory + offset_ + in_tile * kWindowBytes);
#pragma unroll 1
          for (uint32_t done = 0; done < kWindow; done += kAtOnce) {
            Element values[kAtOnce];
#pragma unroll
            for (uint32_t i = 0; i < kAtOnce; ++i) values[i] = column[offset_of(first + done + i)];
#pragma unroll
            for (uint32_t i = 0; i < kAtOnce; ++i) window[done + i] = values[i];
          }
          // These loads hold up their warp, so later ones should not have to go to device memory.
          ptx::prefetch_to_l2(column + offset_of(first + kPrefetchWindows * kWindow));
        });
  }

 private:
  using Element = Bits<kType>;
  static constexpr uint32_t kGroup = kSpec.b.group;
  static constexpr uint32_t kStageGroups = ceil_div(kSpec.tile.k, kGroup);
  static constexpr uint32_t kWindowBytes = kSpec.window_bytes(kType);
  static constexpr uint32_t kWindow = kWindowBytes / sizeof(Element);
  static constexpr uint32_t kCopyBytes = min<uint32_t>(kWindowBytes, kVectorBytes);
  static constexpr uint32_t kPrefetchWindows = 4;
  static constexpr int kAll = kSpec.tile.n;

  TGEMM_DEVICE uint32_t first_in_window() const { return first_group_ / kWindow * kWindow; }

  template <int kThreads, int kAtOnce, class Visit>
  TGEMM_DEVICE static void for_each_column(int thread, Visit visit) {
    constexpr uint32_t kColumns = kSpec.tile.n;
#pragma unroll kAtOnce
    for (uint32_t i = 0; i < ceil_div(kColumns, kThreads); ++i) {
      const uint32_t in_tile = i * kThreads + thread;
      if (kColumns % kThreads == 0 || in_tile < kColumns) visit(i, in_tile);
    }
  }

  // Columns past the edge repeat the last.
  TGEMM_DEVICE static const Element* column_of(const GemmParams& params, const View& view, const OutCoord& tile,
                                               uint32_t in_tile) {
    constexpr uint32_t kOutColumns = kSpec.out_columns();
    const uint32_t n = params.epilogue.n;
    const uint32_t column = min(tile.column + in_tile % kOutColumns, n - 1) + in_tile / kOutColumns * n;
    return Coord{tile.batch, 0, params.scale_b_columns.divide(column).quotient}.in<const Element>(view);
  }

  TGEMM_DEVICE void copy_window(const Element* column, uint32_t in_tile, uint32_t k) const {
    const uint32_t first = first_in_window();
    const uint32_t bytes = min(ceil_div(k, kGroup) - first, kWindow) * sizeof(Element);
    const uint32_t window = shared_address(shared_memory) + offset_ + in_tile * kWindowBytes;
#pragma unroll
    for (uint32_t byte = 0; byte < kWindowBytes; byte += kCopyBytes) {
      ptx::copy_async_prefix<kCopyBytes>(window + byte, column + first + byte / sizeof(Element),
                                         min(bytes - min(bytes, byte), kCopyBytes));
    }
  }

  int offset_;
  uint32_t first_group_;
};

// Both tensors, behind the stage's block scales. An absent one reads as 0.
template <GemmSpec kSpec>
class GroupTable {
 public:
  static constexpr Type kScale = kSpec.b.scale;
  static constexpr Type kZero = kSpec.b.zero;

  // `offset` is that of the stage's scales, and `first_k` where the stage starts.
  TGEMM_DEVICE GroupTable(int offset, uint32_t first_k) : offset_(offset + kBlockScaleBytes), first_k_(first_k) {}

  TGEMM_DEVICE uint32_t scale_bits(int column, int group) const {
    if constexpr (kScale == Type::none) return 0;
    else return scales().at(column, group);
  }

  TGEMM_DEVICE uint32_t zero_bits(int column, int group) const {
    if constexpr (kZero == Type::none) return 0;
    else return zeros().at(column, group);
  }

  TGEMM_DEVICE float scale(int column, int group) const {
    if constexpr (kScale == Type::none) return 1;
    else return decode<kScale, float>(scale_bits(column, group));
  }

  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const OutCoord& tile, int thread) const {
    if constexpr (kScale != Type::none)
      scales().template fill<kThreads, kAsync>(params, params.group_scales, tile, thread);
    if constexpr (kZero != Type::none)
      zeros().template fill<kThreads, kAsync>(params, params.group_zeros, tile, thread);
  }

  // Whether a GroupCopier can take the place of `fill`.
  TGEMM_DEVICE static bool in_windows(const GemmParams& params) {
    return (kScale == Type::none || params.group_scales.in_windows) &&
           (kZero == Type::none || params.group_zeros.in_windows);
  }

  TGEMM_DEVICE GroupWindows<kSpec, kScale> scales() const { return {offset_, first_k_}; }
  TGEMM_DEVICE GroupWindows<kSpec, kZero> zeros() const { return {offset_ + kScaleBytes, first_k_}; }

 private:
  static constexpr int kBlockScaleBytes = kSpec.block_scale_bytes();
  static constexpr int kScaleBytes = kSpec.tile.n * kSpec.window_bytes(kScale);

  int offset_;
  uint32_t first_k_;
};

// Fills the tables of one tile's stages by cp.async alone. A lone warp that worked out its addresses for each stage
// would fall behind the consumers, so they are kept.
template <GemmSpec kSpec, int kThreads>
class GroupCopier {
 public:
  static constexpr bool kScaled = kSpec.b.scale != Type::none;
  static constexpr bool kHasZeros = kSpec.b.zero != Type::none;
  static constexpr int kAddresses = ceil_div(kSpec.tile.n, kThreads) * (int{kScaled} + int{kHasZeros});

  TGEMM_DEVICE GroupCopier(const GemmParams& params, const OutCoord& tile, int thread) : k_(params.k), thread_(thread) {
    if constexpr (kScaled) scales_ = Columns<kSpec.b.scale>::of(params, params.group_scales.view, tile, thread);
    if constexpr (kHasZeros) zeros_ = Columns<kSpec.b.zero>::of(params, params.group_zeros.view, tile, thread);
  }

  TGEMM_DEVICE void prefetch(const GroupTable<kSpec>& table) const {
    if constexpr (kScaled) table.scales().prefetch(scales_, thread_);
    if constexpr (kHasZeros) table.zeros().prefetch(zeros_, thread_);
  }

  TGEMM_DEVICE void copy_to(const GroupTable<kSpec>& table) const {
    if constexpr (kScaled) table.scales().copy(scales_, k_, thread_);
    if constexpr (kHasZeros) table.zeros().copy(zeros_, k_, thread_);
  }

 private:
  template <Type kType>
  using Columns = typename GroupWindows<kSpec, kType == Type::none ? Type::u8 : kType>::template Columns<kThreads>;

  Columns<kSpec.b.scale> scales_;
  Columns<kSpec.b.zero> zeros_;
  uint32_t k_;
  int thread_;
};

}  // namespace tgemm
