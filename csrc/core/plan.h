// Problem + device facts -> Plan. Pure functions: no tensors and no CUDA.
#pragma once

#include <span>
#include <vector>

#include "core/device_facts.h"
#include "core/names.h"

namespace tgemm {

struct KernelKind;

constexpr int kMaxSplits = 256;

// What the caller asked for. Whatever is empty or 0 is the planner's choice.
struct Request {
  std::optional<Family> family;
  int tile_m = 0;
  int tile_n = 0;
  int consumers = 0;
  int slices = 0;
  std::optional<bool> swapped;
  std::optional<ClusterShape> cluster;
  int splits = 0;
  int tail_splits = 0;
  SplitMode split_mode = SplitMode::none;
  bool split_is_hint = true;  // from plan text, which may have been made on another GPU
  bool tf32 = false;
  bool fast_accum = false;
  bool batch_invariant = false;

  bool operator==(const Request&) const = default;
};

// Another family's view of the operands, and how many fewer bytes it would have to repack first.
struct Contender {
  OperandSpec a, b;
  int64_t spared_bytes = 0;

  bool operator==(const Contender&) const = default;
};

// Sizes are at least 1. The operands are as the kernel will see them, after any repacking.
struct Problem {
  int64_t matrices = 1;
  int64_t m = 1;
  int64_t n = 1;  // of the product, so both halves of a gated weight
  int64_t k = 1;
  Family family = Family::simt;
  OperandSpec a, b;
  // The largest power of two, up to a cache line, that each row of a and of b starts on.
  uint8_t a_alignment = kCacheLine;
  uint8_t b_alignment = kCacheLine;
  uint8_t scale_alignment = kVectorBytes;  // the same, up to a vector, for a low-bit weight's K-major scales

  bool out_takes_tma = false;
  BlockScaleSpec block_scales;
  EpilogueSpec epilogue;
  Request request;
  // The matrices share the m rows, in a way that only the device knows. Each row may name its own.
  bool grouped = false;
  bool by_row = false;
  bool combines = false;
  // The N of each product of a joined launch, and zeros.
  std::array<int64_t, kMostJoined> joined{};
  // Where they compete with the family's own kernel: the thin one, and float32 as terms on Hopper.
  std::optional<Contender> thin, terms;

  bool operator==(const Problem&) const = default;

  constexpr bool is_joined() const { return joined[0] != 0; }
  const std::optional<Contender>& contender(Family other) const { return other == Family::thin ? thin : terms; }

  // With fp8 inputs, a low-bit weight's group scales are applied by promoting, so fast_accum cannot skip that.
  bool promotes() const {
    const bool fast = request.fast_accum && !is_low_bit(a.type, b.type);
    return block_scales.any() || (is_fp8(a.type) && !fast && !is_scalar(family));
  }

  // Only the swapped mainloop dequantises, and it transposes a float32 weight alone.
  bool can_swap() const { return a.major == Major::k && (b.major == Major::k || b.type == Type::f32); }
  bool swaps() const { return is_low_bit(a.type, b.type) || (request.swapped.value_or(false) && can_swap()); }
};

struct Plan {
  const KernelKind* kind = nullptr;
  GemmSpec kernel;
  int tile_rows = 0;  // where the kernel leaves that to the launch
  ClusterShape cluster;
  int splits = 1;       // of every tile
  int tail_splits = 1;  // of the tiles that whole waves leave over, if no other is split

  constexpr Tile tile() const {
    Tile launched = kernel.tile;
    if (kernel.varies_by_launch()) launched.m = static_cast<int16_t>(tile_rows);
    return launched;
  }
};

// The plans that fit the request best. The planner takes the one that its model times fastest; tuning measures them.
std::vector<Plan> candidates(const Problem& problem, const DeviceFacts& device);

// By the plan's model. `costs`, unless empty, replace its constants.
double microseconds_of(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                       std::span<const double> costs = {});

Plan make_plan(const Problem& problem, const DeviceFacts& device);

constexpr TileCounts count_tiles(const Plan& plan, int64_t matrices, int64_t m, int64_t n, int64_t k) {
  return {matrices, ceil_div(m, plan.tile().m), ceil_div(n, plan.tile().n), ceil_div(k, plan.kernel.k_tile())};
}

constexpr TileCounts count_tiles(const Plan& plan, const Problem& problem) {
  TileCounts tiles = count_tiles(plan, problem.matrices, problem.m, problem.is_joined() ? 0 : problem.n, problem.k);
  for (const int64_t n : problem.joined) tiles.columns += round_up(ceil_div(n, plan.tile().n), plan.cluster.n);
  return tiles;
}

}  // namespace tgemm
