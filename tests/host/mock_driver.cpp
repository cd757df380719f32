// A stand-in for libcuda.so.1, of CUDA 12.0. Device 0 is an A100 and device 1 an H100, whose stream 1 belongs to a
// context with 8 SMs that fit no cluster above 2. It launches only what emulation/compiler.cpp made.
#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

namespace {

CUcontext context_of(uintptr_t number) { return reinterpret_cast<CUcontext>(number + 1); }

CUcontext current = context_of(0);

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, misc-unused-parameters)
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext, unsigned long long*) { return CUDA_SUCCESS; }

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
                                              const CUgraphNode**, size_t*) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(dlopen(static_cast<const char*>(image), RTLD_LAZY));
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = module == nullptr ? nullptr : static_cast<CUfunction>(dlsym(module, "launch"));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
  const auto launch = reinterpret_cast<void (*)(unsigned, unsigned, unsigned, void*)>(function);
  if (launch != nullptr) launch(config->gridDimX, config->blockDimX, config->sharedMemBytes, arguments[0]);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  std::strncpy(name, "mock", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 8 + device; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 1593000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    default: *value = 163 * 1024;
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) { return cuCtxPushCurrent(context_of(0)); }

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = context_of(reinterpret_cast<uintptr_t>(stream));
  return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
  const auto size = static_cast<int>(config->attrs[0].value.clusterDim.x);
  *count = current == context_of(0) ? 132 / size : size <= 2 ? 8 / size : 0;
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, misc-unused-parameters)
