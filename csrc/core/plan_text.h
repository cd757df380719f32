// Plans as text: "sm90:tile=128x256,schedule=cooperative,cluster=2x1,split_k=4,split_k_mode=batched". Exported programs
// store it, so a key keeps its meaning for good.
#pragma once

#include "core/plan.h"

namespace tgemm {

std::string to_text(const Plan& plan);

// The hints that name one tile of a kind's menu.
std::string to_text(const Tile& tile, const KernelKind& kind);

// What tuning files know a problem by, so this text never changes: "1x16x4096x4096 sm90 bf16/k bf16/k bf16 gated silu".
std::string to_text(const Problem& problem);

// Throws std::runtime_error for anything but a family's name, with or without well-formed hints.
Request parse_plan(std::string_view text);

}  // namespace tgemm
