#include "runtime/graphs.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

namespace tgemm {
namespace {

// The driver tells of a graph's end from a thread of its own, a little later.
constexpr std::chrono::milliseconds kDestructionDelay{500};

struct Graphs {
  std::mutex mutex;
  std::condition_variable one_ended;
  std::map<cuuint64_t, std::set<uintptr_t>> weights_by_capture;
};

// Never destroyed, as a graph may outlive the library's statics.
Graphs& graphs() {
  static Graphs& instance = *new Graphs;
  return instance;
}

void forget(void* capture) {
  const std::lock_guard lock(graphs().mutex);
  graphs().weights_by_capture.erase(reinterpret_cast<uintptr_t>(capture));
  graphs().one_ended.notify_all();
}

// Returns whether it is the capture's first.
bool add_weight(cuuint64_t capture, uintptr_t address) {
  const std::lock_guard lock(graphs().mutex);
  const auto [entry, is_new] = graphs().weights_by_capture.try_emplace(capture);
  entry->second.insert(address);
  return is_new;
}

}  // namespace

void note_captured_weight(CUstream stream, uintptr_t address) {
  CUstreamCaptureStatus status{};
  cuuint64_t capture = 0;
  CUgraph graph = nullptr;
  driver().cuStreamGetCaptureInfo_v2(stream, &status, &capture, &graph, nullptr, nullptr);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE || !add_weight(capture, address)) return;
  // The graph and each of its instances keep a reference to a user object, whose destructor runs after the last.
  CUuserObject object = nullptr;
  driver().cuUserObjectCreate(&object, reinterpret_cast<void*>(capture), &forget, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

bool graph_holds_weight(uintptr_t first, uintptr_t end) {
  const auto& captures = graphs().weights_by_capture;
  const auto is_free = [&] {
    return std::all_of(captures.begin(), captures.end(), [&](const auto& capture) {
      return capture.second.lower_bound(first) == capture.second.lower_bound(end);
    });
  };
  std::unique_lock lock(graphs().mutex);
  return !graphs().one_ended.wait_for(lock, kDestructionDelay, is_free);
}

}  // namespace tgemm
