// The CUDA driver, opened on first use so that the package imports and compiles kernels where there is none.
#pragma once

#include <cuda.h>

namespace tgemm {

#define TGEMM_DRIVER_FUNCTIONS(X) \
  X(cuCtxGetCurrent)              \
  X(cuCtxSetCurrent)              \
  X(cuDeviceGet)                  \
  X(cuDeviceGetAttribute)         \
  X(cuDeviceGetName)              \
  X(cuDevicePrimaryCtxRetain)     \
  X(cuFuncSetAttribute)           \
  X(cuGetErrorString)             \
  X(cuInit)                       \
  X(cuLaunchKernelEx)             \
  X(cuMemsetD8Async)              \
  X(cuModuleGetFunction)          \
  X(cuModuleLoadData)             \
  X(cuOccupancyMaxActiveClusters) \
  X(cuStreamGetCaptureInfo_v3)    \
  X(cuTensorMapEncodeTiled)       \
  X(cuThreadExchangeStreamCaptureMode)

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name that is being declared
#define TGEMM_DECLARE(name) decltype(&::name) name;
  TGEMM_DRIVER_FUNCTIONS(TGEMM_DECLARE)
#undef TGEMM_DECLARE
};

const Driver& driver();

void check_driver(CUresult result, const char* function);

#define TGEMM_DRIVER(name, ...) ::tgemm::check_driver(::tgemm::driver().name(__VA_ARGS__), #name)

}  // namespace tgemm
