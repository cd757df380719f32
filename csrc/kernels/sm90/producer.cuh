// The producers' side of the pipeline: operand tiles by TMA, and their scales by cp.async.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/ptx/memory.cuh"
#include "device/ptx/tma.cuh"
#include "device/ptx/warpgroup.cuh"
#include "kernels/sm90/grouped/work_queue.cuh"

namespace tgemm {

// Keeps device memory busy while barriers are set up and tensor maps are fetched. L2 is coherent, so this need not
// wait for the kernel before, and is shared, so a CTA need not ask for its own tiles.
template <GemmSpec kSpec>
TGEMM_DEVICE void prefetch_operands(const Sm90Params& params) {
  // Warps 2 and 3, and 6 and 7, have no other work yet.
  constexpr uint32_t kThreads = kWarpgroupThreads / 2;
  const uint32_t warpgroup = threadIdx.x / kWarpgroupThreads;
  const uint32_t thread = threadIdx.x % kWarpgroupThreads - kThreads;
  if (warpgroup >= 2 || thread >= kThreads) return;
  const L2Prefetch& prefetch = params.prefetches[warpgroup];
  const Schedule& schedule = params.gemm.schedule;
  const uint32_t ctas = kSpec.is_joined() ? schedule.clusters * schedule.cluster_ctas.value : gridDim.x;
#pragma unroll 1
  for (uint32_t i = own_cta<kSpec>(schedule) * kThreads + thread; i < prefetch.lines; i += ctas * kThreads) {
    const auto [runs, line] = prefetch.run_lines.divide(i);
    const auto [plane, run] = prefetch.plane_runs.divide(runs);
    ptx::prefetch_to_l2(prefetch.data + plane * prefetch.plane_stride + run * prefetch.run_stride + line * kCacheLine);
  }
}

// The CTAs of a cluster that need the same tile of an operand. They take turns, a stage each, to load it for all.
struct Multicast {
  uint32_t count;
  uint32_t own_turn;
  uint32_t ranks;  // a bit for each
};

// Brings the tiles of one operand, kRows of M or N by kTileK, into pipeline stages. A tile of a gated weight
// has two halves, from the gate and the up columns, so that one thread ends up with both accumulators of an output.
//
// TMA fills rows past the edge with zeros, but the whole GPU manages only about six such rows a nanosecond. So they
// are not loaded: wgmma multiplies whatever the stage holds there, and the epilogue drops those results.
// A group's rows end anywhere, so they come in boxes of kRowStep, the last of which may reach into the next group.
template <OperandSpec kOperand, int kRows, int kTileK, Halving kHalving, int kRowStep = 0>
class OperandLoader {
 public:
  TGEMM_DEVICE OperandLoader(const OperandMaps* maps, const OperandParams& params, const Multicast& multicast)
      : maps_(maps), params_(params), multicast_(multicast), policy_(ptx::l2_policy(params.streamed)) {}

  // Returns how many bytes each stage of this tile brings.
  TGEMM_DEVICE uint32_t aim(const BatchIndex& batch, uint32_t first_row, uint32_t row_end) {
#pragma unroll
    for (int i = 0; i < kBatchDims; ++i) batch_.at[i] = batch.at[i] & params_.batch_mask.at[i];
    first_row_ = first_row;
    rows_ = min(params_.tile_rows, row_end - min(first_row_, row_end));
#pragma unroll
    for (uint32_t i = 0; i < kTensors; ++i)
      map_[i] = kHasEdge && rows_ < params_.tile_rows ? &maps_[i].edge : &maps_[i].whole;
    return kHalves * (kHasEdge ? rows_ : round_up(rows_, kBoxRows)) * kRowBytes;
  }

  // `index` counts stages along K.
  TGEMM_DEVICE void load(uint32_t target, uint32_t index, uint32_t barrier) {
    if (multicast_.count == 1) {
      for_each_box(index, [&](uint32_t offset, const TensorMap& map, const ptx::Box& box) {
        ptx::tma_load(target + offset, map, box, barrier, policy_);
      });
      return;
    }
    if (turn_ == multicast_.own_turn) {
      for_each_box(index, [&](uint32_t offset, const TensorMap& map, const ptx::Box& box) {
        ptx::tma_multicast(target + offset, map, box, barrier, multicast_.ranks, policy_);
      });
    }
    if (++turn_ == multicast_.count) turn_ = 0;
  }

 private:
  static constexpr Major kMajor = kOperand.major;
  static constexpr uint32_t kRowBytes = kOperand.bytes(kTileK);
  static constexpr uint32_t kBoxBytes = box_bytes(kRowBytes);
  static constexpr uint32_t kUnitBytes = bytes_of(kOperand.type);
  static constexpr bool kHasEdge = kMajor == Major::k && kRowStep == 0;
  static constexpr uint32_t kHalves = kHalving == Halving::none ? 1 : 2;
  static constexpr uint32_t kTensors = kHalving == Halving::apart ? 2 : 1;
  static constexpr uint32_t kHalfRows = kRows / kHalves;
  static constexpr uint32_t kBoxRows = kHasEdge             ? kHalfRows
                                       : kMajor == Major::k ? kRowStep
                                                            : mn_major_box(kOperand.type);

  template <class Visit>
  TGEMM_DEVICE void for_each_box(uint32_t index, Visit visit) const {
#pragma unroll
    for (uint32_t byte = 0; byte < kRowBytes; byte += kBoxBytes) {
      const uint32_t k = index * (kRowBytes / kUnitBytes) + byte / kUnitBytes;
#pragma unroll
      for (uint32_t in_tile = 0; in_tile < kRows; in_tile += kBoxRows) {
        const uint32_t in_half = in_tile % kHalfRows;
        const uint32_t row = product_column(kHalving, first_row_ + in_half, in_tile / kHalfRows, params_.rows);
        if (in_half >= rows_) continue;
        visit(byte * kRows + in_tile * kBoxBytes, *map_[in_tile / kHalfRows % kTensors],
              kMajor == Major::k ? ptx::Box{k, row, batch_} : ptx::Box{row, k, batch_});
      }
    }
  }

