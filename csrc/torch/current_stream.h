// What the library takes from PyTorch: a stream, an allocator and a way to warn.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include "runtime/stream.h"

namespace tgemm {

// PyTorch's current stream on a device, which is the current device for as long as this lives. For the meta
// device it is that of the thread's rehearsal.
class CurrentStream : c10::DeviceGuard, public Stream {
 public:
  explicit CurrentStream(c10::Device device);
};

// While there is one, the thread's calls on meta tensors take the way of those on CUDA.
inline thread_local std::optional<Rehearsal> rehearsal;

inline bool takes_cuda_path(const at::Tensor& tensor) { return tensor.is_cuda() || (tensor.is_meta() && rehearsal); }

// Uninitialised, on the device of `like`. On CUDA it spares the host the dispatcher's microsecond.
at::Tensor new_tensor(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like);

}  // namespace tgemm
