#include "core/joining.h"

#include "core/kernel_kinds.h"
#include "core/operands.h"

namespace tgemm {
namespace {

// Nothing if the call needs a pass before its product, slices, or a split through a workspace.
std::optional<Problem> lone_launch(const GemmCall& call, const Request& request, int architecture) {
  constexpr int64_t kMostOutputs = kMaxIndex * kNarrowestTile / (kMaxCluster * kMaxCluster * kMostJoined);
  const auto is_narrow = [&](bool in_blocks, Slot slot) { return in_blocks && call.tensors[slot].type != Type::f32; };
  const bool may_split = request.split_mode == SplitMode::cluster
                             ? request.splits <= kMaxCluster
                             : request.split_mode == SplitMode::none && request.splits <= 1;
  if (!may_split || request.tail_splits > 1 || !call.batch.empty() || call.n == 0 || call.k == 0 ||
      call.m * call.n > kMostOutputs || call.epilogue.zero_a || bits_of(call.tensors[kA].type) > 16 ||
      is_narrow(call.block_scales.a, kScaleA) || is_narrow(call.block_scales.b, kScaleB))
    return std::nullopt;
  Problem problem = problem_of(call, request, architecture);
  if (kind_of(problem.family).launch_joined == nullptr || !direct_layout(call, kA, problem.family) ||
      !direct_layout(call, kB, problem.family))
    return std::nullopt;
  problem.thin.reset();
  return problem;
}

}  // namespace

std::optional<Problem> joined_problem(std::span<const GemmCall> calls, const Request& request, int architecture) {
  std::optional<Problem> joined = lone_launch(calls[0], request, architecture);
  if (!joined || calls.size() > kMostJoined) return std::nullopt;
  const Problem first = *joined;
  joined->n = 0;
  for (size_t i = 0; i < calls.size(); ++i) {
    std::optional<Problem> own = lone_launch(calls[i], request, architecture);
    if (!own) return std::nullopt;
    joined->out_takes_tma &= own->out_takes_tma;
    joined->b_alignment = min(joined->b_alignment, own->b_alignment);
    joined->n += joined->joined.at(i) = own->n;
    // These choose a plan, and every plan is right for any of their values.
    own->n = first.n;
    own->out_takes_tma = first.out_takes_tma;
    own->b_alignment = first.b_alignment;
    if (*own != first) return std::nullopt;
  }
  return joined;
}

std::optional<GemmCall> with_up_apart(const GemmCall& gate, const GemmCall& up, const Request& request,
                                      int architecture) {
  if (!gate.epilogue.apart || gate.epilogue != up.epilogue || gate.block_scales != up.block_scales ||
      gate.group != up.group || !up.batch.empty() || !lone_launch(gate, request, architecture))
    return std::nullopt;
  GemmCall both = gate;
  for (int slot = 0; slot < kSlots; ++slot) {
    if (!belongs_to_columns(slot)) continue;
    Matrix& own = both.tensors.at(slot);
    const Matrix& other = up.tensors.at(slot);
    const auto bytes = static_cast<int64_t>(other.address - own.address);
    // Whatever is aligned in the gate must be so in the other.
    if (own.type != other.type || own.row_stride != other.row_stride || own.column_stride != other.column_stride ||
        bytes % kVectorBytes != 0)
      return std::nullopt;
    if (own.type != Type::none) own.to_up = bytes / bytes_of(own.type);
  }
  return both;
}

}  // namespace tgemm
