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

// Every .cuh file and the headers that it includes. setup.py generates the definition.
std::span<const Header> embedded_headers();

struct Binary {
  std::string cubin;
  std::string log;  // with ptxas's count of registers and spills
};

// A newer GPU can run PTX, which then takes the cubin's place.
enum class Output : uint8_t { cubin, ptx };

// Needs no GPU. `architecture` is 90 for sm_90.
Binary compile(const std::string& source, int architecture, Output output = Output::cubin);

// 1300 for 13.0.
int nvrtc_version();

struct CompileCounts {
  int64_t compiled;
  int64_t loaded;
};

CompileCounts compile_counts();

}  // namespace tgemm
