// What the table of kernel kinds calls. core/kernel_kinds.h says what each does.
#pragma once

#include "core/kernel_kinds.h"
#include "kernels/thin/spec.h"

namespace tgemm::thin {

bool serves(Family family);
std::span<const MenuEntry> menu();
int tiles_per_sm(const GemmSpec& spec);
int copy_bytes(const GemmCall& call, Slot slot, Family family, Major major);
std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs);
Source source(const GemmSpec& spec);
void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params);

// How many CTAs the compiler must leave registers for on an SM.
int resident_ctas(const GemmSpec& spec);

}  // namespace tgemm::thin
