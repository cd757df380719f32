#include "runtime/plan_lookup.h"

#include <c10/util/Exception.h>
#include <c10/util/hash.h>

#include "core/plan_text.h"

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
        TORCH_WARN("tgemm: the tuning file ", plans_.file, " was made on another GPU (", gpus.begin()->first, ", not ",
                   gpu, "), so the planner chooses");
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

Plan look_up(Problem problem, Gpu& gpu) {
  // Tuning yields to a caller who asks for anything, and to batch_invariant: a tuned plan may split K.
  const Request& request = problem.request;
  if (request == Request{.tf32 = request.tf32, .fast_accum = request.fast_accum}) {
    if (std::optional<Request> tuned = tuning().find(problem, gpu.name())) {
      tuned->fast_accum = request.fast_accum;
      problem.request = *tuned;
    }
  }
  return make_plan(problem, gpu.facts());
}

}  // namespace

void use_tuned_plans(TunedPlans plans) { tuning().replace(std::move(plans)); }

// Each thread remembers recent plans, in a table of fixed size where a new plan replaces an old one.
Plan plan_for(const Problem& problem, Gpu& gpu) {
  struct Memo {
    Problem problem;
    const Gpu* gpu = nullptr;
    uint64_t generation = 0;
    Plan plan;
  };
  constexpr size_t kMemos = 509;
  thread_local std::vector<Memo> memos(kMemos);
  const EpilogueSpec& epilogue = problem.epilogue;
  const size_t hash = c10::get_hash(problem.matrices, problem.m, problem.n, problem.k_bytes, problem.a.type,
                                    epilogue.out, epilogue.activation, epilogue.bias, epilogue.c, &gpu);
  const uint64_t generation = tuning().generation();
  Memo& memo = memos[hash % kMemos];
  if (memo.problem != problem || memo.gpu != &gpu || memo.generation != generation)
    memo = {problem, &gpu, generation, look_up(problem, gpu)};
  return memo.plan;
}

}  // namespace tgemm
