// The scales and zero points of a weight's groups, on their way through the pipeline.
#pragma once

#include "core/spec.h"
#include "device/layout/element.cuh"
#include "device/ptx/memory.cuh"

namespace tgemm {

// A stage's values of one tensor, as they are stored.
//   K-major: for each column of the tile, a window of neighbouring groups. A window is at least the 4 bytes that
//            cp.async needs, so it can hold more groups than the stage has.
//   N-major: for each group, a row of the tile's columns. That is a few cache lines, not one for each column.
template <GemmSpec kSpec, Type kType, Major kMajor>
class GroupValues {
  using Element = Bits<kType>;
  // The neighbouring columns that one thread copies.
  static constexpr uint32_t kStrip = kMajor == Major::k ? 1 : kVectorBytes / sizeof(Element);
  static constexpr uint32_t kStrips = kSpec.tile.n / kStrip;
  static_assert(kSpec.out_columns() % kStrip == 0);

 public:
  TGEMM_DEVICE GroupValues(int offset, uint32_t first_k) : offset_(offset), first_group_(first_k / kGroup) {}

  // `column` counts through both halves of a gated tile, and `group` from the start of the stage.
  TGEMM_DEVICE Element at(int column, int group) const {
    const auto* const values = reinterpret_cast<const Element*>(shared_memory + offset_);
    if constexpr (kMajor == Major::mn) return values[group * kSpec.tile.n + column];
    else return values[column * kWindow + (kStageGroups == kWindow ? 0 : first_group_ % kWindow) + group];
  }

  // Four groups of a byte each, from a multiple of four on.
  TGEMM_DEVICE Vector<Element, 4> four_at(int column, int group) const {
    if constexpr (kMajor == Major::mn)
      return {{at(column, group), at(column, group + 1), at(column, group + 2), at(column, group + 3)}};
    else return *reinterpret_cast<const Vector<Element, 4>*>(shared_memory + offset_ + column * kWindowBytes + group);
  }

  // Where the groups start of each strip that one of kThreads fills.
  template <int kThreads>
  struct Strips {
    const Element* at[ceil_div(kStrips, kThreads)];

    TGEMM_DEVICE static Strips of(const GemmParams& params, const View& view, const OutCoord& tile, int thread) {
      Strips strips;
      for_each_strip<kThreads, kStrips>(
          thread, [&](uint32_t i, uint32_t in_tile) { strips.at[i] = strip_of(params, view, tile, in_tile); });
      return strips;
    }
  };

  // Only for a source that is copyable.
  template <int kThreads>
  TGEMM_DEVICE void copy(const GemmParams& params, const View& view, const Strips<kThreads>& strips, int thread) const {
    for_each_strip<kThreads, kStrips>(thread, [&](uint32_t i, uint32_t in_tile) {
      if constexpr (kMajor == Major::mn) copy_rows<true>(params, view, strips.at[i], in_tile);
      else copy_window(strips.at[i], in_tile, params.k);
    });
  }

  template <int kThreads>
  TGEMM_DEVICE void prefetch(const GemmParams& params, const View& view, const Strips<kThreads>& strips,
                             int thread) const {
    const int64_t first = kMajor == Major::mn ? offset_of(params, view, first_group_) : first_in_window();
    for_each_strip<kThreads, kStrips>(
        thread, [&](uint32_t i, uint32_t /*in_tile*/) { ptx::prefetch_to_l2(strips.at[i] + first); });
  }

  // For any source. Groups past the edge are finite, so that the zeros of a there cancel them.
  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const GroupSource& source, const OutCoord& tile, int thread) const {
    const View& view = source.view;
    if constexpr (kMajor == Major::mn) {
      for_each_strip<kThreads, 1>(thread, [&](uint32_t /*i*/, uint32_t in_tile) {
        copy_rows<kAsync>(params, view, strip_of(params, view, tile, in_tile), in_tile);
      });
    } else {
      if constexpr (kAsync) {
        if (source.copyable) {
          return for_each_strip<kThreads, 4>(thread, [&](uint32_t /*i*/, uint32_t in_tile) {
            copy_window(strip_of(params, view, tile, in_tile), in_tile, params.k);
          });
        }
      }
      for_each_strip<kThreads, (kWindow <= 4 && kThreads == kWarpThreads ? 2 : 1)>(
          thread, [&](uint32_t /*i*/, uint32_t in_tile) {
            gather_window(params, view, strip_of(params, view, tile, in_tile), in_tile);
          });
    }
  }

 private:
  static constexpr uint32_t kGroup = kSpec.b.group;
  static constexpr uint32_t kStageGroups = ceil_div(kSpec.tile.k, kGroup);
  static constexpr uint32_t kWindowBytes = kSpec.window_bytes(kType);
  static constexpr uint32_t kWindow = kWindowBytes / sizeof(Element);
  static constexpr uint32_t kCopyBytes = min<uint32_t>(kWindowBytes, kVectorBytes);
  static constexpr uint32_t kPrefetchWindows = 4;

  TGEMM_DEVICE uint32_t first_in_window() const { return first_group_ / kWindow * kWindow; }

