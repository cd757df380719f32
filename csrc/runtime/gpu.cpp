#include "runtime/gpu.h"

#include <array>
#include <memory>

namespace tgemm {
namespace {

// Runs `undo` at the end of a scope, also after an error.
template <class Undo>
auto at_exit(Undo undo) {
  return std::shared_ptr<void>(nullptr, [undo](void* /*nothing*/) { undo(); });
}

}  // namespace

Gpu& Gpu::at(int index) {
  constexpr size_t kMaxDevices = 128;  // PyTorch's index is a signed byte
  static std::array<std::atomic<Gpu*>, kMaxDevices> gpus{};
  static std::mutex creating;
  std::atomic<Gpu*>& gpu = gpus.at(index);
  if (gpu.load() == nullptr) {
    const std::lock_guard lock(creating);
    if (gpu.load() == nullptr) gpu = new Gpu(index);
  }
  return *gpu;
}

Gpu& Gpu::absent(int architecture) {
  static std::map<int, Gpu*> gpus;
  static std::mutex creating;
  const std::lock_guard lock(creating);
  Gpu*& gpu = gpus[architecture];
  if (gpu == nullptr) gpu = new Gpu(typical_device(architecture));
  return *gpu;
}

Gpu::Gpu(int index) {
  driver().cuInit(0);
  driver().cuDeviceGet(&device_, index);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    driver().cuDeviceGetAttribute(&value, which, device_);
    return value;
  };
  whole_.architecture = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  whole_.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  whole_.l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
  // Clocks come in kHz, and memory moves data on both edges of its own.
  whole_.cycles_per_microsecond = attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) / 1e3;
  whole_.bytes_per_microsecond = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) / 1e3 * 2 *
                                 attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  if (whole_.bytes_per_microsecond == 0)  // a GPU that shares the host's memory may report none
    whole_.bytes_per_microsecond = typical_device(whole_.architecture).bytes_per_microsecond;
  whole_.resident_clusters[1] = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  std::array<char, 256> name{};
  driver().cuDeviceGetName(name.data(), static_cast<int>(name.size()) - 1, device_);
  name_ = name.data();
  whole_.tensor_rate = tensor_rate_of(name_);

  if (const char* const emulated = std::getenv("TGEMM_EMULATE"); emulated != nullptr && *emulated != '\0') {
    const int architecture = parse_architecture("TGEMM_EMULATE", emulated);
    if (architecture >= whole_.architecture || architecture == 90) {
      fail("TGEMM_EMULATE is ", emulated,
           ", expected an architecture other than sm_90 that is older than the GPU's, sm_", whole_.architecture);
    }
    whole_.architecture = architecture;
    whole_.shared_bytes = min(whole_.shared_bytes, typical_device(architecture).shared_bytes);
    output_ = Output::ptx;
  }
}

void Gpu::bind_thread() const {
  if (!is_present_) return;
  CUcontext context = nullptr;
  driver().cuCtxGetCurrent(&context);
  if (context != nullptr) return;
  driver().cuDevicePrimaryCtxRetain(&context, device_);
  driver().cuCtxSetCurrent(context);
}

const DeviceFacts& Gpu::facts(CUstream stream) {
  if (!is_present_ || !whole_.has_clusters()) return whole_;
  ContextName name;
  driver().cuStreamGetCtx(stream, &name.first);
  driver().cuCtxGetId(name.first, &name.second);
  {
    const std::shared_lock reading(mutex_);
    if (const auto found = contexts_.find(name); found != contexts_.end()) return found->second;
  }
  const DeviceFacts measured = measure(name.first);
  const std::unique_lock writing(mutex_);
  return contexts_.try_emplace(name, measured).first->second;
}

DeviceFacts Gpu::measure(CUcontext context) {
  // The occupancy query needs a kernel. Any will do that takes a whole SM's shared memory.
  fill(probe_, {"tgemm_empty", "extern \"C\" __global__ void tgemm_empty() {}\n", whole_.shared_bytes});
  driver().cuCtxPushCurrent(context);
  const auto restore = at_exit([&] { driver().cuCtxPopCurrent.function(&context); });
  DeviceFacts facts = whole_;
  const auto shared_bytes = static_cast<unsigned>(whole_.shared_bytes);
  for (unsigned size = 1; size <= kMaxCluster; ++size) {
    CUlaunchAttribute cluster{.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value = {.clusterDim = {size, 1, 1}}};
    const CUlaunchConfig config{size, 1, 1, kWarpgroupThreads, 1, 1, shared_bytes, nullptr, &cluster, 1};
    int& resident = facts.resident_clusters.at(size);
    const CUresult result = driver().cuOccupancyMaxActiveClusters.function(&resident, probe_.kernel.function, &config);
    if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) resident = 0;
    else check_driver(result, "cuOccupancyMaxActiveClusters");
  }
  return facts;
}

Gpu::Entry& Gpu::entry_of(const Key& key) {
  {
    const std::shared_lock reading(mutex_);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
  }
  const std::unique_lock writing(mutex_);
  return kernels_[key];
}

void Gpu::fill(Entry& entry, const Source& source) const {
  const std::lock_guard lock(entry.loading);
  if (entry.ready) return;
  const Binary binary = compile(source.text, whole_.architecture, output_);
  if (!is_present_) return;

  // Loading allocates device memory, which a graph capture on any thread would otherwise forbid.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().cuThreadExchangeStreamCaptureMode(&mode);
  const auto restore = at_exit([&] { driver().cuThreadExchangeStreamCaptureMode.function(&mode); });

  CUmodule module = nullptr;
  driver().cuModuleLoadData(&module, binary.cubin.data());
  driver().cuModuleGetFunction(&entry.kernel.function, module, source.kernel_name.c_str());
  driver().cuFuncSetAttribute(entry.kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                              source.shared_bytes);
  entry.kernel.shared_bytes = source.shared_bytes;
  entry.ready.store(true, std::memory_order_release);
}

}  // namespace tgemm
