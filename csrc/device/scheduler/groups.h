// The arguments of a grouped product, whose work list only the device can make.
#pragma once

#include "core/view.h"

namespace tgemm {

// Which matrix of b each row meets.
struct Groups {
  Indices indices;  // where each group's rows end or, if `by_row`, each row's matrix
  uint32_t count = 0;
  uint32_t matrices = 0;
  bool by_row = false;
  bool zeroes_rest = false;  // of the rows, past the last end
  // The groups, and b with its scales, were complete before the previous kernel let this one start. They can be read
  // while that one ends.
  bool settled = false;
  // If there is one, it starts at 0, and CTAs claim their next unit of work from it.
  uint32_t* claimed = nullptr;
  // The counters of the next kernel, which this one sets to 0.
  uint32_t* to_clear = nullptr;
  uint32_t clear_count = 0;
};

// Each token's weighted sum of the rows of its (token, expert) pairs. An id outside the experts adds nothing.
struct Combine {
  Indices ids;
  const void* weights = nullptr;
  Type weight_type = Type::none;
  const int32_t* places = nullptr;  // of the pairs among the rows, if they are not in order
  const void* rows = nullptr;
  void* out = nullptr;
  Divisor top_k;
  uint32_t experts = 0;
  uint32_t columns = 0;
};

}  // namespace tgemm
