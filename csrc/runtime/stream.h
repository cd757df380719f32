#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "core/call.h"
#include "runtime/gpu.h"

namespace tgemm {

struct Grid {
  int64_t ctas;
  int threads;
  int cluster = 1;
};

// Device memory from an allocator that orders reuse by stream, so it may be dropped as soon as the kernels that use it
// are launched.
using Workspace = std::shared_ptr<void>;
using Allocator = Workspace (*)(int64_t bytes);

// Calls that go their whole way on the host, to find the kernels that they lack. They launch nothing.
struct Rehearsal {
  Gpu& gpu;
  Gpu::Jobs jobs;
};

// A later graph may have a node at the same address.
struct CapturedNode {
  cuuint64_t capture = 0;
  CUgraphNode node = nullptr;

  bool operator==(const CapturedNode&) const = default;
};

// A stream of the current device, for the length of one call.
class Stream {
 public:
  Stream(int device, CUstream stream, Allocator allocator);
  explicit Stream(Rehearsal& rehearsal);

  bool rehearses() const { return rehearsal_ != nullptr; }
  CUstream handle() const { return stream_; }
  Gpu& gpu() const { return gpu_; }
  const DeviceFacts& facts();

  Workspace workspace(int64_t bytes) const { return allocator_(bytes); }
  Workspace filled_workspace(int64_t bytes, uint8_t value);

  // Our kernels overlap, so a chain of them may all still run when the next starts. In a graph capture, which shows
  // that no other kernel is in between, this follows what such a chain writes. Workspaces do not count.
  bool follows_known_writes() const;
  static bool chain_writes(const AddressRange& range);
  // For the launches from here on, until it is called with nothing.
  void declare_writes(std::function<std::vector<AddressRange>()> writes = {}) { writes_ = std::move(writes); }

  // `params` is the kernel's one argument.
  void launch(const Kernel& kernel, const Grid& grid, void* params);

  template <class Spec>
  void launch(const Spec& spec, Source (*source)(const Spec&), const Grid& grid, void* params) {
    if (rehearses()) gpu_.add_job(rehearsal_->jobs, spec, source);
    else launch(gpu_.kernel(spec, source), grid, params);
  }

 private:
  // The node that the next kernel will follow: null unless there is exactly one, and empty outside a graph capture.
  std::optional<CapturedNode> last_captured_node() const;

  Gpu& gpu_;
  CUstream stream_;
  Allocator allocator_;
  Rehearsal* rehearsal_ = nullptr;
  const DeviceFacts* facts_ = nullptr;
  std::function<std::vector<AddressRange>()> writes_;
  bool follows_fill_ = false;
};

}  // namespace tgemm
