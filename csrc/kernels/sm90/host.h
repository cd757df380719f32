// What the table of kernel kinds calls. core/kernel_kinds.h says what each does.
#pragma once

#include "core/kernel_kinds.h"
#include "kernels/sm90/spec.h"

namespace tgemm::sm90 {

bool serves(Family family);
std::span<const MenuEntry> menu();
std::span<const MenuEntry> grouped_menu();
int copy_bytes(const GemmCall& call, Slot slot, Family family, Major major);
std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs);

std::span<const MenuEntry> swapped_menu();
std::span<const MenuEntry> swapped_grouped_menu();
std::optional<GemmSpec> configure_swapped(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
std::span<const MenuEntry> swapped_dense_menu();
std::optional<GemmSpec> configure_swapped_dense(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double swapped_microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                            std::span<const double> costs);

Source source(const GemmSpec& spec);
void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params);

}  // namespace tgemm::sm90
