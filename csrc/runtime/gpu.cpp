#include "runtime/gpu.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <array>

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
  facts_.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  facts_.resident_clusters[1] = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  std::array<char, 256> name{};
  TGEMM_DRIVER(cuDeviceGetName, name.data(), static_cast<int>(name.size()) - 1, device_);
  name_ = name.data();

  if (const auto emulated = c10::utils::get_env("TGEMM_EMULATE")) {
    const int architecture = parse_architecture("TGEMM_EMULATE", *emulated);
    TORCH_CHECK(architecture < facts_.architecture && architecture != 90, "tgemm: TGEMM_EMULATE is ", *emulated,
                ", expected an architecture other than sm_90 that is older than the GPU's, sm_", facts_.architecture);
    facts_.architecture = architecture;
    facts_.shared_bytes = min(facts_.shared_bytes, typical_device(architecture).shared_bytes);
    output_ = Output::ptx;
  }
}

void Gpu::bind_thread() const {
  CUcontext context = nullptr;
  TGEMM_DRIVER(cuCtxGetCurrent, &context);
  if (context != nullptr) return;
  TGEMM_DRIVER(cuDevicePrimaryCtxRetain, &context, device_);
  TGEMM_DRIVER(cuCtxSetCurrent, context);
}

const DeviceFacts& Gpu::facts() {
  std::call_once(facts_known_, [&] {
    if (!facts_.has_clusters()) return;
    // The occupancy query needs a kernel. Any will do that takes as much shared memory as a Hopper block.
    Slot probe;
    fill(probe, empty_kernel_source(), Sm90Memory::kCapacity);
    for (unsigned size = 2; size <= kMaxCluster; ++size) {
      CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {size, 1, 1}}};
      const CUlaunchConfig config{size, 1, 1, kWarpgroupThreads, 1, 1, Sm90Memory::kCapacity, nullptr, &cluster, 1};
      TGEMM_DRIVER(cuOccupancyMaxActiveClusters, &facts_.resident_clusters.at(size), probe.kernel.function, &config);
      // On a GPU too small for this size, a plan that insists on it fails at its launch.
      facts_.resident_clusters.at(size) = std::max(facts_.resident_clusters.at(size), 1);
    }
  });
  return facts_;
}

void Gpu::fill(Slot& slot, const Source& source, int shared_bytes) const {
  const std::lock_guard lock(slot.loading);
  if (slot.ready) return;
  const Binary binary = compile(source.text, facts_.architecture, output_);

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
