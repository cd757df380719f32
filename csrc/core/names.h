// The names of the enumerations, for the host alone: in arguments, plan text and generated source.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "core/types.h"

namespace tgemm {

// Each in the order of its enumeration.
inline constexpr std::array kTypeNames{"none", "f64", "f32", "f16", "bf16", "e4m3",
                                       "e5m2", "i32", "i8",  "u8",  "i4",   "u4"};
inline constexpr std::array kActivationNames{"none", "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"};
inline constexpr std::array kSplitModeNames{"none", "serial", "batched", "cluster"};
inline constexpr std::array kMajorNames{"k", "mn"};
inline constexpr std::array kFamilyNames{"simt", "dp4a", "wmma", "sm70", "sm75", "sm80", "sm90"};

inline std::string name_of(Type type) { return kTypeNames.at(static_cast<size_t>(type)); }
inline std::string name_of(Activation activation) { return kActivationNames.at(static_cast<size_t>(activation)); }
inline std::string name_of(SplitMode mode) { return kSplitModeNames.at(static_cast<size_t>(mode)); }
inline std::string name_of(Major major) { return kMajorNames.at(static_cast<size_t>(major)); }

inline std::string name_of(Family family) { return kFamilyNames.at(static_cast<size_t>(family)); }

template <class Enum, size_t kCount>
std::optional<Enum> named(std::string_view name, const std::array<const char*, kCount>& names) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace tgemm
