// Source -> cubin, through NVRTC and the disk cache.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace tgemm {

struct Header {
  const char* name;
  const char* text;
};

// The files of abi/ and kernels/. setup.py generates the definition.
std::span<const Header> embedded_headers();

struct Binary {
  std::string cubin;
  std::string log;  // with ptxas's count of registers and spills
};

// Needs no GPU. `architecture` is 90 for sm_90.
Binary compile(const std::string& source, int architecture);

struct CompileCounts {
  int64_t compiled;
  int64_t loaded;
};

CompileCounts compile_counts();

}  // namespace tgemm
