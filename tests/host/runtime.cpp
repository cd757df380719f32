// The runtime on mock_driver.cpp: an old driver, a context with few SMs, an H20, and the memory of plans.
#include "clean_compile.h"
#include "menus.h"
#include "runtime/plan_lookup.h"

namespace {

using namespace tgemm;

template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

Stream stream_of(int device, uintptr_t stream) { return {device, reinterpret_cast<CUstream>(stream), nullptr}; }

void check_old_driver() {
  const auto launch_on = [](int device) {
    return error_of([&] { stream_of(device, 0).launch({}, {1, 32}, nullptr); });
  };
  expect(launch_on(0).empty(), "an A100 needs no more than CUDA 12.0:", launch_on(0));
  expect(launch_on(1).find("needs a driver for CUDA 12.3") != std::string::npos, launch_on(1));
  expect(stream_of(0, 0).facts().bytes_per_microsecond == 2039040, "an A100's bandwidth");
}

void check_contexts() {
  const DeviceFacts& small = stream_of(1, 1).facts();
  const DeviceFacts& whole = stream_of(1, 0).facts();
  expect(small.multiprocessors() == 8 && !small.fits_cluster(3), "the small context's facts");
  expect(whole.multiprocessors() == 132 && whole.resident_clusters[2] == 66, "the first context's facts stuck");

  Problem problem = plain_problem(Family::sm90, Type::bf16);
  problem.request = {.cluster = ClusterShape{2, 2}};
  expect(plan_for(problem, "", whole).cluster.ctas() == 4, "a cluster that fits is not taken");
  expect(plan_for(problem, "", small).cluster.ctas() <= 2, "a cluster that does not fit is taken");
  problem.request = {.splits = 4, .split_mode = SplitMode::cluster};
  expect(plan_for(problem, "", small).kernel.split_mode == SplitMode::batched, "a hint is not mapped");
  problem.request.split_is_hint = false;
  expect(error_of([&] { plan_for(problem, "", small); }).find("no cluster of 4 fits") != std::string::npos, "no error");
}

void check_slow_tensor_cores() {
  for (const char* name : {"NVIDIA H20", "NVIDIA H20-3e"}) expect(tensor_rate_of(name) < 1, name, "is slow");
  for (const char* name : {"NVIDIA H200", "NVIDIA GH200 480GB"}) expect(tensor_rate_of(name) == 1, name, "is fast");
  DeviceFacts h20 = typical_device(90);
  h20.resident_clusters = {0, 78, 39};
  h20.bytes_per_microsecond = 4e6;
  h20.tensor_rate = tensor_rate_of("NVIDIA H20");
  Problem decoding = plain_problem(Family::sm90, Type::bf16);
  decoding.m = 8;
  expect(make_plan(decoding, h20).kernel.swapped, "an H20 multiplies 64 rows for 8");
}

void check_memory_of_plans() {
  const DeviceFacts& device = stream_of(1, 0).facts();
  Problem problem = plain_problem(Family::sm90, Type::bf16);
  const int64_t before = search_count();
  for (int round = 0; round < 3; ++round) {
    for (size_t i = 0; i < kRememberedPlans; ++i) {
      problem.m = 1 + static_cast<int64_t>(i) / 4;
      problem.b.major = i % 2 == 0 ? Major::k : Major::mn;
      problem.request.batch_invariant = i / 2 % 2 == 0;
      plan_for(problem, "", device);
    }
  }
  expect(search_count() - before == int64_t{kRememberedPlans}, "plans evict each other", search_count() - before);
}

}  // namespace

int main() {
  setenv("TGEMM_EMULATE", "", 1);
  check_old_driver();
  check_contexts();
  check_slow_tensor_cores();
  check_memory_of_plans();
}
