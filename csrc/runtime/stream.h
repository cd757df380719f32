#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/gpu.h"

namespace tgemm {

struct Grid {
  int64_t blocks;
  int threads;
  int cluster = 1;
};

// PyTorch's current stream on a device, for the length of one call.
class Stream {
 public:
  explicit Stream(c10::Device device);

  Gpu& gpu() const { return gpu_; }

  // From PyTorch's allocator, which orders reuse by stream and knows about graph capture. So the memory may be
  // dropped as soon as the kernels that use it are launched.
  static c10::DataPtr workspace(int64_t bytes);

  c10::DataPtr filled_workspace(int64_t bytes, uint8_t value);

  // `params` is the kernel's one argument.
  void launch(const Kernel& kernel, const Grid& grid, void* params);

 private:
  // Nothing outside a graph capture, and null unless the next kernel will follow exactly one node.
  std::optional<CUgraphNode> last_captured_node() const;

  c10::DeviceGuard guard_;
  Gpu& gpu_;
  CUstream stream_ = nullptr;
  bool follows_fill_ = false;
};

}  // namespace tgemm