  const OperandMaps* maps_;
  const OperandParams& params_;
  Multicast multicast_;
  uint64_t policy_;
  uint32_t turn_ = 0;
  const TensorMap* map_[kTensors]{};
  BatchIndex batch_{};
  uint32_t first_row_ = 0;
  uint32_t rows_ = 0;  // of each half that lie inside the operand
};

template <GemmSpec kSpec, bool kIsB>
TGEMM_DEVICE auto loader_of(const Sm90Params& params) {
  const ClusterShape cluster = params.gemm.schedule.cluster;
  const CtaRank rank = rank_of(params.gemm.schedule, own_cta<kSpec>(params.gemm.schedule));
  const Multicast in_row{cluster.n, rank.column, params.cluster_row_mask << rank.row};
  const Multicast in_column{cluster.m, rank.row, ((1U << cluster.m) - 1) << rank.column * cluster.m};
  using ALoader = OperandLoader<kSpec.a, kSpec.tile.m, kSpec.tile.k, Halving::none, kSpec.grouped ? kSpec.row_step : 0>;
  using BLoader = OperandLoader<kSpec.b, kSpec.tile.n, kSpec.tile.k, kSpec.epilogue.halving()>;
  if constexpr (kIsB) return BLoader(params.b_maps, params.b, in_column);
  else return ALoader(&params.a_maps, params.a, in_row);
}

// Loads one operand, mostly in one lane. Each operand has a warp, as a narrow tile is bound by the time between loads.
template <GemmSpec kSpec, bool kIsB>
TGEMM_DEVICE void produce(const Sm90Params& params) {
  auto loader = loader_of<kSpec, kIsB>(params);
  Pipeline<kSpec> pipeline;
  PersistentScheduler<kSpec> scheduler(params.gemm.schedule);
  WorkTile work{};
  uint32_t bytes = 0;
  const auto aim = [&] {
    work = *scheduler;
    bytes = loader.aim(params.gemm.epilogue.batch.index(work.matrix), kIsB ? work.column : work.row,
                       (kIsB ? params.b : params.a).rows);
  };
  // Every CTA has work. Finding it takes as long as the CTA's set-up, so the two overlap.
  aim();
  join_cta<kSpec>(params);
  if (!ptx::elect_lane()) return;
  if (!kIsB || !params.gemm.weight_is_settled) ptx::wait_for_previous_kernel();
  while (true) {
    const StageRange stages = stages_of<kSpec>(params.gemm, work);
#pragma unroll 1
    for (uint32_t stage = stages.first; stage < stages.end; ++stage) {
      const uint32_t barrier = pipeline.acquire();
      ptx::mbarrier_expect_bytes(barrier, bytes);
      loader.load(kIsB ? pipeline.b_tile() : pipeline.a_tile(), stage, barrier);
      pipeline.advance();
    }
    ++scheduler;
    if (!(scheduler != scheduler.end())) return;
    aim();
  }
}

// One warp adds the scales and zero points to each stage. With block scales, a stage is one block of K.
template <GemmSpec kSpec>
TGEMM_DEVICE void load_scales(const Sm90Params& sm90) {
  const GemmParams& params = sm90.gemm;
  using Copier = GroupCopier<kSpec, kWarpThreads>;
  constexpr bool kHasRegisters = Copier::kAddresses <= (producer_registers(kSpec) - 24) / 4;
  const bool by_copier = kHasRegisters && GroupTable<kSpec>::copyable(params);
  Pipeline<kSpec> pipeline;
  bool joined = false;
  const auto join = [&] {
    join_cta<kSpec>(sm90);
    const bool is_settled = kSpec.grouped ? params.groups.settled : params.weight_is_settled;
    if (kSpec.block_scales.a || !is_settled) ptx::wait_for_previous_kernel();
    joined = true;
  };
  if constexpr (!kSpec.b.has_groups() || kSpec.grouped) join();
  for (const WorkTile work : scheduler_of<kSpec>(params)) {
    const OutCoord tile = origin_of(params.epilogue, work);
    const StageRange stages = stages_of<kSpec>(params, work);
    ScaleSource<kSpec, kWarpThreads> blocks(params, tile, stages.first, lane_index());
    const Copier groups(params, tile, lane_index());
    // Like the operands, the first groups' scales are on their way to L2 while the CTA is set up.
    if (!joined) {
      if (by_copier) groups.prefetch(pipeline.groups(stages.first));
      join();
    }
    const auto for_each_stage = [&](auto add_groups) {
#pragma unroll 1
      for (uint32_t stage = stages.first; stage < stages.end; ++stage) {
        const uint32_t barrier = pipeline.acquire();
        blocks.template copy_to<true>(pipeline.scales());
        add_groups(pipeline.groups(stage), barrier);
        blocks.next_block();
        pipeline.advance();
      }
    };
    if (by_copier) {
      for_each_stage([&](const GroupTable<kSpec>& table, uint32_t barrier) {
        groups.copy_to(table);
        ptx::mbarrier_arrive_after_copies(barrier);
      });
    } else {
      for_each_stage([&](const GroupTable<kSpec>& table, uint32_t barrier) {
        table.template fill<kWarpThreads, true>(params, tile, lane_index());
        ptx::mbarrier_arrive_after_copies_and_stores(barrier);
      });
    }
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace tgemm
