// The multistage kernel's source and arguments.
#include "core/operands.h"
#include "kernels/multistage/host.h"
#include "runtime/stream.h"

namespace tgemm::multistage {

Source source(const GemmSpec& spec) {
  return Entry{.name = label_of(spec),
               .header = "kernels/multistage/kernel.cuh",
               .params = "StridedParams",
               .spec = "GemmSpec" + code_of(spec),
               .launch_bounds = str(spec.tile.threads(), ", 1"),
               .body = "MultistageGemm<kKernel>::run",
               .preamble = program_source(spec.epilogue),
               .shared_bytes = MultistageMemory(spec).total}
      .source();
}

void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  const int cluster = plan.kernel.split_mode == SplitMode::cluster ? plan.splits : 1;
  StridedParams multistage{rows_of_k(call, kA), rows_of_k(call, kB), params};
  stream.launch(plan.kernel, source, {params.schedule.units, plan.kernel.tile.threads(), cluster}, &multistage);
}

}  // namespace tgemm::multistage
