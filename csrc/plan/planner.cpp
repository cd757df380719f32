#include <cmath>
#include <span>
#include <stdexcept>
#include <vector>

#include "plan/menu.h"
#include "plan/time_model.h"

namespace tgemm {
namespace {

// Larger patches leave SMs idle. They pay only where K is split finely enough to fill those that remain.
constexpr Patch kPatches[] = {{1, 1}, {2, 1}, {1, 2}};
constexpr Patch kSplitPatches[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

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
    for (const MenuEntry& entry : menu()) {
      if (parts_ <= 1 && (!entry.for_promotion || problem_.promotes() || request_.tile_m != 0)) {
        try_tile(entry.tile, SplitMode::none);
      }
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
    const bool asked = request_.tile_m != 0 || request_.split != SplitMode::none;
    return asked || (split == SplitMode::cluster ? entry.cluster : entry.batched);
  }

  void try_tile(const Tile& tile, SplitMode split) {
    const std::optional<Sm90Spec> kernel = kernel_for(problem_, tile, split);
    if (!kernel) return;
    const TileCounts tiles = count_tiles(*kernel, problem_.matrices, problem_.m, problem_.n, problem_.k);
    const auto try_patch = [&](Patch patch) {
      for (const int parts : part_counts(tiles, split, patch)) consider({Family::sm90, *kernel, patch, parts});
    };
    // A cluster holds either a patch or the parts of one tile.
    if (split == SplitMode::cluster) return try_patch({});
    if (request_.patch) return try_patch(*request_.patch);
    for (const Patch patch : split == SplitMode::none ? std::span<const Patch>(kPatches) : kSplitPatches) {
      if (patch.m <= tiles.rows && patch.n <= tiles.columns) try_patch(patch);
    }
  }

  std::vector<int> part_counts(const TileCounts& tiles, SplitMode split, Patch patch) const {
    if (split == SplitMode::none) return {1};
    const int most = split == SplitMode::cluster ? kMaxCluster : kMaxParts;
    if (parts_ != 0) return parts_ <= most ? std::vector{parts_} : std::vector<int>{};

    // Unasked, a split only fills SMs that would be idle, and leaves each part at least two steps.
    std::vector<int> counts;
    const auto offer = [&](int64_t parts) {
      if (parts > 1 && parts <= lesser<int64_t>(most, steps_ / 2)) counts.push_back(static_cast<int>(parts));
    };
    const int64_t units = tiles.units(patch, 1);
    if (split == SplitMode::cluster) {
      for (int parts = 2; parts <= kMaxCluster; ++parts) {
        if (units <= device_.resident_clusters.at(parts)) offer(parts);
      }
    } else {
      const int64_t resident = device_.resident_clusters.at(patch.blocks());
      for (const int64_t to_fill : {resident / 2, resident * 3 / 4, resident, resident * 2}) offer(to_fill / units);
    }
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
