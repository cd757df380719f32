// Which family of instructions runs a call.
#pragma once

#include "core/plan.h"

namespace tgemm {

// Whether the family has instructions for operands of this type, on some GPU.
bool takes(Family family, Type operand);

bool runs_on(Family family, int architecture);

// What decides between the families.
struct Needs {
  Type operand;
  bool interleaved = false;
  bool block_scales = false;
};

// The family that the request names, or else the fastest. Throws std::runtime_error if the named one cannot run it.
Family choose_family(const Needs& needs, const Request& request, int architecture);

// Whether the family reads an operand whose M or N is contiguous. Otherwise that one is repacked.
bool transposes(Family family, Type operand);

}  // namespace tgemm
