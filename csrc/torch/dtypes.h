// Between PyTorch's dtypes and ours.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "core/types.h"

namespace tgemm {

// In the order of Type. A 4-bit tensor is a uint8 tensor.
inline constexpr std::array kDtypes{
    at::ScalarType::Undefined, at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn,
    at::kFloat8_e5m2,          at::kInt,    at::kChar,  at::kByte, at::kByte,     at::kByte};

constexpr at::ScalarType dtype_of(Type type) { return kDtypes.at(static_cast<size_t>(type)); }

// Type::none for a dtype that no operator takes.
constexpr Type type_of(at::ScalarType dtype) {
  const auto* const found = std::find(kDtypes.begin(), kDtypes.end(), dtype);
  return found == kDtypes.end() ? Type::none : static_cast<Type>(found - kDtypes.begin());
}

inline Type type_of(const at::Tensor& tensor) { return tensor.defined() ? type_of(tensor.scalar_type()) : Type::none; }

// As Python spells it.
inline std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace tgemm
