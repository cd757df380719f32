// Between PyTorch's dtypes and ours.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "core/names.h"

namespace tgemm {

// As Python spells it.
inline std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

// A packed tensor is a uint8 tensor.
inline at::ScalarType dtype_of(Type type) {
  static const auto dtypes = [] {
    std::array<at::ScalarType, kTypeNames.size()> by_type{};
    for (size_t i = 0; i < by_type.size(); ++i)
      by_type[i] = is_packed(static_cast<Type>(i)) ? at::kByte : at::ScalarType::Undefined;
    for (const auto& [name, dtype] : c10::getStringToDtypeMap()) {
      const std::optional<Type> own = named<Type>(name, kPublicTypeNames);
      if (own && own != Type::none && !is_packed(*own)) by_type[static_cast<size_t>(*own)] = dtype;
    }
    return by_type;
  }();
  return dtypes[static_cast<size_t>(type)];
}

// Type::none for a dtype that no argument takes.
inline Type scale_type_of(at::ScalarType dtype) {
  for (size_t i = 0; i < kTypeNames.size(); ++i) {
    const auto type = static_cast<Type>(i);
    if (!is_packed(type) && dtype_of(type) == dtype) return type;
  }
  return Type::none;
}

// Also Type::none for e8m0, which only a scale may have.
inline Type type_of(at::ScalarType dtype) {
  const Type type = scale_type_of(dtype);
  return facts_of(type).encoding == Encoding::power_of_two ? Type::none : type;
}

inline Type type_of(const at::Tensor& tensor) { return tensor.defined() ? type_of(tensor.scalar_type()) : Type::none; }

}  // namespace tgemm
