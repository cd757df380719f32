// `_gemm_results` with `other_weights`: several weights against one a (docs/compile.md).
#pragma once

#include "core/plan.h"
#include "torch/arguments.h"

namespace tgemm {

// A result for each weight, or one for both if the epilogue is gated.
std::vector<at::Tensor> joined_results(const GemmArguments& args);

// That of the one launch, which is an error if there would be several.
Problem problem_of_joined(const GemmArguments& args, int architecture);

}  // namespace tgemm
