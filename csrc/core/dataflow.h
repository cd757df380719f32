// A whole epilogue as data: `gemm`'s own arithmetic, its activation and the caller's program, as the steps from the
// sums of one output element to its sinks. The JIT prints these steps, and the CPU runs them.
#pragma once

#include "core/program.h"

namespace tgemm {

// Which of a tensor's columns, or of the product's, an output column takes.
struct ColumnChoice {
  Halving halving = Halving::none;
  int half = 0;

  auto operator<=>(const ColumnChoice&) const = default;  // NOLINT(modernize-use-nullptr): its 0 is no pointer
};

struct Step : Statement {
  // A value by row or by column is worked out once for a tile, and an element's function is handed the result.
  Extent extent = Extent::tile;
  bool integer = false;
  // Of a load, or a sum.
  Slot slot = kOut;
  Type type = Type::none;
  ColumnChoice columns;
};

struct Dataflow {
  std::vector<Step> steps;  // each is needed
  std::vector<Sink> sinks;
  std::optional<int> out_zero;

  // The steps by row, or by column, that the element's function takes, or else its loads of tiles.
  std::vector<int> inputs(Extent extent) const;
};

Dataflow dataflow_of(const EpilogueSpec& spec);

// With what its dataflow needs of a kernel.
EpilogueSpec with_needs(EpilogueSpec spec);

}  // namespace tgemm
