#include "runtime/sm90_params.h"

#include "kernels/sm90/tensor_map.h"
#include "runtime/head.h"

namespace tgemm {
namespace {

// `half_rows` is the tile's size along the operand's rows: of each half, for a gated weight.
void describe_operand(const Call& call, Slot slot, Major major, int64_t rows, int half_rows, bool streamed,
                      OperandMaps& maps, OperandParams& params) {
  params.rows = static_cast<uint32_t>(rows);
  for (size_t i = 0; i < call.batch.size(); ++i) {
    const bool broadcast = call.batch[i].stride[slot] == 0;
    params.batch_mask.at[i] = broadcast ? 0 : ~0U;
    if (broadcast) streamed = false;
  }
  params.streamed = streamed;
  const int whole_rows = major == Major::k ? half_rows : kMnMajorBox;
  const int edge_rows = major == Major::k ? static_cast<int>(rows % half_rows) : 0;
  maps.whole = operand_map(call, slot, major, edge_rows == rows ? edge_rows : whole_rows);
  maps.edge = edge_rows == 0 || edge_rows == rows ? maps.whole : operand_map(call, slot, major, edge_rows);
}

// A call whose output is the workspace, with one batch dimension for the splits of all matrices.
Call into_workspace(const Call& product, const Partials& partials) {
  const int64_t row_pitch = partials.view.row_stride;
  Call call{.m = product.m, .n = row_pitch, .epilogue = {.out = product.epilogue.accumulator}};
  call.tensors[kOut] = {reinterpret_cast<uintptr_t>(partials.view.data), call.epilogue.out, row_pitch, 1};
  call.batch.emplace_back(BatchDim{partials.splits * product.matrices()}).stride[kOut] = call.m * row_pitch;
  return call;
}

}  // namespace

Sm90Params sm90_params(const Call& call, const Plan& plan, const Reuse& reuse, const GemmParams& gemm) {
  const GemmSpec& spec = plan.kernel;
  Sm90Params params{.matrices = static_cast<uint32_t>(call.matrices()), .gemm = gemm};
  describe_operand(call, kA, spec.a.major, call.m, spec.tile.m, reuse.a.streamed, params.a_maps, params.a);
  describe_operand(call, kB, spec.b.major, gemm.epilogue.n, spec.out_columns(), reuse.b.streamed, params.b_maps,
                   params.b);
  params.prefetches[0] = l2_prefetch_of(call, kB, plan, gemm.schedule);
  params.prefetches[1] = l2_prefetch_of(call, kA, plan, gemm.schedule);
  if (spec.tma_store) {
    const int row_bytes = staging_row_bytes(spec.epilogue.out, spec.out_columns());
    params.out_map = spec.split_mode == SplitMode::batched ? out_map(into_workspace(call, gemm.partials), row_bytes)
                                                           : out_map(call, row_bytes);
  }
  for (uint32_t column = 0; column < plan.cluster.n; ++column) params.cluster_row_mask |= 1U << column * plan.cluster.m;
  return params;
}

}  // namespace tgemm
