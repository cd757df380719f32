#pragma once

#include "core/call.h"
#include "runtime/stream.h"

namespace tgemm {

// Copies those of a and b that the family cannot read as they lie, and points `call` at the copies, which it returns.
std::array<c10::DataPtr, 2> repack_operands(Stream& stream, Call& call, Family family);

}  // namespace tgemm
