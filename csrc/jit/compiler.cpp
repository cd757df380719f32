#include "jit/compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "core/messages.h"
#include "jit/disk_cache.h"

namespace tgemm {
namespace {

std::atomic<int64_t> compiled_count{0};
std::atomic<int64_t> loaded_count{0};

void check(nvrtcResult result) {
  if (result != NVRTC_SUCCESS) fail("NVRTC failed: ", nvrtcGetErrorString(result));
}

// The newest that NVRTC knows and the GPU runs: code for one minor version runs on the later ones of its major version.
int target_for(int architecture) {
  int count = 0;
  check(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> supported(count);
  check(nvrtcGetSupportedArchs(supported.data()));
  // Code for a Jetson Thor, which was sm_101 before CUDA 13, runs on nothing else.
  constexpr int kThor = 101;
  for (int target = architecture; target / 10 == architecture / 10; --target) {
    const bool known = std::find(supported.begin(), supported.end(), target) != supported.end();
    if (known && (target != kThor || target == architecture)) return target;
  }
  fail("the installed NVRTC, of CUDA ", nvrtc_version() / 100, ".", nvrtc_version() % 100, ", cannot compile for sm_",
       architecture, ". Install a PyTorch that is built for ",
       architecture < supported.front() ? "CUDA 12" : "a newer CUDA", ", and then tgemm again");
}

std::vector<std::string> options_for(int architecture, Output output) {
  // The "a" unlocks wgmma and setmaxnreg. Functions without a mark are device functions, so shared headers need no
  // macros.
  std::vector<std::string> options{str("--gpu-architecture=", output == Output::ptx ? "compute_" : "sm_", architecture,
                                       architecture == 90 ? "a" : ""),
                                   "--std=c++20", "--device-as-default-execution-space", "--fmad=false",
                                   "--ptxas-options=--verbose"};
  // NVRTC's own cache would start the driver, and return a cubin without its log.
  if (nvrtc_version() >= 1209) options.emplace_back("--no-cache");
  return options;
}

// NVRTC opens this library by its bare name, which a program finds only if Python or a toolkit has put it on the path.
void load_builtins() {
  Dl_info nvrtc{};
  dladdr(reinterpret_cast<void*>(&nvrtcVersion), &nvrtc);
  const std::string name = str("libnvrtc-builtins.so.", nvrtc_version() / 100, ".", nvrtc_version() % 100);
  dlopen(std::filesystem::path(nvrtc.dli_fname).replace_filename(name).c_str(), RTLD_NOW);
}

// NVRTC is given no others, so a kernel depends on no others.
void add_headers_of(std::string_view text, std::vector<Header>& headers) {
  const std::string_view includes = text.substr(0, text.find('\n', text.rfind("#include") + 1));
  for (const Header& header : embedded_headers()) {
    const bool is_new = std::ranges::find(headers, header.name, &Header::name) == headers.end();
    if (!is_new || includes.find(header.name) == std::string_view::npos) continue;
    headers.push_back(header);
    add_headers_of(header.text, headers);
  }
}

Binary run_nvrtc(const std::string& source, const std::vector<Header>& headers, const std::vector<std::string>& options,
                 Output output) {
  static std::once_flag builtins;
  std::call_once(builtins, load_builtins);
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> flags(options.size());
  std::transform(options.begin(), options.end(), flags.begin(),
                 [](const std::string& option) { return option.c_str(); });

  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()), texts.data(),
                           names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> destroy(&program, nvrtcDestroyProgram);
  const nvrtcResult result = nvrtcCompileProgram(program, static_cast<int>(flags.size()), flags.data());

  Binary binary;
  size_t size = 0;
  check(nvrtcGetProgramLogSize(program, &size));
  binary.log.resize(size);
  check(nvrtcGetProgramLog(program, binary.log.data()));
  binary.log.resize(binary.log.find('\0'));  // NVRTC ends it with one zero byte or more
  if (result != NVRTC_SUCCESS) fail("a kernel did not compile: ", nvrtcGetErrorString(result), "\n", binary.log);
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
  const std::vector<std::string> options = options_for(target_for(architecture), output);
  std::string setting = std::to_string(nvrtc_version());
  for (const std::string& option : options) setting += " " + option;
  std::vector<Header> headers;
  add_headers_of(source, headers);
  for (const Header& header : headers) setting += str("\n//// ", header.name, "\n", header.text);

  const CacheEntry entry(setting, source);
  if (std::optional<Binary> stored = entry.read()) {
    ++loaded_count;
    return *std::move(stored);
  }
  Binary binary = run_nvrtc(source, headers, options, output);
  ++compiled_count;
  entry.write(binary);
  return binary;
}

CompileCounts compile_counts() { return {compiled_count, loaded_count}; }

}  // namespace tgemm
