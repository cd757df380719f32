#include "runtime/driver.h"

#include <c10/util/Exception.h>
#include <dlfcn.h>

namespace tgemm {
namespace {

void* find(void* library, const char* name) {
  void* const function = dlsym(library, name);
  TORCH_CHECK(function != nullptr, "tgemm: the CUDA driver has no ", name,
              ": it needs a driver for CUDA 12.3 or later");
  return function;
}

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  TORCH_CHECK(library != nullptr, "tgemm: cannot open the CUDA driver, libcuda.so.1");
  // cuda.h turns some names into versioned ones, which C10_STRINGIZE expands.
#define TGEMM_FIND(name) reinterpret_cast<decltype(&::name)>(find(library, C10_STRINGIZE(name))),
  return {TGEMM_DRIVER_FUNCTIONS(TGEMM_FIND)};
#undef TGEMM_FIND
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void check_driver(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  TORCH_CHECK(false, "tgemm: ", function, " failed: ", text != nullptr ? text : "unknown error", " (", result, ")");
}

}  // namespace tgemm
