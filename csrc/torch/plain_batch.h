// Batches whose strides would make a product far slower than a copy of its operands does.
#pragma once

#include "core/call.h"
#include "torch/arguments.h"

namespace tgemm {

// The arguments with such operands copied, if there are any. `call` is that of `args`.
std::optional<GemmArguments> with_plain_batch(const GemmArguments& args, const at::Tensor& out, const GemmCall& call);

}  // namespace tgemm
