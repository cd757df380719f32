#include "runtime/plan_lookup.h"

#include <utility>

#include "core/plan_text.h"
#include "runtime/gpu.h"

namespace tgemm {
namespace {

class Tuning {
 public:
  uint64_t generation() const { return generation_; }

  void replace(TunedPlans plans) {
    const std::lock_guard lock(mutex_);
    plans_ = std::move(plans);
    warned_ = false;
    ++generation_;
  }

  std::optional<Request> find(const Problem& problem, const std::string& gpu) {
    const std::lock_guard lock(mutex_);
    const auto& gpus = plans_.by_gpu_and_problem;
    if (gpus.empty()) return std::nullopt;
    const auto own = gpus.find(gpu);
    if (own == gpus.end()) {
      if (!std::exchange(warned_, true)) {
        warn("the tuning file ", plans_.file, " was made on another GPU (", gpus.begin()->first, ", not ", gpu,
             "), so the planner chooses");
      }
      return std::nullopt;
    }
    const auto found = own->second.find(to_text(problem));
    if (found == own->second.end()) return std::nullopt;
    return found->second;
  }

 private:
  std::mutex mutex_;
  TunedPlans plans_;
  bool warned_ = false;
  std::atomic<uint64_t> generation_{0};
};

Tuning& tuning() {
  static Tuning instance;
  return instance;
}

thread_local int64_t searches = 0;

Plan look_up(Problem problem, const std::string& gpu, const DeviceFacts& device) {
  ++searches;
  // Tuning yields to a caller who asks for anything, and to batch_invariant: a tuned plan may split K.
  const Request& request = problem.request;
  if (request == Request{.tf32 = request.tf32, .fast_accum = request.fast_accum}) {
    std::optional<Request> tuned = tuning().find(problem, gpu);
    // A problem's text leaves out the pitches, on which the thin kernel's taking part depends.
    if (tuned && (tuned->family != Family::thin || problem.thin)) {
      tuned->tf32 = request.tf32;
      tuned->fast_accum = request.fast_accum;
      problem.request = *tuned;
    }
  }
  return make_plan(problem, device);
}

struct MemoKey {
  Problem problem;
  const DeviceFacts* device;
  uint64_t generation;

  bool operator==(const MemoKey&) const = default;
};

struct HashMemoKey {
  size_t operator()(const MemoKey& key) const {
    const Problem& problem = key.problem;
    const Request& request = problem.request;
    const std::array<int64_t, 8> numbers{problem.matrices, problem.m,      problem.n,      problem.k,
                                         request.tile_m,   request.tile_n, request.splits, request.tail_splits};
    return hash_bytes(numbers) ^ hash_bytes(std::array{problem.a, problem.b}) ^ hash_bytes(problem.epilogue);
  }
};

}  // namespace

void use_tuned_plans(TunedPlans plans) { tuning().replace(std::move(plans)); }

// When the recent plans fill their table it becomes the older one, so a plan in use is never forgotten.
Plan plan_for(const Problem& problem, const std::string& gpu, const DeviceFacts& device) {
  thread_local std::unordered_map<MemoKey, Plan, HashMemoKey> recent;
  thread_local std::unordered_map<MemoKey, Plan, HashMemoKey> older;
  const MemoKey key{problem, &device, tuning().generation()};
  if (const auto found = recent.find(key); found != recent.end()) return found->second;
  const auto found = older.find(key);
  const Plan plan = found != older.end() ? found->second : look_up(problem, gpu, device);
  if (recent.size() == kRememberedPlans) older = std::exchange(recent, {});
  return recent.emplace(key, plan).first->second;
}

int64_t search_count() { return searches; }

}  // namespace tgemm
