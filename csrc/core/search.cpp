#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "core/menu.h"
#include "core/time_model.h"

namespace tgemm {
namespace {

// Larger clusters leave SMs idle. They pay only where K is split finely enough to fill those that remain.
constexpr ClusterShape kClusterShapes[] = {{1, 1}, {2, 1}, {1, 2}};
constexpr ClusterShape kSplitClusterShapes[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

// The splits that the request fixes, or 0.
int fixed_splits(const Request& request, int64_t k_tiles) {
  // Every tile accumulators K in the same order, so a row's bits depend on the number of splits alone.
  const int asked = request.splits == 0 && request.batch_invariant ? 1 : request.splits;
  return static_cast<int>(min<int64_t>(asked, k_tiles));
}

SplitMode available_split(const Request& request, const DeviceFacts& device) {
  if (request.split_mode != SplitMode::cluster || device.has_clusters()) return request.split_mode;
  if (request.split_is_hint || request.splits == 1) return SplitMode::none;
  throw std::runtime_error("tgemm: split_k_mode is 'cluster' on sm_" + std::to_string(device.architecture) +
                           ", expected 'serial' or 'batched': clusters need sm_90");
}

double distance_from_hint(const Request& request, const Tile& tile) {
  const auto differs = [](int asked, int own) { return asked != 0 && asked != own ? 0.5 : 0; };
  const double others = differs(request.consumers, tile.consumers) + differs(request.slices, tile.slices);
  if (request.tile_m == 0) return others;
  return others + std::abs(std::log2(1.0 * tile.m / request.tile_m)) +
         std::abs(std::log2(1.0 * tile.n / request.tile_n));
}

// The most columns that lie inside one block of scale_b, wherever the tile is.
uint8_t scale_segment(const GemmSpec& kernel, const Problem& problem) {
  constexpr int kFewestWorthIt = 16;
  const int64_t up_start = kernel.epilogue.gated ? problem.n / 2 : 0;
  const int64_t segment = std::gcd(std::gcd<int, int>(kernel.out_columns(), problem.block_scales.segment), up_start);
  return static_cast<uint8_t>(segment < kFewestWorthIt ? 1 : segment);
}

std::optional<GemmSpec> kernel_for(const Problem& problem, const Tile& tile, SplitMode split_mode,
                                   const DeviceFacts& device) {
  // Under batched split-K the epilogue belongs to the reduce kernel, so all epilogues share one main kernel.
  const Type sum = problem.epilogue.accumulator;
  const EpilogueSpec sums_only{.accumulator = sum, .out = sum, .exact = is_integer(sum)};
  GemmSpec draft{.tile = tile,
                 .family = problem.family,
                 .a = problem.a,
                 .b = problem.b,
                 .promote = problem.promotes(),
                 .split_mode = split_mode,
                 .block_scales = problem.block_scales,
                 .epilogue = split_mode == SplitMode::batched ? sums_only : problem.epilogue};
  if (draft.epilogue.quantize && draft.out_columns() % kScaleBlock != 0) return std::nullopt;
  if (draft.block_scales.b) draft.block_scales.segment = scale_segment(draft, problem);
  return problem.family == Family::sm90 ? sm90_kernel(draft, problem) : multistage_kernel(draft, problem, device);
}

class Search {
 public:
  Search(const Problem& problem, const DeviceFacts& device)
      : problem_(problem),
        request_(problem.request),
        device_(device),
        k_tiles_(ceil_div(problem.k_bytes, kKTileBytes)),
        splits_(fixed_splits(request_, k_tiles_)),
        split_mode_(available_split(request_, device)) {}

  std::vector<Plan> run() && {
    for (const MenuEntry& entry : problem_.family == Family::sm90 ? sm90_menu() : multistage_menu()) {
      const bool hinted = request_.tile_m != 0;
      if (entry.niche == Niche::quantizing && !problem_.epilogue.quantize && !hinted) continue;
      if (splits_ <= 1 && (entry.niche != Niche::promoted || problem_.promotes() || hinted))
        try_tile(entry.tile, SplitMode::none);
      if (splits_ == 1) continue;
      for (const SplitMode split_mode : {SplitMode::cluster, SplitMode::batched, SplitMode::serial}) {
        if (may_split(entry, split_mode)) try_tile(entry.tile, split_mode);
      }
    }
    return std::move(plans_);
  }

 private:
  bool may_split(const MenuEntry& entry, SplitMode split_mode) const {
    if (split_mode_ != SplitMode::none) return split_mode == split_mode_;
    // Serial split-K is batched split-K with one block doing all of a tile's adding, so it runs only on request.
    if (split_mode == SplitMode::serial || (split_mode == SplitMode::cluster && !device_.has_clusters())) return false;
    return request_.tile_m != 0 || (split_mode == SplitMode::cluster ? entry.cluster : entry.batched);
  }

  void try_tile(const Tile& tile, SplitMode split_mode) {
    const std::optional<GemmSpec> kernel = kernel_for(problem_, tile, split_mode, device_);
    if (!kernel) return;
    const TileCounts tiles = count_tiles(tile, problem_);
    const auto try_cluster = [&](ClusterShape cluster) {
      for (const int splits : split_counts(tiles, split_mode, cluster)) keep_if_nearest({*kernel, cluster, splits});
    };
    // A cluster holds either a cluster or the splits of one tile.
    if (split_mode == SplitMode::cluster || problem_.family != Family::sm90) return try_cluster({});
    if (request_.cluster) return try_cluster(*request_.cluster);
    for (const ClusterShape cluster :
         split_mode == SplitMode::none ? std::span<const ClusterShape>(kClusterShapes) : kSplitClusterShapes) {
      if (cluster.m <= tiles.rows && cluster.n <= tiles.columns) try_cluster(cluster);
    }
  }

  std::vector<int> split_counts(const TileCounts& tiles, SplitMode split_mode, ClusterShape cluster) const {
    if (split_mode == SplitMode::none) return {1};
    const int most = split_mode == SplitMode::cluster ? kMaxCluster : kMaxSplits;
    if (splits_ != 0) return splits_ <= most ? std::vector{splits_} : std::vector<int>{};

    // Unasked, a split only fills SMs that would be idle, and leaves each split at least two k-tiles.
    std::vector<int> counts;
    const auto offer = [&](int64_t splits) {
      const bool repeated = !counts.empty() && counts.back() == splits;
      if (splits > 1 && splits <= min<int64_t>(most, k_tiles_ / 2) && !repeated)
        counts.push_back(static_cast<int>(splits));
    };
    const int64_t units = tiles.units(cluster, 1);
    if (split_mode == SplitMode::cluster) {
      for (int splits = 2; splits <= kMaxCluster; ++splits) {
        if (units <= device_.resident_clusters.at(splits)) offer(splits);
      }
    } else {
      const int64_t resident = device_.resident_clusters.at(cluster.ctas());
      for (const int64_t to_fill : {resident / 2, resident * 3 / 4, resident, resident * 2}) offer(to_fill / units);
    }
    return counts;
  }

  void keep_if_nearest(const Plan& plan) {
    const double distance = distance_from_hint(request_, plan.kernel.tile);
    if (distance > nearest_) return;
    if (distance < nearest_) plans_.clear();
    nearest_ = distance;
    plans_.push_back(plan);
  }

  const Problem& problem_;
  const Request& request_;
  const DeviceFacts& device_;
  int64_t k_tiles_;
  int splits_;
  SplitMode split_mode_;
  std::vector<Plan> plans_;
  double nearest_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::vector<Plan> candidates(const Problem& problem, const DeviceFacts& device) {
  return Search(problem, device).run();
}

Plan make_plan(const Problem& problem, const DeviceFacts& device) {
  const std::vector<Plan> plans = candidates(problem, device);
  std::vector<double> times(plans.size());
  std::transform(plans.begin(), plans.end(), times.begin(),
                 [&](const Plan& plan) { return modelled_time(problem, plan, device); });
  return plans.at(std::min_element(times.begin(), times.end()) - times.begin());
}

}  // namespace tgemm
