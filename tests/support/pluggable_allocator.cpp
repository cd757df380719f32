// A stream-ordered allocator for torch.cuda.memory.CUDAPluggableAllocator, like RMM's cuda_async_memory_resource.
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

// The runtime's own header needs parts of the toolkit that PyTorch does not bring.
extern "C" {
int cudaMallocAsync(void** memory, size_t bytes, void* stream);
int cudaFreeAsync(void* memory, void* stream);
int cudaDeviceGetDefaultMemPool(void** pool, int device);
int cudaMemPoolSetAttribute(void* pool, int attribute, void* value);
int cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id, void* graph, void* nodes, void* edges,
                             void* count);
int cudaThreadExchangeStreamCaptureMode(int* mode);
int cudaGetLastError();
const char* cudaGetErrorString(int error);
}

namespace {

constexpr int kReleaseThreshold = 4;
constexpr int kRelaxedCapture = 2;
constexpr uint64_t kNoCapture = UINT64_MAX;

struct State {
  std::mutex mutex;
  std::unordered_map<void*, uint64_t> capture_by_address;
  std::vector<std::pair<void*, void*>> waiting;  // memory to free, and its stream
  bool pool_is_set = false;
};

// Tensors are still freed after static objects are gone.
State& state() {
  static auto* const instance = new State;
  return *instance;
}

// A capture on one stream otherwise forbids allocating and freeing on all others.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kRelaxedCapture;
};

uint64_t capture_on(void* stream) {
  int status = 0;
  uint64_t id = 0;
  cudaStreamGetCaptureInfo(stream, &status, &id, nullptr, nullptr, nullptr, nullptr);
  return status == 0 ? kNoCapture : id;
}

// By default the pool gives all its spare memory back at every synchronisation, which is slow.
void keep_spare_memory(int device) {
  void* pool = nullptr;
  uint64_t bytes = uint64_t{1} << 30;
  cudaDeviceGetDefaultMemPool(&pool, device);
  cudaMemPoolSetAttribute(pool, kReleaseThreshold, &bytes);
}

}  // namespace

extern "C" void* allocate(size_t bytes, int device, void* stream) {
  if (bytes == 0) return nullptr;
  const std::lock_guard lock(state().mutex);
  const RelaxedCapture relaxed;
  if (!std::exchange(state().pool_is_set, true)) keep_spare_memory(device);
  void* memory = nullptr;
  if (const int error = cudaMallocAsync(&memory, bytes, stream); error != 0) {
    cudaGetLastError();
    throw std::runtime_error(std::string("cudaMallocAsync: ") + cudaGetErrorString(error));
  }
  state().capture_by_address[memory] = capture_on(stream);
  return memory;
}

extern "C" void release(void* memory, size_t /*bytes*/, int /*device*/, void* stream) {
  if (memory == nullptr) return;
  const std::lock_guard lock(state().mutex);
  const RelaxedCapture relaxed;
  const uint64_t capture = state().capture_by_address.extract(memory).mapped();
  if (capture != kNoCapture) {
    // What outlives its capture stays with the graph, which may be replayed on any stream.
    if (capture == capture_on(stream) && cudaFreeAsync(memory, stream) != 0) cudaGetLastError();
    return;
  }
  // A graph cannot free memory that it did not allocate, so that waits for the capture's end.
  state().waiting.emplace_back(memory, stream);
  std::erase_if(state().waiting, [](const auto& entry) {
    if (capture_on(entry.second) != kNoCapture) return false;
    cudaFreeAsync(entry.first, entry.second);
    return true;
  });
}
