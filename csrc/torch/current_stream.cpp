#include "torch/current_stream.h"

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace tgemm {
namespace {

CUstream current_stream(c10::Device device) {
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == AOTI_TORCH_SUCCESS,
              "tgemm: PyTorch has no current stream on ", device);
  return static_cast<CUstream>(stream);
}

// Not c10::GetAllocator, which goes on naming the first allocator after the user has changed it.
Workspace allocate(int64_t bytes) {
  const auto memory =
      std::make_shared<c10::DataPtr>(at::detail::getCUDAHooks().getCUDADeviceAllocator()->allocate(bytes));
  return {memory, memory->get()};
}

[[maybe_unused]] const bool kWarnsThroughPyTorch =
    (warning_handler = [](const std::string& text) { TORCH_WARN(text); }) != nullptr;

}  // namespace

at::Tensor new_tensor(c10::SymIntArrayRef shape, at::ScalarType dtype, const at::Tensor& like) {
  if (!like.is_cuda()) return at::empty_symint(shape, like.options().dtype(dtype));
  const c10::DeviceGuard on_device(like.device());
  return at::detail::empty_generic(C10_AS_INTARRAYREF_SLOW(shape), at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype, std::nullopt);
}

CurrentStream::CurrentStream(c10::Device device)
    : c10::DeviceGuard(device),
      Stream(device.is_meta() ? Stream(rehearsal.value()) : Stream(device.index(), current_stream(device), allocate)) {}

}  // namespace tgemm
