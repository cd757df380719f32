#include "core/plan_text.h"

#include "core/dataflow.h"
#include "core/family.h"
#include "core/kernel_kinds.h"
#include "core/messages.h"
#include "core/text.h"

namespace tgemm {
namespace {

constexpr int kMaxTileSide = 1024;
constexpr int kMaxSlices = 128;

// Indexed by the number of consumers, less one.
constexpr std::array kScheduleNames{"cooperative", "pingpong"};

bool read_number(std::string_view text, int highest, int& number) {
  number = number_in<int>(text).value_or(0);
  return number >= 1 && number <= highest;
}

bool read_sides(std::string_view text, int highest, int& m, int& n) {
  const auto [first, second] = cut(text, 'x');
  return read_number(first, highest, m) && read_number(second.value_or(""), highest, n);
}

// False for an unknown key, a repeated one or a bad value. `teams` and `patch` are older names of `schedule` and
// `cluster`.
bool read_hint(std::string_view key, std::string_view value, Request& request) {
  if (key == "tile" && request.tile_m == 0) return read_sides(value, kMaxTileSide, request.tile_m, request.tile_n);
  if (key == "schedule" && request.consumers == 0) {
    request.consumers = named<int>(value, kScheduleNames).value_or(-1) + 1;
    return request.consumers != 0;
  }
  if (key == "teams" && request.consumers == 0) return read_number(value, 2, request.consumers);
  if (key == "slices" && request.slices == 0) return read_number(value, kMaxSlices, request.slices);
  if (key == "split_k" && request.splits == 0) return read_number(value, kMaxSplits, request.splits);
  if (key == "swap" && !request.swapped) {
    request.swapped = value == "1";
    return value == "0" || value == "1";
  }
  if (key == "tail_split" && request.tail_splits == 0) return read_number(value, kMaxSplits, request.tail_splits);
  if ((key == "cluster" || key == "patch") && !request.cluster) {
    int m = 0;
    int n = 0;
    if (!read_sides(value, kMaxCluster, m, n) || m * n > kMaxCluster) return false;
    request.cluster = ClusterShape{static_cast<uint32_t>(m), static_cast<uint32_t>(n)};
    return true;
  }
  if (key == "split_k_mode" && request.split_mode == SplitMode::none) {
    request.split_mode = named<SplitMode>(value, kSplitModeNames).value_or(SplitMode::none);
    return request.split_mode != SplitMode::none;
  }
  return false;
}

[[noreturn]] void refuse(std::string_view text, const char* expected) {
  fail("plan is '", printable(text), "', expected ", expected);
}

}  // namespace

std::string to_text(const Tile& tile, const KernelKind& kind) {
  const std::string sides = str("tile=", tile.m, "x", tile.n);
  if (kind.swap != Swap::no) return str(sides, ",slices=", int{tile.slices}, ",swap=1");
  if (kind.multicasts) return str(sides, ",schedule=", kScheduleNames.at(tile.consumers - 1));
  return str(sides, ",slices=", int{tile.slices});
}

std::string to_text(const Plan& plan) {
  return str(name_of(plan.kernel.family), ":", to_text(plan.tile(), *plan.kind),
             plan.kind->multicasts ? str(",cluster=", plan.cluster.m, "x", plan.cluster.n) : "",
             ",split_k=", plan.splits, plan.splits > 1 ? ",split_k_mode=" + name_of(plan.kernel.split_mode) : "",
             plan.tail_splits > 1 ? str(",tail_split=", plan.tail_splits) : "");
}

std::string to_text(const Problem& problem) {
  const EpilogueSpec& epilogue = problem.epilogue;
  const auto operand = [&](const OperandSpec& spec) {
    // Tuning files know such a weight as the plain mainloop takes it, repacked.
    return name_of(spec.type) + "/" + name_of(transposes(problem.family, spec.type) ? spec.major : Major::k);
  };
  std::string text = std::to_string(problem.matrices) + "x" + std::to_string(problem.m) + "x" +
                     std::to_string(problem.n) + "x" + std::to_string(problem.k) + " " + name_of(problem.family) + " " +
                     operand(problem.a) + " " + operand(problem.b) + " " + name_of(epilogue.out);
  if (problem.promotes()) text += problem.block_scales.any() ? " block_scales" : " promoted";
  if (problem.b.scale != Type::none) text += str(" groups=", int{problem.b.group}, "/", name_of(problem.b.scale));
  if (problem.b.zero != Type::none) text += " zero_b";
  if (epilogue.has_c()) text += " c";
  if (epilogue.gated) text += " gated";
  if (epilogue.activation != Activation::none) text += " " + name_of(epilogue.activation);
  if (epilogue.quantize) text += " quantized";
  if (epilogue.user.any()) {
    const EpilogueNeeds needs = with_needs(epilogue).needs;
    text += str(" epilogue=", int{needs.heavy_steps}, "/", int{needs.tile_bytes},
                epilogue.alternating ? "/alternating" : "");
  }
  if (!epilogue.only_fills_out()) text += str(" sinks=", int{epilogue.stores}, "/", int{epilogue.reductions});
  if (problem.is_joined()) text += " joined";
  if (epilogue.apart) text += " apart";
  if (problem.grouped) text += " grouped";
  return text;
}

Request parse_plan(std::string_view text) {
  Request request;
  auto [family, hints] = cut(text, ':');
  request.family = named<Family>(family, kFamilyNames);
  if (!request.family)
    refuse(text, "a family (simt, dp4a, wmma, sm70, sm75, sm80, sm90, thin) or the text of a plan from explain");
  while (hints) {
    const auto [hint, rest] = cut(*hints, ',');
    const auto [key, value] = cut(hint, '=');
    if (!read_hint(key, value.value_or(""), request)) {
      refuse(
          text,
          "hints, each at most once, out of tile=MxN (1 to 1024), schedule=cooperative|pingpong, cluster=MxN (up to 8 "
          "tiles), swap=0|1, slices=1..128, split_k=1..256, split_k_mode=serial|batched|cluster and tail_split=1..256");
    }
    hints = rest;
  }
  if (request.split_mode == SplitMode::cluster && request.splits > kMaxCluster)
    refuse(text, "at most 8 splits in a cluster");
  return request;
}

}  // namespace tgemm
