// What the planner knows of a GPU, or of the share of one that a context has.
#pragma once

#include <array>
#include <string>

#include "core/spec.h"

namespace tgemm {

struct DeviceFacts {
  int architecture = 0;  // 90 for sm_90
  int shared_bytes = 0;  // the most that a CTA can have
  int l2_bytes = 0;
  double cycles_per_microsecond = 0;  // at the highest clock
  double bytes_per_microsecond = 0;   // device memory's nominal bandwidth
  // How many clusters of each size run at once, if a CTA takes a whole SM, and 0 if none fits. A cluster cannot span
  // two GPCs, so sizes above 2 leave some SMs idle.
  std::array<int, kMaxCluster + 1> resident_clusters{};
  double tensor_rate = 1;  // of an SM, against what its architecture usually has

  bool operator==(const DeviceFacts&) const = default;
  int multiprocessors() const { return resident_clusters[1]; }
  bool has_clusters() const { return architecture == 90; }
  bool fits_cluster(int64_t ctas) const { return ctas <= kMaxCluster && resident_clusters.at(ctas) > 0; }

  // The most that each of `ctas` on one SM can have. From sm_80 on, the driver keeps 1 KiB for each.
  int shared_bytes_for(int ctas) const {
    const int reserved = architecture >= 80 ? 1024 : 0;
    return (shared_bytes + reserved) / ctas - reserved;
  }
};

// 90 for "sm_90". Any other kind of text is an error that names `argument`.
int parse_architecture(const char* argument, const std::string& text);

// The driver does not report it, so it goes by the GPU's name.
double tensor_rate_of(std::string_view gpu);

// A common GPU of that architecture, to plan for one that is not at hand.
DeviceFacts typical_device(int architecture);

}  // namespace tgemm
