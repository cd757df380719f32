// The CUDA driver, opened on first use so that the package imports and compiles kernels where there is none.
#pragma once

#include <cuda.h>

// Every driver has this version, which the header of CUDA 13 no longer declares.
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                                              const CUgraphNode**, size_t*);

namespace tgemm {

// Each with the CUDA version whose driver has it. A missing one is an error only when it is called.
#define TGEMM_DRIVER_FUNCTIONS(X)              \
  X(cuCtxGetCurrent, "12.0")                   \
  X(cuCtxGetId, "12.0")                        \
  X(cuCtxPopCurrent, "12.0")                   \
  X(cuCtxPushCurrent, "12.0")                  \
  X(cuCtxSetCurrent, "12.0")                   \
  X(cuDeviceGet, "12.0")                       \
  X(cuDeviceGetAttribute, "12.0")              \
  X(cuDeviceGetName, "12.0")                   \
  X(cuDevicePrimaryCtxRetain, "12.0")          \
  X(cuFuncSetAttribute, "12.0")                \
  X(cuGetErrorString, "12.0")                  \
  X(cuGraphRetainUserObject, "12.0")           \
  X(cuInit, "12.0")                            \
  X(cuLaunchKernelEx, "12.0")                  \
  X(cuMemsetD8Async, "12.0")                   \
  X(cuModuleGetFunction, "12.0")               \
  X(cuModuleLoadData, "12.0")                  \
  X(cuOccupancyMaxActiveClusters, "12.0")      \
  X(cuStreamGetCaptureInfo_v2, "12.0")         \
  X(cuStreamGetCaptureInfo_v3, "12.3")         \
  X(cuStreamGetCtx, "12.0")                    \
  X(cuTensorMapEncodeTiled, "12.0")            \
  X(cuThreadExchangeStreamCaptureMode, "12.0") \
  X(cuUserObjectCreate, "12.0")

[[noreturn]] void refuse_old_driver(const char* function, const char* version);
void check_driver(CUresult result, const char* function);

template <class Function>
struct DriverFunction {
  Function* function;
  const char* name;
  const char* version;

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (function == nullptr) refuse_old_driver(name, version);
    check_driver(function(arguments...), name);
  }
};

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a name that is being declared
#define TGEMM_DECLARE(name, version) DriverFunction<decltype(::name)> name;
  TGEMM_DRIVER_FUNCTIONS(TGEMM_DECLARE)
#undef TGEMM_DECLARE
};

const Driver& driver();

}  // namespace tgemm
