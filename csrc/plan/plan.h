// Problem + device facts -> Plan. Pure functions: no tensors and no CUDA.
#pragma once

#include "abi/sm90.h"
#include "plan/family.h"

namespace tgemm {

constexpr int kMaxParts = 256;

// What the caller asked for. Whatever is empty or 0 is the planner's choice.
struct Request {
  std::optional<Family> family;
  int tile_m = 0;
  int tile_n = 0;
  int teams = 0;
  std::optional<Patch> patch;
  int parts = 0;
  SplitMode split = SplitMode::none;
  bool fast_accum = false;
  bool batch_invariant = false;

  bool operator==(const Request&) const = default;
};

// Sizes are at least 1. The majors are those that the kernel will see, after any repacking.
struct Problem {
  int64_t matrices = 1;
  int64_t m = 1;
  int64_t n = 1;  // of the product, so both halves of a gated weight
  int64_t k = 1;
  Type a = Type::none;
  Type b = Type::none;
  Major a_major = Major::k;
  Major b_major = Major::k;
  bool out_takes_tma = false;
  EpilogueSpec epilogue;
  Request request;

  bool operator==(const Problem&) const = default;
  bool promotes() const { return is_fp8(a) && !request.fast_accum; }
};

struct DeviceFacts {
  int architecture = 0;  // 90 for sm_90
  // How many clusters of each size run at once, if a block takes a whole SM. A cluster cannot span two of the
  // GPU's groups of SMs, so sizes above 2 leave some idle.
  std::array<int, kMaxCluster + 1> resident_clusters{};

  bool operator==(const DeviceFacts&) const = default;
};

struct Plan {
  Family family = Family::sm90;
  Sm90Spec kernel;
  Patch patch;
  int parts = 1;
};

// Whether a kernel exists for this request, operand type and GPU. A plan can be made only if one does.
bool is_built(const Request& request, Type operand, const DeviceFacts& device);

Plan make_plan(const Problem& problem, const DeviceFacts& device);

constexpr TileCounts count_tiles(const Sm90Spec& kernel, int64_t matrices, int64_t m, int64_t n, int64_t k) {
  return {matrices, ceil_div(m, kernel.tile.m), ceil_div(n, kernel.tile.n), ceil_div(k, kernel.step_k())};
}

}  // namespace tgemm
