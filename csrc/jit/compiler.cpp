#include "jit/compiler.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <nvrtc.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "jit/disk_cache.h"

namespace tgemm {
namespace {

std::atomic<int64_t> compiled_count{0};
std::atomic<int64_t> loaded_count{0};

void check(nvrtcResult result) {
  TORCH_CHECK(result == NVRTC_SUCCESS, "tgemm: NVRTC failed: ", nvrtcGetErrorString(result));
}

void check_supported(int architecture) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> supported(count);
  check(nvrtcGetSupportedArchs(supported.data()));
  TORCH_CHECK(std::find(supported.begin(), supported.end(), architecture) != supported.end(),
              "tgemm: the installed NVRTC, of CUDA ", nvrtc_version() / 100, ".", nvrtc_version() % 100,
              ", cannot compile for sm_", architecture, ". Install a PyTorch that is built for ",
              architecture < supported.front() ? "CUDA 12" : "a newer CUDA", ", and then tgemm again");
}

std::vector<std::string> options_for(int architecture, Output output) {
  // The "a" unlocks wgmma and setmaxnreg. Functions without a mark are device functions, so abi/ needs no macros.
  std::vector<std::string> options{c10::str("--gpu-architecture=", output == Output::ptx ? "compute_" : "sm_",
                                            architecture, architecture == 90 ? "a" : ""),
                                   "--std=c++20", "--device-as-default-execution-space", "--fmad=false",
                                   "--ptxas-options=--verbose"};
  // NVRTC's own cache would start the driver, and return a cubin without its log.
  if (nvrtc_version() >= 1209) options.emplace_back("--no-cache");
  return options;
}

Binary run_nvrtc(const std::string& source, const std::vector<std::string>& options, Output output) {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : embedded_headers()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> flags(options.size());
  std::transform(options.begin(), options.end(), flags.begin(),
                 [](const std::string& option) { return option.c_str(); });

  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                           names.data()));
  const auto destroy = c10::make_scope_exit([&] { nvrtcDestroyProgram(&program); });
  const nvrtcResult result = nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());

  Binary binary;
  size_t size = 0;
  check(nvrtcGetProgramLogSize(program, &size));
  binary.log.resize(size);
  check(nvrtcGetProgramLog(program, binary.log.data()));
  binary.log.resize(binary.log.find('\0'));  // NVRTC ends it with one zero byte or more
  TORCH_CHECK(result == NVRTC_SUCCESS, "tgemm: a kernel did not compile: ", nvrtcGetErrorString(result), "\n",
              binary.log);
  check((output == Output::ptx ? nvrtcGetPTXSize : nvrtcGetCUBINSize)(program, &size));
  binary.cubin.resize(size);
  check((output == Output::ptx ? nvrtcGetPTX : nvrtcGetCUBIN)(program, binary.cubin.data()));
  return binary;
}

}  // namespace

int nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  return major * 100 + minor;
}

Binary compile(const std::string& source, int architecture, Output output) {
  check_supported(architecture);
  const std::vector<std::string> options = options_for(architecture, output);
  std::string inputs = c10::str(nvrtc_version(), "\n", c10::Join(" ", options), "\n", source);
  for (const Header& header : embedded_headers()) inputs += c10::str("\n//// ", header.name, "\n", header.text);

  const CacheEntry entry(inputs);
  if (std::optional<Binary> stored = entry.read()) {
    ++loaded_count;
    return *std::move(stored);
  }
  Binary binary = run_nvrtc(source, options, output);
  ++compiled_count;
  entry.write(binary);
  return binary;
}

CompileCounts compile_counts() { return {compiled_count, loaded_count}; }

}  // namespace tgemm
