#pragma once

#include "core/call.h"
#include "core/reuse.h"
#include "kernels/sm90/spec.h"

namespace tgemm {

// Adds the Hopper kernel's own arguments, tensor maps above all, to those that every kernel takes.
Sm90Params sm90_params(const Call& call, const Plan& plan, const Reuse& reuse, const GemmParams& gemm);

}  // namespace tgemm
