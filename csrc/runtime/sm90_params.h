#pragma once

#include "abi/sm90.h"
#include "plan/reuse.h"
#include "runtime/call.h"

namespace tgemm {

// Adds the Hopper kernel's own arguments, tensor maps above all, to those that every kernel takes.
Sm90Params sm90_params(const Call& call, const Plan& plan, const Reuse& reuse, const GemmParams& gemm);

}  // namespace tgemm
