// The search for a plan: each tile of the menu, with a few cluster shapes and splits.
#include <cmath>
#include <limits>
#include <numeric>

#include "core/dataflow.h"
#include "core/kernel_kinds.h"
#include "core/messages.h"

namespace tgemm {
namespace {

// Larger clusters leave SMs idle. They pay only where K is split finely enough to fill those that remain.
constexpr ClusterShape kClusterShapes[] = {{1, 1}, {2, 1}, {1, 2}};
constexpr ClusterShape kSplitClusterShapes[] = {{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {1, 4}};

// Unasked, a split keeps at least this many k-tiles.
constexpr int kShortestSplit = 2;

// The splits that the request fixes, or 0.
int fixed_splits(const Request& request, int64_t k_tiles) {
  // Every tile sums K in the same order, so a row's bits depend on the number of splits alone.
  const int asked = request.splits == 0 && request.batch_invariant ? 1 : request.splits;
  return static_cast<int>(min<int64_t>(asked, k_tiles));
}

SplitMode available_mode(const Request& request, int splits, const DeviceFacts& device) {
  if (request.split_mode != SplitMode::cluster || (device.has_clusters() && device.fits_cluster(max(splits, 2))))
    return request.split_mode;
  if (request.split_is_hint || splits == 1) return SplitMode::none;
  if (device.has_clusters()) {
    fail("split_k_mode is 'cluster', expected 'serial' or 'batched': no cluster of ", max(splits, 2), " fits on the ",
         device.multiprocessors(), " SMs of this context");
  }
  fail("split_k_mode is 'cluster' on sm_", device.architecture,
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
  const EpilogueSpec& epilogue = kernel.epilogue;
  const int64_t up_start = epilogue.halving() == Halving::chunks ? problem.n / 2 : 0;
  const int block = ceil_div(problem.block_scales.segment, epilogue.alternating ? 2 : 1);
  const int64_t segment = std::gcd(std::gcd(kernel.out_columns(), block), up_start);
  return static_cast<uint8_t>(segment < kFewestWorthIt ? 1 : segment);
}

class Search {
 public:
  Search(const Problem& problem, const DeviceFacts& device)
      : problem_(problem),
        request_(problem.request),
        device_(device),
        epilogue_(with_needs(problem.epilogue)),
        k_tiles_(ceil_div(problem.k, k_tile_of(problem.a.type, problem.b.type))),
        splits_(problem.grouped ? 1 : fixed_splits(request_, k_tiles_)),
        mode_(available_mode(request_, splits_, device)) {}

  std::vector<Plan> run() && {
    try_kinds(Standing::competes);
    if (plans_.empty() || (request_.tile_m != 0 && nearest_ > 0)) try_kinds(Standing::stands_by);
    return std::move(plans_);
  }

 private:
  void try_kinds(Standing standing) {
    for (const KernelKind& kind : kernel_kinds()) {
      if (kind.serves(problem_.family) && kind.standing(problem_) == standing) try_menu(kind);
    }
  }

  void try_menu(const KernelKind& kind) {
    kind_ = &kind;
    const bool hinted = request_.tile_m != 0;
    const bool wants_tail = request_.tail_splits > 1 && splits_ == 0;
    for (const MenuEntry& entry : problem_.grouped ? kind.grouped_menu() : kind.menu()) {
      const bool for_others = entry.niche == Niche::whole_blocks && !epilogue_.needs_whole_blocks();
      if (for_others && !hinted) continue;
      if (entry.niche == Niche::low_bit &&
          !(is_low_bit(problem_.a.type, problem_.b.type) && problem_.family == Family::sm80))
        continue;
      if (entry.niche == Niche::small_matrices && !(is_batch_of_fmas() && problem_.n <= entry.tile.n)) continue;
      if (splits_ <= 1 && (entry.niche != Niche::promoted || problem_.promotes() || hinted))
        try_entry(entry, SplitMode::none);
      if (splits_ == 1 || wants_tail) continue;
      for (const SplitMode mode : {SplitMode::cluster, SplitMode::batched, SplitMode::serial}) {
        if (may_split(entry, mode)) try_entry(entry, mode);
      }
    }
  }

  // There each row of padding costs its arithmetic, in every matrix.
  bool is_batch_of_fmas() const {
    return problem_.family == Family::simt && problem_.a.type == Type::f32 && problem_.matrices > 1 &&
           !problem_.grouped;
  }

  // They would be larger than the output that an epilogue without stores has spared, and need one weight.
  bool may_write_partial_sums() const { return epilogue_.stores > 0 && !problem_.is_joined() && !epilogue_.apart; }

  bool may_split(const MenuEntry& entry, SplitMode mode) const {
    if (mode_ != SplitMode::none) return mode == mode_;
    // Serial split-K is batched split-K with one CTA doing all of a tile's adding, so it runs only on request.
    if (mode == SplitMode::serial || (mode == SplitMode::cluster && !device_.has_clusters())) return false;
    if (mode == SplitMode::batched && splits_ == 0 && !may_write_partial_sums()) return false;
    return request_.tile_m != 0 || (mode == SplitMode::cluster ? entry.cluster : entry.batched);
  }

  std::optional<GemmSpec> kernel_for(const MenuEntry& entry, SplitMode mode) const {
    // Under batched split-K the epilogue belongs to the reduce kernel, so all epilogues share one main kernel.
    const EpilogueSpec no_epilogue{.accumulator = problem_.epilogue.accumulator};
    GemmSpec draft{.tile = entry.tile,
                   .fewest_rows = entry.fewest_rows,
                   .products = static_cast<int16_t>(problem_.is_joined() ? kMostJoined : 1),
                   .row_step = static_cast<uint8_t>(problem_.grouped ? min<int>(entry.tile.m, 128) : 0),
                   .family = problem_.family,
                   .a = problem_.a,
                   .b = problem_.b,
                   .promote = problem_.promotes(),
                   .grouped = problem_.grouped,
                   .combines = problem_.combines,
                   .split_mode = mode,
                   .block_scales = problem_.block_scales,
                   .epilogue = mode == SplitMode::batched ? no_epilogue : epilogue_};
    if (draft.a.type == Type::f32 && !is_scalar(draft.family)) draft.a.mma_type = draft.b.mma_type = Type::tf32;
    if (draft.epilogue.needs_whole_blocks() && draft.out_columns() % kScaleBlock != 0) return std::nullopt;
    if (draft.block_scales.b) draft.block_scales.segment = scale_segment(draft, problem_);
    return kind_->configure(draft, problem_, device_);
  }

  // Unasked, a height must cover M in fewer tiles than the one below it.
  void try_entry(const MenuEntry& entry, SplitMode mode) {
    const std::optional<GemmSpec> kernel = kernel_for(entry, mode);
    if (!kernel) return;
    if (!kernel->varies_by_launch()) return try_tile({kind_, *kernel});
    for (int rows = kernel->fewest_rows; rows <= kernel->tile.m; rows += kernel->row_step) {
      const bool saves_tiles = ceil_div(problem_.m, rows) < ceil_div(problem_.m, rows - kernel->row_step);
      if (saves_tiles || rows == kernel->fewest_rows || request_.tile_m != 0) try_tile({kind_, *kernel, rows});
    }
  }

  void try_tile(Plan plan) {
    if (distance_from_hint(request_, plan.tile()) > nearest_) return;
    const SplitMode mode = plan.kernel.split_mode;
    const TileCounts tiles = count_tiles(plan, problem_);
    const int per_sm = kind_->tiles_per_sm(plan.kernel);
    const auto try_cluster = [&](ClusterShape cluster) {
      plan.cluster = cluster;
      if (mode != SplitMode::none) {
        for (const int splits : split_counts(tiles, mode, cluster, per_sm)) keep(plan, splits, 1);
      } else if (per_sm == 1) {
        for (const int splits : tail_splits(tiles, cluster)) keep(plan, 1, splits);
      } else {
        keep(plan, 1, 1);  // tiles that share SMs leave none idle in a last wave
      }
    };
    // A cluster holds either neighbouring tiles or the splits of one. Groups gain more from claiming their tiles.
    if (mode == SplitMode::cluster || !kind_->multicasts || problem_.grouped) return try_cluster({});
    if (request_.cluster && device_.fits_cluster(request_.cluster->ctas())) return try_cluster(*request_.cluster);
    for (const ClusterShape cluster :
         mode == SplitMode::none ? std::span<const ClusterShape>(kClusterShapes) : kSplitClusterShapes) {
      if (cluster.m <= tiles.rows && cluster.n <= tiles.columns && device_.fits_cluster(cluster.ctas()))
        try_cluster(cluster);
    }
  }

  // Each of `counts` that is a split at all and leaves its parts long enough, once.
  std::vector<int> worthwhile(std::initializer_list<int64_t> counts) const {
    std::vector<int> kept;
    for (const int64_t splits : counts) {
      const bool repeated = std::find(kept.begin(), kept.end(), splits) != kept.end();
      if (splits > 1 && splits <= min<int64_t>(kMaxSplits, k_tiles_ / kShortestSplit) && !repeated)
        kept.push_back(static_cast<int>(splits));
    }
    return kept;
  }

  // Unasked, a split only fills SMs that would be idle.
  std::vector<int> split_counts(const TileCounts& tiles, SplitMode mode, ClusterShape cluster, int per_sm) const {
    const bool in_cluster = mode == SplitMode::cluster;
    if (splits_ != 0) return !in_cluster || device_.fits_cluster(splits_) ? std::vector{splits_} : std::vector<int>{};
    const int64_t units = tiles.units(cluster, 1);
    if (in_cluster) {
      std::vector<int> counts = worthwhile({2, 3, 4, 5, 6, 7, 8});
      std::erase_if(counts, [&](int splits) { return units > device_.resident_clusters.at(splits); });
      return counts;
    }
    const int64_t resident = min(int64_t{per_sm} * device_.resident_clusters.at(cluster.ctas()), kMaxSplits * units);
    return worthwhile({resident / 2 / units, resident * 3 / 4 / units, resident / units, resident * 2 / units});
  }

  // Which tiles are left over depends on M, so batch_invariant rules this split out.
  std::vector<int> tail_splits(const TileCounts& tiles, ClusterShape cluster) const {
    const int64_t resident = device_.resident_clusters.at(cluster.ctas());
    const int64_t leftover = tiles.units(cluster, 1) % resident;
    if (leftover == 0 || request_.batch_invariant || problem_.grouped) return {1};
    if (request_.tail_splits != 0) return {static_cast<int>(min<int64_t>(request_.tail_splits, k_tiles_))};
    if (!may_write_partial_sums()) return {1};
    // With no whole wave at all, that is the other modes' work.
    if (splits_ != 0 || mode_ != SplitMode::none || leftover == tiles.units(cluster, 1)) return {1};
    // After many waves the last is a small share, and at the power limit its idle SMs lend their power to the others.
    constexpr int64_t kMostWaves = 16;
    if (tiles.units(cluster, 1) > kMostWaves * resident) return {1};
    // A few splits gain most of what many do, with fewer partial sums. More than half a wave takes two rounds.
    constexpr int64_t kFew = 4;
    constexpr int64_t kSome = 12;
    constexpr int64_t kMany = 24;
    const int64_t filling = min(resident / leftover, k_tiles_ / kShortestSplit);
    const int64_t in_two_rounds = filling == 1 && 3 * leftover <= 2 * resident ? 3 : 1;
    std::vector<int> counts = worthwhile({min(filling, kFew), min(filling, kSome), min(filling, kMany), in_two_rounds});
    counts.insert(counts.begin(), 1);
    return counts;
  }

  void keep(Plan plan, int splits, int tail_splits) {
    plan.splits = splits;
    plan.tail_splits = tail_splits;
    const double distance = distance_from_hint(request_, plan.tile());
    if (distance < nearest_) plans_.clear();
    nearest_ = distance;
    plans_.push_back(plan);
  }

  const Problem& problem_;
  const Request& request_;
  const DeviceFacts& device_;
  EpilogueSpec epilogue_;
  const KernelKind* kind_ = nullptr;
  int64_t k_tiles_;
  int splits_;
  SplitMode mode_;
  std::vector<Plan> plans_;
  double nearest_ = std::numeric_limits<double>::infinity();
};

}  // namespace

std::vector<Plan> candidates(const Problem& problem, const DeviceFacts& device) {
  std::vector<Plan> plans;
  const auto add_plans_of = [&](const Problem& posed) {
    const std::vector<Plan> found = Search(posed, device).run();
    plans.insert(plans.end(), found.begin(), found.end());
  };
  const std::optional<Family> named = problem.request.family;
  for (const Family family : {Family::thin, Family::sm90}) {
    const std::optional<Contender>& contender = problem.contender(family);
    if (!contender || named.value_or(family) != family) continue;
    Problem posed = problem;
    posed.family = family;
    posed.a = contender->a;
    posed.b = contender->b;
    add_plans_of(posed);
    // A choice by time would depend on M.
    if (!plans.empty() && (named || problem.request.batch_invariant)) return plans;
  }
  add_plans_of(problem);
  return plans;
}

Plan make_plan(const Problem& problem, const DeviceFacts& device) {
  const std::vector<Plan> plans = candidates(problem, device);
  std::vector<double> times(plans.size());
  std::transform(plans.begin(), plans.end(), times.begin(),
                 [&](const Plan& plan) { return microseconds_of(problem, plan, device); });
  return plans.at(std::min_element(times.begin(), times.end()) - times.begin());
}

}  // namespace tgemm
