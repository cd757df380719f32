// Which family of instructions runs a call.
#pragma once

#include "core/plan.h"

namespace tgemm {

// What decides between the families.
struct Needs {
  Type a;
  Type b;
  bool interleaved = false;
  bool block_scales = false;
  bool grouped = false;
  bool gathers = false;
  bool whole_blocks = false;
  int64_t least_term_bytes = 0;  // of as few rows of a as a launch can take
};

// Whether the family has instructions for these operands, on some GPU.
bool takes(Family family, Type a, Type b);

// Whether it has those, and nothing else stands in the way.
bool can_run(Family family, const Needs& needs, const Request& request);

bool runs_on(Family family, int architecture);

// The family that the request names, which is an error if it cannot run the call, or else the fastest.
Family choose_family(const Needs& needs, const Request& request, int architecture);

// Whether the family reads an operand whose M or N is contiguous. Otherwise that one is repacked.
bool transposes(Family family, Type operand);

}  // namespace tgemm
