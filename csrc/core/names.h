// The names of the enumerations, for the host alone: in arguments, plan text and generated source.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "device/epilogue/spec.h"

namespace tgemm {

// Each in the order of its enumeration.
#define TGEMM_NAME(name, ...) #name,
#define TGEMM_PUBLIC_NAME(name, bits, pack, encoding, public_name, ptx_name) public_name,
#define TGEMM_PTX_NAME(name, bits, pack, encoding, public_name, ptx_name) ptx_name,
#define TGEMM_GATED_NAME(name, gated_name, text) gated_name,
inline constexpr std::array kTypeNames{TGEMM_TYPES(TGEMM_NAME)};
inline constexpr std::array kPublicTypeNames{TGEMM_TYPES(TGEMM_PUBLIC_NAME)};
inline constexpr std::array kPtxTypeNames{TGEMM_TYPES(TGEMM_PTX_NAME)};
inline constexpr std::array kActivationNames{TGEMM_ACTIVATIONS(TGEMM_NAME)};
inline constexpr std::array kGatedActivationNames{TGEMM_ACTIVATIONS(TGEMM_GATED_NAME)};
inline constexpr std::array kSinkNames{TGEMM_SINK_KINDS(TGEMM_NAME)};
inline constexpr std::array kSplitModeNames{"none", "serial", "batched", "cluster"};
inline constexpr std::array kMajorNames{"k", "mn"};
inline constexpr std::array kFamilyNames{"simt", "dp4a", "wmma", "sm70", "sm75", "sm80", "sm90", "thin"};

inline std::string name_of(Type type) { return kTypeNames.at(static_cast<size_t>(type)); }
inline std::string public_name_of(Type type) { return kPublicTypeNames.at(static_cast<size_t>(type)); }
inline std::string ptx_name_of(Type type) { return kPtxTypeNames.at(static_cast<size_t>(type)); }
inline std::string name_of(Activation activation) { return kActivationNames.at(static_cast<size_t>(activation)); }
inline std::string name_of(SinkKind kind) { return kSinkNames.at(static_cast<size_t>(kind)); }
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
