#include "runtime/gpu.h"

#include <c10/util/ScopeExit.h>

#include <array>

#include "jit/compiler.h"

namespace tgemm {

Gpu& Gpu::at(int index) {
  constexpr size_t kMaxDevices = 128;  // c10::DeviceIndex is a signed byte
  static std::array<std::atomic<Gpu*>, kMaxDevices> gpus{};
  static std::mutex creating;
  std::atomic<Gpu*>& gpu = gpus.at(index);
  if (gpu.load() == nullptr) {
    const std::lock_guard lock(creating);
    if (gpu.load() == nullptr) gpu = new Gpu(index);
  }
  return *gpu;
}

Gpu::Gpu(int index) {
  TGEMM_DRIVER(cuInit, 0);
  TGEMM_DRIVER(cuDeviceGet, &device_, index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    TGEMM_DRIVER(cuDeviceGetAttribute, &value, which, device_);
    return value;
  };
  facts_.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  facts_.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

void Gpu::bind_thread() const {
  CUcontext context = nullptr;
  TGEMM_DRIVER(cuCtxGetCurrent, &context);
  if (context != nullptr) return;
  TGEMM_DRIVER(cuDevicePrimaryCtxRetain, &context, device_);
  TGEMM_DRIVER(cuCtxSetCurrent, context);
}

int Gpu::resident_pairs(const Kernel& kernel, int threads) {
  int pairs = resident_pairs_;
  if (pairs == 0) {
    CUlaunchAttribute pair{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {2, 1, 1}}};
    const auto shared_bytes = static_cast<unsigned>(kernel.shared_bytes);
    const CUlaunchConfig config{2, 1, 1, static_cast<unsigned>(threads), 1, 1, shared_bytes, nullptr, &pair, 1};
    TGEMM_DRIVER(cuOccupancyMaxActiveClusters, &pairs, kernel.function, &config);
    resident_pairs_ = pairs;
  }
  return pairs;
}

void Gpu::fill(Slot& slot, const Source& source, int shared_bytes) const {
  const std::lock_guard lock(slot.loading);
  if (slot.ready) return;
  const Binary binary = compile(source.text, facts_.architecture);

  // Loading allocates device memory, which a graph capture on any thread would otherwise forbid.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  TGEMM_DRIVER(cuThreadExchangeStreamCaptureMode, &mode);
  const auto restore = c10::make_scope_exit([&] { driver().cuThreadExchangeStreamCaptureMode(&mode); });

  CUmodule module = nullptr;
  TGEMM_DRIVER(cuModuleLoadData, &module, binary.cubin.data());
  TGEMM_DRIVER(cuModuleGetFunction, &slot.kernel.function, module, source.kernel_name.c_str());
  TGEMM_DRIVER(cuFuncSetAttribute, slot.kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes);
  slot.kernel.shared_bytes = shared_bytes;
  slot.ready.store(true, std::memory_order_release);
}

}  // namespace tgemm
