// What the library takes from PyTorch: a stream, an allocator and a way to warn.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/stream.h"

namespace tgemm {

// PyTorch's current stream on a device, which is the current device for as long as this lives.
class CurrentStream : c10::DeviceGuard, public Stream {
 public:
  explicit CurrentStream(c10::Device device);
};

// Uninitialised, on the device of `like`. On CUDA it spares the host the dispatcher's microsecond.
at::Tensor new_tensor(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like);

}  // namespace tgemm
