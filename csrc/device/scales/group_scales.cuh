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

  // Columns past the edge repeat the last. Groups past it are finite, so that the zeros of a there cancel them.
  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const GroupSource& source, const OutCoord& tile, int thread) const {
    constexpr uint32_t kColumns = kSpec.tile.n;
    constexpr uint32_t kOutColumns = kSpec.out_columns();
    const uint32_t n = params.epilogue.n;
    const uint32_t first = first_group_ / kWindow * kWindow;
    const uint32_t groups = ceil_div(params.k, kGroup);
    const auto for_each_column = [&]<int kAtOnce>(auto visit) {
#pragma unroll kAtOnce
      for (uint32_t i = 0; i < ceil_div(kColumns, kThreads); ++i) {
        const uint32_t in_tile = i * kThreads + thread;
        if (kColumns % kThreads != 0 && in_tile >= kColumns) break;
        const uint32_t column = min(tile.column + in_tile % kOutColumns, n - 1) + in_tile / kOutColumns * n;
        const Coord coord{tile.batch, 0, params.scale_b_columns.divide(column).quotient};
        visit(coord.in<const Element>(source.view), shared_memory + offset_ + in_tile * kWindowBytes);
      }
    };
    if (kAsync && source.in_windows) {
      const uint32_t bytes = min(groups - first, kWindow) * sizeof(Element);
      for_each_column.template operator()<4>([&](const Element* column, uint8_t* window) {
#pragma unroll
        for (uint32_t byte = 0; byte < kWindowBytes; byte += kCopyBytes) {
          if constexpr (kAsync) {
            ptx::copy_async_prefix<kCopyBytes>(shared_address(window + byte), column + first + byte / sizeof(Element),
                                               min(bytes - min(bytes, byte), kCopyBytes));
          }
        }
      });
    } else {
      const auto offset_of = [&](uint32_t group) {
        return params.group_repeats.divide(min(group, groups - 1)).quotient * source.view.row_stride;
      };
      for_each_column.template operator()<(kWindow <= 4 ? 2 : 1)>([&](const Element* column, uint8_t* window) {
        constexpr uint32_t kAtOnce = min(kWindow, 8U);
#pragma unroll 1
        for (uint32_t done = 0; done < kWindow; done += kAtOnce) {
          Element values[kAtOnce];
#pragma unroll
          for (uint32_t i = 0; i < kAtOnce; ++i) values[i] = column[offset_of(first + done + i)];
#pragma unroll
          for (uint32_t i = 0; i < kAtOnce; ++i) reinterpret_cast<Element*>(window)[done + i] = values[i];
        }
        // These loads hold up their warp, so later ones should not have to go to device memory.
        ptx::prefetch_to_l2(column + offset_of(first + kPrefetchWindows * kWindow));
      });
    }
  }

 private:
  using Element = Bits<kType>;
  static constexpr uint32_t kGroup = kSpec.b.group;
  static constexpr uint32_t kStageGroups = ceil_div(kSpec.tile.k, kGroup);
  static constexpr uint32_t kWindowBytes = kSpec.window_bytes(kType);
  static constexpr uint32_t kWindow = kWindowBytes / sizeof(Element);
  static constexpr uint32_t kCopyBytes = min<uint32_t>(kWindowBytes, kVectorBytes);
  static constexpr uint32_t kPrefetchWindows = 4;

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
    else return GroupWindows<kSpec, kScale>(offset_, first_k_).at(column, group);
  }

  TGEMM_DEVICE uint32_t zero_bits(int column, int group) const {
    if constexpr (kZero == Type::none) return 0;
    else return GroupWindows<kSpec, kZero>(offset_ + kScaleBytes, first_k_).at(column, group);
  }

  TGEMM_DEVICE float scale(int column, int group) const {
    if constexpr (kScale == Type::none) return 1;
    else return decode<kScale, float>(scale_bits(column, group));
  }

  template <int kThreads, bool kAsync>
  TGEMM_DEVICE void fill(const GemmParams& params, const OutCoord& tile, int thread) const {
    if constexpr (kScale != Type::none) {
      GroupWindows<kSpec, kScale>(offset_, first_k_)
          .template fill<kThreads, kAsync>(params, params.group_scales, tile, thread);
    }
    if constexpr (kZero != Type::none) {
      GroupWindows<kSpec, kZero>(offset_ + kScaleBytes, first_k_)
          .template fill<kThreads, kAsync>(params, params.group_zeros, tile, thread);
    }
  }

  // Otherwise `fill` also makes plain stores.
  TGEMM_DEVICE static bool fills_asynchronously(const GemmParams& params) {
    return (kScale == Type::none || params.group_scales.in_windows) &&
           (kZero == Type::none || params.group_zeros.in_windows);
  }

 private:
  static constexpr int kBlockScaleBytes = kSpec.block_scale_bytes();
  static constexpr int kScaleBytes = kSpec.tile.n * kSpec.window_bytes(kScale);

  int offset_;
  uint32_t first_k_;
};

}  // namespace tgemm
