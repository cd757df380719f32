// The CPU implementation: a plain composition of ATen ops, with the rounding of docs/operators.md.
#pragma once

#include "torch/matrices.h"

namespace tgemm::cpu {

void gemm(const Matrices& matrices, const Checked& checked);
void reduce(const at::Tensor& partials, const Matrices& matrices, const Checked& checked);
void quantize(const at::Tensor& x, const at::Tensor& q, const at::Tensor& scale, Granularity granularity);

}  // namespace tgemm::cpu
