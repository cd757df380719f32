#pragma once

#include "abi/names.h"

namespace tgemm {

// Whether the family has instructions for operands of this type, on some GPU.
constexpr bool takes(Family family, Type operand) {
  const bool bytes = is_integer(operand) && bits_of(operand) == 8;
  switch (family) {
    case Family::simt:
    case Family::sm80: return true;
    case Family::dp4a: return bytes;
    case Family::wmma: return operand == Type::f16 || bytes;
    case Family::sm70: return operand == Type::f16;
    case Family::sm75: return operand == Type::f16 || is_integer(operand);
    case Family::sm90: return operand != Type::f64 && bits_of(operand) != 4;
  }
  return false;
}

}  // namespace tgemm
