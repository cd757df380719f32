// The work list of a grouped product. Units are numbered through the groups, and in a group as in a dense product.
#pragma once

#include "device/epilogue/broadcasts.cuh"
#include "device/ptx/barrier.cuh"
#include "device/scheduler/schedulers.cuh"

namespace tgemm {

struct alignas(kVectorBytes) GroupTile {
  static constexpr uint32_t kEnd = ~0U;  // as a matrix: there is no more work

  uint32_t matrix;
  uint32_t row;
  uint32_t column;
  uint32_t row_end;

  template <GemmSpec kSpec>
  TGEMM_DEVICE WorkTile work(const GemmParams& params) const {
    WorkTile work{matrix, row, column, row_end, 0, params.schedule.k_tiles, 0, 1, 0};
    if constexpr (kSpec.combines) {
      // A token's pairs are the splits of its tile. One without an expert has nothing to multiply, but must arrive.
      constexpr uint32_t kColumns = kSpec.out_columns();
      work.splits = params.combine.top_k.value;
      work.split_tile = params.combine.top_k.divide(row).quotient * params.schedule.columns + column / kColumns;
      if (matrix == params.groups.matrices) work.matrix = work.k_tiles = 0;
    }
    return work;
  }
};

// A whole warp looks at 32 groups at a time, a lane at each, and only ever moves forward.
template <GemmSpec kSpec>
class GroupWindow {
 public:
  // After the previous kernel, which may have written the groups.
  TGEMM_DEVICE explicit GroupWindow(const GemmParams& params) : params_(params), ahead_(read(lane_index())) {
    const Groups& groups = params.groups;
    for (uint32_t i = blockIdx.x * kWarpThreads + lane_index(); i < groups.clear_count; i += gridDim.x * kWarpThreads)
      groups.to_clear[i] = 0;
  }

  // The rows past the last end are one more group, whose matrix is `groups.matrices`.
  TGEMM_DEVICE GroupTile locate(uint32_t unit) {
    while (unit >= of_lane(units_end_, kWarpThreads - 1)) {
      if (next_group_ > params_.groups.count) return {GroupTile::kEnd, 0, 0, 0};
      move_on();
    }
    const int lane = __popc(__ballot_sync(~0U, units_end_ <= unit));
    const Schedule& schedule = params_.schedule;
    const uint32_t rows = of_lane(rows_, lane);
    const uint32_t row_end = of_lane(row_end_, lane);
    const uint32_t tiles_down = ceil_div(rows, kShape.rows);
    const uint32_t in_group = unit - (of_lane(units_end_, lane) - tiles_down * schedule.columns);

    const auto [raster_group, in_raster_group] = schedule.per_raster_group.divide(in_group);
    const uint32_t above = raster_group * schedule.raster_rows.value;
    const uint32_t height = min(schedule.raster_rows.value, tiles_down - above);
    const uint32_t across = in_raster_group / height;
    const uint32_t down = above + in_raster_group - across * height;

    // A group's tiles share its rows evenly, so that none has to pass over the weight for just a few.
    const uint32_t tile_rows = round_up(ceil_div(rows, tiles_down), kRowStep);
    const uint32_t row = row_end - rows + down * tile_rows;
    return {of_lane(matrix_, lane), row, across * kShape.columns, min(row + tile_rows, row_end)};
  }

  TGEMM_DEVICE bool is_rest(const GroupTile& tile) const {
    return !kSpec.combines && tile.matrix == params_.groups.matrices;
  }

  template <int kThreads>
  TGEMM_DEVICE void write_zeros(const GroupTile& tile, uint32_t thread) const {
    const EpilogueParams& epilogue = params_.epilogue;
    const uint32_t end = min(tile.column + kShape.columns, epilogue.n);
#pragma unroll 1
    for (uint32_t row = tile.row; row < tile.row_end; ++row) {
#pragma unroll 1
      for (uint32_t column = tile.column + thread; column < end; column += kThreads) {
        const OutCoord coord{{{}, row, column}, tile.row_end};
        *coord.in<Bits<kSpec.epilogue.out>>(epilogue.views[kOut]) = 0;
        if (kSpec.epilogue.quantize && column % kScaleBlock == 0)
          *coord.scale_block().in<float>(epilogue.views[kOutScale]) = 1;
      }
    }
  }

 private:
  static constexpr TileShape kShape = kSpec.out_shape();
  static constexpr uint32_t kRowStep = kSpec.row_step;

  TGEMM_DEVICE static uint32_t of_lane(uint32_t value, int lane) { return __shfl_sync(~0U, value, lane); }

  // An end that lies among the rows, or a matrix that is at most one past the last.
  TGEMM_DEVICE uint32_t read(uint32_t group) const {
    const Groups& groups = params_.groups;
    const uint32_t rows = params_.schedule.rows;
    if (group >= groups.count) return groups.zeroes_rest ? rows : 0;
    const int64_t index = groups.indices[group];
    if (groups.by_row) return static_cast<uint32_t>(min<uint64_t>(index, groups.matrices));
    return static_cast<uint32_t>(min<int64_t>(max<int64_t>(index, 0), rows));
  }

  TGEMM_DEVICE void move_on() {
    const Groups& groups = params_.groups;
    const uint32_t group = next_group_ + lane_index();
    const uint32_t index = ahead_;
    next_group_ += kWarpThreads;
    ahead_ = read(group + kWarpThreads);
    if (groups.by_row) {
      matrix_ = index;
      row_end_ = group + 1;
      rows_ = group < groups.count && (kSpec.combines || index < groups.matrices) ? 1 : 0;
    } else {
      const uint32_t start = of_lane(row_end_, kWarpThreads - 1);
      matrix_ = group;
      row_end_ = inclusive_scan(max(index, start), [](uint32_t a, uint32_t b) { return max(a, b); });
      const uint32_t before = __shfl_up_sync(~0U, row_end_, 1);
      rows_ = row_end_ - (lane_index() == 0 ? start : before);
    }
    const uint32_t earlier = of_lane(units_end_, kWarpThreads - 1);
    units_end_ = earlier + inclusive_scan(ceil_div(rows_, kShape.rows) * params_.schedule.columns,
                                          [](uint32_t a, uint32_t b) { return a + b; });
  }

  const GemmParams& params_;
  uint32_t next_group_ = 0;
  uint32_t ahead_;  // this lane's index in the next window
  uint32_t matrix_ = 0;
  uint32_t rows_ = 0;
  uint32_t row_end_ = 0;
  uint32_t units_end_ = 0;
};

// The grid has a CTA for as many units as the rows could make. Those that are left over find no work.
template <GemmSpec kSpec>
class GroupTileScheduler {
 public:
  TGEMM_DEVICE explicit GroupTileScheduler(const GemmParams& params) : params_(params) {
    ptx::wait_for_previous_kernel();
    GroupWindow<kSpec> window(params);
    tile_ = window.locate(blockIdx.x);
    if (!window.is_rest(tile_)) return;
    window.template write_zeros<kSpec.tile.threads()>(tile_, threadIdx.x);
    ++*this;
  }

  TGEMM_DEVICE GroupTileScheduler begin() const { return *this; }
  TGEMM_DEVICE static EndOfWork end() { return {}; }
  TGEMM_DEVICE bool operator!=(EndOfWork /*end*/) const { return tile_.matrix != GroupTile::kEnd; }
  TGEMM_DEVICE void operator++() { tile_.matrix = GroupTile::kEnd; }
  TGEMM_DEVICE WorkTile operator*() const { return tile_.work<kSpec>(params_); }

 private:
  const GemmParams& params_;
  GroupTile tile_;
};

}  // namespace tgemm
