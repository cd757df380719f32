#include <cmath>
#include <limits>
#include <span>
#include <stdexcept>
#include <vector>

#include "plan/plan.h"
#include "plan/time_model.h"

namespace tgemm {
namespace {

// Each entry is a kernel to compile, and one more for each split mode that it is marked for.
struct MenuEntry {
  Tile tile;
  bool splits_in_cluster = false;
  bool splits_in_batches = false;
};

constexpr MenuEntry kMenu[] = {
    {{64, 16, 1, 1}},
    {{64, 32, 1, 1}},
    {{64, 48, 1, 1}},
    {{64, 64, 1, 1}, true, true},
    {{64, 96, 1, 1}},
    {{64, 80, 1, 1}},
    {{64, 160, 1, 1}},
    {{64, 192, 1, 1}},
    {{128, 80, 2, 1}},
    {{128, 112, 2, 1}},
    {{128, 144, 2, 1}},
    {{256, 64, 2, 1}},
    {{192, 96, 3, 1}},
    {{64, 112, 1, 1}},
    {{64, 128, 1, 1}, true, true},
    {{64, 224, 1, 1}},
    {{64, 256, 1, 1}},
    {{128, 32, 2, 1}},
    {{128, 48, 2, 1}},
    {{128, 64, 2, 1}},
    {{128, 96, 2, 1}},
    {{128, 128, 2, 1}, true, true},
    {{128, 160, 2, 1}},
    {{128, 192, 2, 1}},
    {{128, 224, 2, 1}},
    {{128, 256, 2, 1}, true, true},
    {{192, 128, 3, 1}},
    {{192, 192, 3, 1}},
    {{256, 128, 2, 1}},
    {{256, 160, 2, 1}},
    {{256, 192, 2, 1}},
    {{64, 128, 1, 2}},
    {{64, 256, 1, 2}},
    {{128, 64, 1, 2}},
    {{128, 128, 1, 2}},
    {{128, 160, 1, 2}},
    {{128, 192, 1, 2}},
};

constexpr Patch kPatches[] = {{1, 1}, {2, 1}, {1, 2}};

Sm90Spec kernel_for(const Problem& problem, const Tile& tile, SplitMode split) {
  // Under batched split-K the epilogue belongs to the reduce kernel, so all epilogues share one main kernel.
  const EpilogueSpec sums_only{
      .accumulator = problem.epilogue.accumulator, .out = problem.epilogue.accumulator, .exact = is_integer(problem.a)};
  return {.tile = tile,
          .a = problem.a,
          .b = problem.b,
          .a_major = problem.a_major,
          .b_major = problem.b_major,
          .promote = is_fp8(problem.a) && !problem.request.fast_accum,
          .tma_store = split == SplitMode::none ? problem.out_takes_tma : split == SplitMode::batched,
          .split = split,
          .epilogue = split == SplitMode::batched ? sums_only : problem.epilogue};
}

bool fits_in_registers(const Sm90Spec& kernel) {
  const Tile& tile = kernel.tile;
  const int sums = (tile.blocks() + int{kernel.promote}) * tile.n / 2;
  return sums <= (tile.consumers() == 3 ? 128 : 192);
}

bool can_run(const Sm90Spec& kernel) {
  const int columns = kernel.out_columns();
  const bool whole_boxes = kernel.b_major == Major::k || columns % kMnMajorBox == 0;
  const bool whole_panels = columns % 16 == 0 && columns * bits_of(kernel.epilogue.out) % (8 * kVectorBytes) == 0;
  const bool splittable = kernel.split == SplitMode::none || kernel.tile.teams == 1;
  return whole_boxes && whole_panels && splittable && fits_in_registers(kernel) && Sm90Memory(kernel).stages >= 3;
}

// The parts that the request fixes, or 0.
int fixed_parts(const Problem& problem, int64_t steps) {
  // Every tile sums K in the same order, so a row's bits depend on the number of parts alone.
  const int asked = problem.request.parts == 0 && problem.request.batch_invariant ? 1 : problem.request.parts;
  return static_cast<int>(lesser<int64_t>(asked, steps));
}

// How far a tile is from the one in the plan text. Plans compare by this first, and then by time.
double distance_from_hint(const Request& request, const Tile& tile) {
  const double other_teams = request.teams != 0 && request.teams != tile.teams ? 0.5 : 0;
  if (request.tile_m == 0) return other_teams;
  return other_teams + std::abs(std::log2(1.0 * tile.m / request.tile_m)) +
         std::abs(std::log2(1.0 * tile.n / request.tile_n));
}

class Search {
 public:
  Search(const Problem& problem, const DeviceFacts& device)
      : problem_(problem),
        request_(problem.request),
        device_(device),
        steps_(ceil_div(problem.k * bytes_of(problem.a), kStepBytes)),
        parts_(fixed_parts(problem, steps_)) {}

