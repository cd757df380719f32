// The producers of a grouped product. b's warp finds the work. TMA cannot gather, so rows of a that lie anywhere come
// by cp.async, and b's warp helps with them where there are many.
#pragma once

#include "kernels/sm90/producer.cuh"

namespace tgemm {

// One warp's share of a tile's rows, which it leaves as TMA's 128-byte swizzle would. Eight lanes copy a row's line,
// and each lane takes four neighbouring rows of every 16.
template <GemmSpec kSpec>
class RowGatherer {
 public:
  TGEMM_DEVICE RowGatherer(const Sm90Params& params, int warp) : params_(params), first_row_(warp * kWarpRows) {}

  TGEMM_DEVICE void aim(const WorkTile& work) {
    rows_ = work.row_end - work.row;
    __syncwarp();
#pragma unroll
    for (uint32_t i = 0; i < ceil_div(kTileRows, 2 * kStride); ++i) {
      const uint32_t row = first_row_ + (2 * i + lane_index() / kWarpRows) * kStride + lane_index() % kWarpRows;
      const uint32_t source = row < rows_ ? params_.gemm.epilogue.a_rows.source(work.row + row) : RowMap::kNone;
      if (row < kTileRows) starts()[row] = source == RowMap::kNone ? source : source * params_.gathered.pitch;
    }
    __syncwarp();
  }

  // `index` counts stages along K. A lone warp issues an instruction every few cycles, so a copy may take only three.
  TGEMM_DEVICE void copy(uint32_t target, uint32_t index) const {
    const uint32_t own_row = first_row_ + lane_index() / kLineVectors * kLaneRows;
    const uint32_t vector = lane_index() % kLineVectors;
    const uint32_t along_k = index * kBoxes * kLineVectors + vector;
    const Bytes16* const first = static_cast<const Bytes16*>(params_.gathered.data) + along_k;
    const uint32_t line = target + own_row * kSwizzleBytes + (vector ^ own_row % kLineVectors) * kVectorBytes;
    const auto* const own_starts = reinterpret_cast<const Bytes16*>(starts() + own_row);
    if (own_row >= kTileRows) return;
    Bytes16 next = *own_starts;
#pragma unroll
    for (uint32_t above = 0; above < kTileRows; above += kStride) {
      if (first_row_ + above >= rows_) break;
      const Bytes16 starts = next;
      if (above + kStride < kTileRows) next = own_starts[(above + kStride) / kLaneRows];
#pragma unroll
      for (uint32_t i = 0; i < kLaneRows * kBoxes; ++i) {
        const uint32_t down = i / kBoxes;
        const uint32_t box = i % kBoxes;
        const bool exists = starts.at[down] != RowMap::kNone && along_k + box * kLineVectors < params_.gathered.length;
        ptx::copy_async<kVectorBytes>((line ^ down * kVectorBytes) + (box * kTileRows + above + down) * kSwizzleBytes,
                                      first + starts.at[down] + box * kLineVectors, exists);
      }
    }
  }

 private:
  static constexpr uint32_t kTileRows = kSpec.tile.m;
  static constexpr uint32_t kBoxes = kSpec.a.bytes(kSpec.tile.k) / kSwizzleBytes;
  static constexpr uint32_t kLineVectors = kSwizzleBytes / kVectorBytes;
  static constexpr uint32_t kLaneRows = 4;
  static constexpr uint32_t kWarpRows = kLaneRows * kWarpThreads / kLineVectors;
  static constexpr uint32_t kStride = kWarpRows * gathering_warps(kSpec);

  static_assert(kTileRows < kStride || kTileRows % kStride == 0);

  // The vector of a at which each row of the tile starts.
  TGEMM_DEVICE static uint32_t* starts() {
    constexpr int kOffset = Sm90Memory(kSpec).sources;
    return reinterpret_cast<uint32_t*>(shared_memory + kOffset);
  }

  const Sm90Params& params_;
  uint32_t first_row_;
  uint32_t rows_ = 0;
};

template <GemmSpec kSpec, bool kIsB>
TGEMM_DEVICE void produce_groups(const Sm90Params& params) {
  constexpr bool kByTma = kIsB || !kSpec.a.gathered;
  constexpr bool kGathers = int{kIsB} < gathering_warps(kSpec);
  auto loader = loader_of<kSpec, kIsB>(params);
  Pipeline<kSpec> pipeline;
  join_cta<kSpec>(params);
  if (!kIsB || kGathers || !params.gemm.groups.settled) ptx::wait_for_previous_kernel();
  const auto run = [&](auto aim_gatherer, auto gather) {
    for (const WorkTile work : Select<kIsB, WorkFinder<kSpec>, WorkQueue<kSpec>>(params.gemm)) {
      const uint32_t bytes =
          kIsB ? loader.aim({{work.matrix, 0, 0}}, work.column, params.b.rows) : loader.aim({}, work.row, work.row_end);
      aim_gatherer(work);
      const uint32_t stages = stages_of<kSpec>(params.gemm, work).end;
#pragma unroll 1
      for (uint32_t stage = 0; stage < stages; ++stage) {
        const uint32_t barrier = pipeline.acquire();
        if (kByTma && ptx::elect_lane()) {
          ptx::mbarrier_expect_bytes(barrier, bytes);
          loader.load(kIsB ? pipeline.b_tile() : pipeline.a_tile(), stage, barrier);
        }
        gather(stage, barrier);
        pipeline.advance();
      }
    }
  };
  if constexpr (kGathers) {
    RowGatherer<kSpec> gatherer(params, int{kIsB});
    run([&](const WorkTile& work) { gatherer.aim(work); },
        [&](uint32_t stage, uint32_t barrier) {
          gatherer.copy(pipeline.a_tile(), stage);
          ptx::mbarrier_arrive_after_copies(barrier);
        });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  } else {
    run([](const WorkTile& /*work*/) {}, [](uint32_t /*stage*/, uint32_t /*barrier*/) {});
  }
}

}  // namespace tgemm
