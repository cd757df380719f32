#include "core/kernel_kinds.h"

#include "core/messages.h"
#include "kernels/multistage/host.h"
#include "kernels/sm90/host.h"
#include "kernels/thin/host.h"

namespace tgemm {
namespace {

int one_tile(const GemmSpec& /*spec*/) { return 1; }
std::span<const MenuEntry> no_menu() { return {}; }

Standing always(const Problem& /*problem*/) { return Standing::competes; }

constexpr KernelKind kKinds[] = {
    {"sm90_swapped", sm90::serves, sm90::swapped_standing, sm90::swapped_menu, sm90::swapped_grouped_menu,
     Swap::any_weight, true, one_tile, sm90::copy_bytes, sm90::configure_swapped, sm90::swapped_microseconds,
     sm90::source, sm90::launch, sm90::launch_joined},
    {"sm90", sm90::serves, sm90::standing, sm90::menu, sm90::grouped_menu, Swap::no, true, one_tile, sm90::copy_bytes,
     sm90::configure, sm90::microseconds, sm90::source, sm90::launch, sm90::launch_joined},
    {"sm90_swapped_dense", sm90::serves, sm90::swapped_dense_standing, sm90::swapped_dense_menu, no_menu, Swap::dense,
     true, one_tile, sm90::copy_bytes, sm90::configure_swapped_dense, sm90::microseconds, sm90::source, sm90::launch,
     sm90::launch_joined},
    {"sm90_terms", sm90::serves, sm90::terms_standing, sm90::terms_menu, sm90::terms_grouped_menu, Swap::dense, true,
     one_tile, sm90::copy_bytes, sm90::configure_terms, sm90::terms_microseconds, sm90::source, sm90::launch_terms},
    {"multistage", multistage::serves, always, multistage::menu, multistage::menu, Swap::no, false, one_tile,
     multistage::copy_bytes, multistage::configure, multistage::microseconds, multistage::source, multistage::launch},
    {"thin", thin::serves, always, thin::menu, no_menu, Swap::no, false, thin::tiles_per_sm, thin::copy_bytes,
     thin::configure, thin::microseconds, thin::source, thin::launch},
};

}  // namespace

std::span<const KernelKind> kernel_kinds() { return kKinds; }

const KernelKind& kind_of(Family family, Swap swap) {
  for (const KernelKind& kind : kKinds) {
    if (kind.serves(family) && kind.swap == swap) return kind;
  }
  if (swap != Swap::no) return kind_of(family);
  fail("no kernel serves the family ", name_of(family));
}

}  // namespace tgemm