  Plan best() {
    for (const MenuEntry& entry : kMenu) {
      if (parts_ <= 1) try_tile(entry.tile, SplitMode::none);
      if (parts_ == 1) continue;
      for (const SplitMode split : {SplitMode::cluster, SplitMode::batched, SplitMode::serial}) {
        if (may_split(entry, split)) try_tile(entry.tile, split);
      }
    }
    return best_.value();
  }

 private:
  bool may_split(const MenuEntry& entry, SplitMode split) const {
    // Serial split-K is batched split-K with one block doing all of a tile's adding, so it runs only on request.
    if (request_.split == SplitMode::none ? split == SplitMode::serial : split != request_.split) return false;
    return request_.tile_m != 0 || (split == SplitMode::cluster ? entry.splits_in_cluster : entry.splits_in_batches);
  }

  void try_tile(const Tile& tile, SplitMode split) {
    const Sm90Spec kernel = kernel_for(problem_, tile, split);
    if (!can_run(kernel)) return;
    // A cluster holds either a patch or the parts of one tile.
    const std::optional<Patch> fixed = split == SplitMode::cluster ? Patch{} : request_.patch;
    for (const Patch patch : fixed ? std::span(&*fixed, 1) : std::span<const Patch>(kPatches)) {
      for (const int parts : part_counts(kernel, patch)) consider({Family::sm90, kernel, patch, parts});
    }
  }

  std::vector<int> part_counts(const Sm90Spec& kernel, Patch patch) const {
    if (kernel.split == SplitMode::none) return {1};
    const int64_t most = lesser<int64_t>(steps_, kernel.split == SplitMode::cluster ? kMaxCluster : kMaxParts);
    if (parts_ != 0) return parts_ <= most ? std::vector{parts_} : std::vector<int>{};
    // Beyond a few parts, the only count worth trying is the one that fills the GPU once.
    const TileCounts tiles = count_tiles(kernel, problem_.matrices, problem_.m, problem_.n, problem_.k);
    const int64_t filling = lesser(most, device_.resident_clusters.at(patch.blocks()) / tiles.units(patch, 1));
    std::vector<int> counts;
    for (int parts = 2; parts <= lesser<int64_t>(most, kMaxCluster); ++parts) counts.push_back(parts);
    if (filling > kMaxCluster) counts.push_back(static_cast<int>(filling));
    return counts;
  }

  void consider(const Plan& plan) {
    const std::pair rank{distance_from_hint(request_, plan.kernel.tile), modelled_time(problem_, plan, device_)};
    if (!best_ || rank < best_rank_) {
      best_ = plan;
      best_rank_ = rank;
    }
  }

  const Problem& problem_;
  const Request& request_;
  const DeviceFacts& device_;
  int64_t steps_;
  int parts_;
  std::optional<Plan> best_;
  std::pair<double, double> best_rank_;
};

}  // namespace

bool is_built(const Request& request, Type operand, const DeviceFacts& device) {
  if (request.family == Family::sm90 && device.architecture != 90) {
    throw std::runtime_error("tgemm: plan names the family sm90, which runs on sm_90 alone, but the GPU is sm_" +
                             std::to_string(device.architecture));
  }
  const bool narrow = bits_of(operand) == 8 || bits_of(operand) == 16;
  return request.family.value_or(Family::sm90) == Family::sm90 && device.architecture == 90 && narrow;
}

Plan make_plan(const Problem& problem, const DeviceFacts& device) { return Search(problem, device).best(); }

}  // namespace tgemm
