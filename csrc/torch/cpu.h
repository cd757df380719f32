// The CPU implementation: a plain composition of ATen ops, with the rounding of docs/operators.md.
#pragma once

#include "torch/matrices.h"

namespace tgemm::cpu {

void gemm(Views views, Checked checked);
void grouped_gemm(const GemmArguments& args, Views views, const Checked& checked);
void reduce(const at::Tensor& partials, const Views& views, const Checked& checked);
void quantize(const at::Tensor& x, const at::Tensor& q, const at::Tensor& scale, Granularity granularity);

// Each sink's kind, and its values before they are rounded. They broadcast to the output's shape.
std::vector<std::pair<SinkKind, at::Tensor>> run_epilogue(const at::Tensor& sums, const Views& views,
                                                          const Checked& checked);

// Values that copy_ turns into `out` with just the one documented rounding.
at::Tensor convertible(const at::Tensor& y, Type out, const at::Tensor& zero = {});

}  // namespace tgemm::cpu
