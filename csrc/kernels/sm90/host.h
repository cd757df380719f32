// What the table of kernel kinds calls. core/kernel_kinds.h says what each does.
#pragma once

#include "core/kernel_kinds.h"
#include "kernels/sm90/spec.h"

namespace tgemm::sm90 {

inline bool multiplies_terms(const Problem& problem) { return problem.a.type == Type::f32 && !problem.request.tf32; }

// Whether plan text leaves it to the planner which operand comes first.
inline bool is_free_to_swap(const Problem& problem) { return !problem.request.swapped && problem.request.tile_m == 0; }
inline bool may_swap(const Problem& problem) {
  return !multiplies_terms(problem) && problem.can_swap() && (is_free_to_swap(problem) || problem.swaps());
}

bool serves(Family family);
Standing standing(const Problem& problem);
std::span<const MenuEntry> menu();
std::span<const MenuEntry> grouped_menu();
int copy_bytes(const GemmCall& call, Slot slot, Family family, Major major);
std::optional<GemmSpec> configure(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device, std::span<const double> costs);

Standing swapped_standing(const Problem& problem);
std::span<const MenuEntry> swapped_menu();
std::span<const MenuEntry> swapped_grouped_menu();
std::optional<GemmSpec> configure_swapped(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
Standing swapped_dense_standing(const Problem& problem);
std::span<const MenuEntry> swapped_dense_menu();
std::optional<GemmSpec> configure_swapped_dense(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double swapped_microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                            std::span<const double> costs);

Standing terms_standing(const Problem& problem);
std::span<const MenuEntry> terms_menu();
std::span<const MenuEntry> terms_grouped_menu();
std::optional<GemmSpec> configure_terms(GemmSpec draft, const Problem& problem, const DeviceFacts& device);
double terms_microseconds(const Problem& problem, const Plan& plan, const DeviceFacts& device,
                          std::span<const double> costs);
void launch_terms(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params);

Source source(const GemmSpec& spec);
void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params);
void launch_joined(Stream& stream, std::span<const GemmCall> calls, const Plan& plan,
                   std::span<const GemmParams> params);

}  // namespace tgemm::sm90
