#include "core/plan_text.h"

#include <charconv>
#include <stdexcept>
#include <utility>

namespace tgemm {
namespace {

constexpr int kMaxTileSide = 1024;
constexpr int kMaxSlices = 8;
constexpr size_t kMaxQuoted = 120;

// What stands before and after the first `separator`.
std::pair<std::string_view, std::optional<std::string_view>> cut(std::string_view text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string_view::npos) return {text, std::nullopt};
  return {text.substr(0, at), text.substr(at + 1)};
}

bool read_number(std::string_view text, int highest, int& number) {
  const char* const end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, number);
  return result.ec == std::errc() && result.ptr == end && number >= 1 && number <= highest;
}

bool read_sides(std::string_view text, int highest, int& m, int& n) {
  const auto [first, second] = cut(text, 'x');
  return read_number(first, highest, m) && read_number(second.value_or(""), highest, n);
}

// False for an unknown key, a repeated one or a bad value.
bool read_hint(std::string_view key, std::string_view value, Request& request) {
  if (key == "tile" && request.tile_m == 0) return read_sides(value, kMaxTileSide, request.tile_m, request.tile_n);
  if (key == "teams" && request.consumers == 0) return read_number(value, 2, request.consumers);
  if (key == "slices" && request.slices == 0) return read_number(value, kMaxSlices, request.slices);
  if (key == "split_k" && request.splits == 0) return read_number(value, kMaxSplits, request.splits);
  if (key == "patch" && !request.cluster) {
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
  std::string quoted(text.substr(0, kMaxQuoted));
  // The cut may fall inside a character, and the message must stay valid text.
  std::replace_if(
      quoted.begin(), quoted.end(), [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  throw std::runtime_error("tgemm: plan is '" + quoted + "', expected " + expected);
}

}  // namespace

std::string to_text(const Plan& plan) {
  const Tile& tile = plan.kernel.tile;
  std::string text = name_of(plan.kernel.family) + ":tile=" + std::to_string(tile.m) + "x" + std::to_string(tile.n);
  if (plan.kernel.family == Family::sm90) {
    text += ",teams=" + std::to_string(tile.consumers) + ",patch=" + std::to_string(plan.cluster.m) + "x" +
            std::to_string(plan.cluster.n);
  } else {
    text += ",slices=" + std::to_string(tile.slices);
  }
  text += ",split_k=" + std::to_string(plan.splits);
  if (plan.splits > 1) text += ",split_k_mode=" + name_of(plan.kernel.split_mode);
  return text;
}

std::string to_text(const Problem& problem) {
  const EpilogueSpec& epilogue = problem.epilogue;
  const auto operand = [](const OperandSpec& spec) { return name_of(spec.type) + "/" + name_of(spec.major); };
  const int64_t k = problem.k_bytes * 8 / bits_of(problem.a.type);
  std::string text = std::to_string(problem.matrices) + "x" + std::to_string(problem.m) + "x" +
                     std::to_string(problem.n) + "x" + std::to_string(k) + " " + name_of(problem.family) + " " +
                     operand(problem.a) + " " + operand(problem.b) + " " + name_of(epilogue.out);
  if (problem.promotes()) text += problem.block_scales.any() ? " block_scales" : " promoted";
  if (epilogue.has_c()) text += " c";
  if (epilogue.gated) text += " gated";
  if (epilogue.activation != Activation::none) text += " " + name_of(epilogue.activation);
  if (epilogue.quantize) text += " quantized";
  return text;
}

Request parse_plan(std::string_view text) {
  Request request;
  auto [family, hints] = cut(text, ':');
  request.family = named<Family>(family, kFamilyNames);
  if (!request.family)
    refuse(text, "a family (simt, dp4a, wmma, sm70, sm75, sm80, sm90) or the text of a plan from explain");
  while (hints) {
    const auto [hint, rest] = cut(*hints, ',');
    const auto [key, value] = cut(hint, '=');
    if (!read_hint(key, value.value_or(""), request)) {
      refuse(text,
             "hints, each at most once, out of tile=MxN (1 to 1024), teams=1|2, patch=MxN (up to 8 tiles), "
             "slices=1..8, split_k=1..256 and split_k_mode=serial|batched|cluster");
    }
    hints = rest;
  }
  if (request.split_mode == SplitMode::cluster && request.splits > kMaxCluster)
    refuse(text, "at most 8 parts in a cluster");
  return request;
}

}  // namespace tgemm
