#include "runtime/stream.h"

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

namespace tgemm {
namespace {

thread_local CUgraphNode own_last_node = nullptr;

}  // namespace

Stream::Stream(c10::Device device) : guard_(device), gpu_(Gpu::at(device.index())) {
  gpu_.bind_thread();
  void* stream = nullptr;
  TORCH_CHECK(aoti_torch_get_current_cuda_stream(device.index(), &stream) == AOTI_TORCH_SUCCESS,
              "tgemm: PyTorch has no current stream on ", device);
  stream_ = static_cast<CUstream>(stream);
}

c10::DataPtr Stream::workspace(int64_t bytes) { return c10::GetAllocator(c10::kCUDA)->allocate(bytes); }

c10::DataPtr Stream::filled_workspace(int64_t bytes, uint8_t value) {
  c10::DataPtr memory = workspace(bytes);
  TGEMM_DRIVER(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(memory.get()), value, bytes, stream_);
  follows_fill_ = true;
  return memory;
}

std::optional<CUgraphNode> Stream::last_captured_node() const {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  TGEMM_DRIVER(cuStreamGetCaptureInfo_v3, stream_, &status, nullptr, nullptr, &nodes, &edges, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return std::nullopt;
  return count == 1 ? nodes[0] : nullptr;
}

void Stream::launch(const Kernel& kernel, const Grid& grid, void* params) {
  const auto narrow = [](int64_t value) { return static_cast<unsigned>(value); };
  const std::optional<CUgraphNode> before = last_captured_node();
  // Every kernel waits for the one before it by itself, so it may start early. That is defined only after a kernel.
  // In a graph it pays only after one of ours, which gives the signal. After any other it delays a short kernel.
  const bool early = !follows_fill_ && (!before || (*before != nullptr && *before == own_last_node));
  std::array<CUlaunchAttribute, 2> attributes{
      CUlaunchAttribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                        .value = {.programmaticStreamSerializationAllowed = early ? 1 : 0}},
      CUlaunchAttribute{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                        .value = {.clusterDim = {narrow(grid.cluster), 1, 1}}}};
  const unsigned attribute_count = gpu_.facts().architecture < 90 ? 0 : grid.cluster > 1 ? 2 : 1;
  const CUlaunchConfig config{
      narrow(grid.blocks), 1, 1, narrow(grid.threads), 1, 1, narrow(kernel.shared_bytes), stream_, attributes.data(),
      attribute_count};
  TGEMM_DRIVER(cuLaunchKernelEx, &config, kernel.function, &params, nullptr);
  follows_fill_ = false;
  if (before) own_last_node = last_captured_node().value_or(nullptr);
}

}  // namespace tgemm
