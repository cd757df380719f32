#include "runtime/driver.h"

#include <dlfcn.h>

#include "core/messages.h"

namespace tgemm {
namespace {

Driver open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail("cannot open the CUDA driver, libcuda.so.1");
    // cuda.h turns some names into versioned ones, which the second macro sees.
#define TGEMM_SYMBOL(name) #name
#define TGEMM_FIND(name, version) \
  {reinterpret_cast<decltype(&::name)>(dlsym(library, TGEMM_SYMBOL(name))), #name, version},
  return {TGEMM_DRIVER_FUNCTIONS(TGEMM_FIND)};
#undef TGEMM_FIND
#undef TGEMM_SYMBOL
}

}  // namespace

const Driver& driver() {
  static const Driver opened = open_driver();
  return opened;
}

void refuse_old_driver(const char* function, const char* version) {
  fail("the CUDA driver has no ", function, ": this GPU needs a driver for CUDA ", version, " or later");
}

void check_driver(CUresult result, const char* function) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString.function(result, &text);
  fail(function, " failed: ", text != nullptr ? text : "unknown error", " (", result, ")");
}

}  // namespace tgemm
