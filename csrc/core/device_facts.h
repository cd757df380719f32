#pragma once

#include <array>
#include <string>

#include "core/spec.h"

namespace tgemm {

struct DeviceFacts {
  int architecture = 0;  // 90 for sm_90
  int shared_bytes = 0;  // the most that a block can have
  // How many clusters of each size run at once, if a block takes a whole SM. A cluster cannot span two of the
  // GPU's groups of SMs, so sizes above 2 leave some idle.
  std::array<int, kMaxCluster + 1> resident_clusters{};

  bool operator==(const DeviceFacts&) const = default;
  int multiprocessors() const { return resident_clusters[1]; }
  bool has_clusters() const { return architecture == 90; }
};

// 90 for "sm_90". Throws std::runtime_error, which names `argument`, for any other kind of text.
int parse_architecture(const char* argument, const std::string& text);

// A common GPU of that architecture, to plan for one that is not at hand.
DeviceFacts typical_device(int architecture);

}  // namespace tgemm
