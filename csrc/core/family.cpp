#include "core/family.h"

#include <stdexcept>

namespace tgemm {
namespace {

constexpr Family kFastestFirst[] = {Family::sm90, Family::sm80, Family::sm75, Family::sm70, Family::wmma, Family::dp4a};

int oldest_architecture(Family family, Type operand) {
  switch (family) {
    case Family::simt: return 0;
    case Family::dp4a: return 61;
    case Family::wmma: return is_integer(operand) ? 72 : 70;
    case Family::sm70: return 70;
    case Family::sm75: return 75;
    case Family::sm80: return is_fp8(operand) ? 89 : 80;
    case Family::sm90: return 90;
  }
  return 0;
}

// Null if there is none.
const char* obstacle(Family family, const Needs& needs, const Request& request) {
  if (!takes(family, needs.operand)) return "has no instructions for these operands";
  if (needs.operand == Type::f32 && family != Family::simt && !request.tf32) {
    return "multiplies float32 as TF32, and PyTorch's matmul precision setting does not allow that";
  }
  if (needs.interleaved && family == Family::sm90) return "takes no interleaved tensors";
  if (needs.block_scales && family == Family::wmma) return "takes no block scales";
  return nullptr;
}

bool has_instructions(Family family, Type operand, int architecture) {
  const int oldest = oldest_architecture(family, operand);
  return family == Family::sm90 ? architecture == oldest : architecture >= oldest;
}

[[noreturn]] void refuse(Family family, const std::string& reason) {
  throw std::runtime_error("tgemm: plan names the family " + name_of(family) + ", which " + reason);
}

}  // namespace

bool takes(Family family, Type operand) {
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

bool runs_on(Family family, int architecture) { return has_instructions(family, Type::f16, architecture); }

Family choose_family(const Needs& needs, const Request& request, int architecture) {
  if (!request.family) {
    for (const Family family : kFastestFirst) {
      if (has_instructions(family, needs.operand, architecture) && obstacle(family, needs, request) == nullptr)
        return family;
    }
    return Family::simt;
  }
  const Family family = *request.family;
  if (const char* const reason = obstacle(family, needs, request)) refuse(family, reason);
  if (!has_instructions(family, needs.operand, architecture)) {
    const std::string oldest = "sm_" + std::to_string(oldest_architecture(family, needs.operand));
    refuse(family, (family == Family::sm90 ? "runs on sm_90 alone" : "takes these operands from " + oldest + " on") +
                       ", but the GPU is sm_" + std::to_string(architecture));
  }
  return family;
}

bool transposes(Family family, Type operand) {
  if (family == Family::simt) return bits_of(operand) >= 32;
  return family >= Family::sm75 && (bits_of(operand) == 16 || operand == Type::f64);
}

}  // namespace tgemm