  template <int kThreads, int kAtOnce, class Visit>
  TGEMM_DEVICE static void for_each_strip(int thread, Visit visit) {
#pragma unroll kAtOnce
    for (uint32_t i = 0; i < ceil_div(kStrips, kThreads); ++i) {
      const uint32_t strip = i * kThreads + thread;
      if (kStrips % kThreads == 0 || strip < kStrips) visit(i, strip * kStrip);
    }
  }

  // Strips past the edge repeat the last, and so do groups.
  TGEMM_DEVICE static const Element* strip_of(const GemmParams& params, const View& view, const OutCoord& tile,
                                              uint32_t in_tile) {
    constexpr uint32_t kOutColumns = kSpec.out_columns();
    const uint32_t n = params.epilogue.n;
    constexpr Halving kHalving = kSpec.epilogue.halving();
    const uint32_t column =
        product_column(kHalving, min(tile.column + in_tile % kOutColumns, n - kStrip), in_tile / kOutColumns, n);
    return Coord{tile.batch, 0, params.scale_b_columns.divide(column).quotient}.in<const Element>(view) +
           to_half(kHalving, in_tile / kOutColumns, view);
  }

  TGEMM_DEVICE static int64_t offset_of(const GemmParams& params, const View& view, uint32_t group) {
    return params.group_repeats.divide(min(group, ceil_div(params.k, kGroup) - 1)).quotient * view.row_stride;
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

  TGEMM_DEVICE void gather_window(const GemmParams& params, const View& view, const Element* column,
                                  uint32_t in_tile) const {
    constexpr uint32_t kAtOnce = min(kWindow, 8U);
    const uint32_t first = first_in_window();
    auto* const window = reinterpret_cast<Element*>(shared_memory + offset_ + in_tile * kWindowBytes);
#pragma unroll 1
    for (uint32_t done = 0; done < kWindow; done += kAtOnce) {
      Element values[kAtOnce];
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) values[i] = column[offset_of(params, view, first + done + i)];
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) window[done + i] = values[i];
    }
    // These loads hold up their warp, so later ones should not have to go to device memory.
    ptx::prefetch_to_l2(column + offset_of(params, view, first + kPrefetchWindows * kWindow));
  }

  template <bool kAsync>
  TGEMM_DEVICE void copy_rows(const GemmParams& params, const View& view, const Element* strip,
                              uint32_t in_tile) const {
#pragma unroll 2
    for (uint32_t group = 0; group < kStageGroups; ++group) {
      const Element* const source = strip + offset_of(params, view, first_group_ + group);
      const uint32_t target = offset_ + (group * kSpec.tile.n + in_tile) * sizeof(Element);
      if constexpr (kAsync) ptx::copy_async<kVectorBytes>(shared_address(shared_memory) + target, source, true);
      else *reinterpret_cast<Bytes16*>(shared_memory + target) = *reinterpret_cast<const Bytes16*>(source);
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
  using Scales = GroupValues<kSpec, kScale == Type::none ? Type::u8 : kScale, kSpec.b.scale_major>;
  using Zeros = GroupValues<kSpec, kZero == Type::none ? Type::u8 : kZero, kSpec.b.zero_major>;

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
  TGEMM_DEVICE static bool copyable(const GemmParams& params) {
    return (kScale == Type::none || params.group_scales.copyable) &&
           (kZero == Type::none || params.group_zeros.copyable);
  }

  TGEMM_DEVICE Scales scales() const { return {offset_, first_k_}; }
  TGEMM_DEVICE Zeros zeros() const { return {offset_ + kScaleBytes, first_k_}; }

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
  using Scales = typename GroupTable<kSpec>::Scales::template Strips<kThreads>;
  using Zeros = typename GroupTable<kSpec>::Zeros::template Strips<kThreads>;
  static constexpr bool kScaled = kSpec.b.scale != Type::none;
  static constexpr bool kHasZeros = kSpec.b.zero != Type::none;

 public:
  static constexpr int kAddresses = ((kScaled ? sizeof(Scales) : 0) + (kHasZeros ? sizeof(Zeros) : 0)) / sizeof(void*);

  TGEMM_DEVICE GroupCopier(const GemmParams& params, const OutCoord& tile, int thread)
      : params_(params), thread_(thread) {
    if constexpr (kScaled) scales_ = Scales::of(params, params.group_scales.view, tile, thread);
    if constexpr (kHasZeros) zeros_ = Zeros::of(params, params.group_zeros.view, tile, thread);
  }

  TGEMM_DEVICE void prefetch(const GroupTable<kSpec>& table) const {
    if constexpr (kScaled) table.scales().prefetch(params_, params_.group_scales.view, scales_, thread_);
    if constexpr (kHasZeros) table.zeros().prefetch(params_, params_.group_zeros.view, zeros_, thread_);
  }

  TGEMM_DEVICE void copy_to(const GroupTable<kSpec>& table) const {
    if constexpr (kScaled) table.scales().copy(params_, params_.group_scales.view, scales_, thread_);
    if constexpr (kHasZeros) table.zeros().copy(params_, params_.group_zeros.view, zeros_, thread_);
  }

 private:
  const GemmParams& params_;
  Scales scales_;
  Zeros zeros_;
  int thread_;
};

}  // namespace tgemm
