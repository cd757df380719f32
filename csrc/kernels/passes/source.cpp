#include "kernels/passes/host.h"

namespace tgemm {

std::string name_of(QuantizePass pass) {
  return std::array{"row", "in_parts", "block", "tile", "short_row"}.at(static_cast<size_t>(pass));
}

Source source_of(const ReduceSpec& spec) {
  return Entry{.name = str("tgemm_reduce_", name_of(spec.epilogue.accumulator), label_of(spec.epilogue)),
               .header = "kernels/passes/reduce.cuh",
               .params = "ReduceParams",
               .spec = "ReduceSpec" + code_of(spec),
               .launch_bounds = "kReduceThreads, 1",
               .body = "reduce<kKernel>",
               .preamble = program_source(spec.epilogue)}
      .source();
}

Source source_of(const MergeSpec& spec) {
  return Entry{.name = str("tgemm_merge_", name_of(spec.kind), "_", name_of(spec.type)),
               .header = "kernels/passes/merge.cuh",
               .params = "MergeParams",
               .spec = "MergeSpec" + code_of(spec),
               .launch_bounds = "kMergeThreads, 1",
               .body = "RowMerger<kKernel>::run"}
      .source();
}

Source source_of(const RepackSpec& spec) {
  return Entry{
      .name = str("tgemm_repack_", 8 * spec.element_bytes, "bit", spec.lanes_across_rows ? "_transposing" : ""),
      .header = "kernels/passes/repack.cuh",
      .params = "RepackParams",
      .spec = "RepackSpec" + code_of(spec),
      .launch_bounds = "kRepackThreads",
      .body = "repack<kKernel>"}
      .source();
}

Source source_of(const SplitSpec& spec) {
  return Entry{.name = spec.runs_across_rows ? "tgemm_split_transposing" : "tgemm_split",
               .header = "kernels/passes/split.cuh",
               .params = "SplitParams",
               .spec = "SplitSpec" + code_of(spec),
               .launch_bounds = "kSplitThreads",
               .body = "split<kKernel>"}
      .source();
}

Source source_of(const CastSpec& spec) {
  return Entry{.name = str("tgemm_cast_", name_of(spec.source)),
               .header = "kernels/passes/cast.cuh",
               .params = "CastParams",
               .spec = "CastSpec" + code_of(spec),
               .launch_bounds = "kCastThreads",
               .body = "cast<kKernel>"}
      .source();
}

Source source_of(const QuantizeSpec& spec) {
  return Entry{.name = str("tgemm_quantize_", name_of(spec.pass), "_", name_of(spec.x), "_to_", name_of(spec.q)),
               .header = "kernels/passes/quantize.cuh",
               .params = "QuantizeParams",
               .spec = "QuantizeSpec" + code_of(spec),
               .launch_bounds = "kQuantizeMaxThreads",
               .body = "quantize<kKernel>"}
      .source();
}

Source source_of(const OrderSpec& spec) {
  return Entry{.name = spec.only_counts ? "tgemm_count_pairs" : "tgemm_order_pairs",
               .header = "kernels/passes/pairs.cuh",
               .params = "OrderParams",
               .spec = "OrderSpec" + code_of(spec),
               .launch_bounds = "kOrderThreads",
               .body = "order_pairs<kKernel>"}
      .source();
}

Source source_of(const CombineSpec& spec) {
  return Entry{.name = str("tgemm_combine_", name_of(spec.type)),
               .header = "kernels/passes/pairs.cuh",
               .params = "CombineParams",
               .spec = "CombineSpec" + code_of(spec),
               .launch_bounds = "kCombineThreads, 4",
               .body = "combine_pairs<kKernel>"}
      .source();
}

}  // namespace tgemm
