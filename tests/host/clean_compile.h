// Compiles kernels from the headers on disk, as the library does from its embedded ones. Run it in csrc/.
#pragma once

#include <deque>
#include <filesystem>
#include <fstream>
#include <vector>

#include "expect.h"
#include "jit/compiler.h"
#include "kernels/passes/host.h"

// NOLINTNEXTLINE(misc-definitions-in-headers): each test is one file, and the compiler's own needs this symbol
std::span<const tgemm::Header> tgemm::embedded_headers() {
  static std::deque<std::string> strings;
  static std::vector<Header> headers;
  if (!headers.empty()) return headers;
  for (const char* folder : {"core", "device", "kernels"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_directory()) continue;
      std::ifstream file(entry.path());
      headers.push_back(
          {strings.emplace_back(entry.path()).c_str(),
           strings.emplace_back(std::istreambuf_iterator(file), std::istreambuf_iterator<char>()).c_str()});
    }
  }
  return headers;
}

inline void expect_clean(const tgemm::Source& source, int architecture) {
  const std::string log = tgemm::compile(source.text, architecture).log;
  expect(log.find(" 0 bytes stack frame, 0 bytes spill stores") != std::string::npos, log);
  // C75xx says that wgmma was serialised or setmaxnreg ignored.
  expect(log.find("C75") == std::string::npos, log);
  // CUDA 12.8 begins with a notice that such a GPU is deprecated, which no option turns off.
  const bool notice = log.starts_with("nvrtc: warning: Architectures prior to");
  expect(log.find("warning", notice ? log.find('\n') : 0) == std::string::npos, log);
}
