// What the library takes from PyTorch: a stream, an allocator and a way to warn.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "runtime/stream.h"

namespace tgemm {

// PyTorch's current stream on a device, which is the current device for as long as this lives.
class CurrentStream : c10::DeviceGuard, public Stream {
 public:
  explicit CurrentStream(c10::Device device);
};

}  // namespace tgemm
