// The thin kernel's source and arguments.
#include "core/operands.h"
#include "kernels/thin/host.h"
#include "runtime/stream.h"

namespace tgemm::thin {

Source source(const GemmSpec& spec) {
  return Entry{.name = label_of(spec),
               .header = "kernels/thin/kernel.cuh",
               .params = "StridedParams",
               .spec = "GemmSpec" + code_of(spec),
               .launch_bounds = str(kThinThreads, ", ", resident_ctas(spec)),
               .body = "ThinGemm<kKernel>::run",
               .preamble = program_source(spec.epilogue),
               .shared_bytes = thin_shared_bytes(spec)}
      .source();
}

void launch(Stream& stream, const GemmCall& call, const Plan& plan, GemmParams params) {
  const int64_t ctas = ceil_div(int64_t{params.schedule.units}, Teams(plan.kernel).count);
  StridedParams thin{rows_of_k(call, kA), rows_of_k(call, kB), params};
  stream.launch(plan.kernel, source, {ctas, kThinThreads}, &thin);
}

}  // namespace tgemm::thin
