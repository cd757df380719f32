#include "torch/plain_batch.h"

namespace tgemm {
namespace {

constexpr int64_t kUsualTileRows = 128;
// Copying a row takes about as long as multiplying it by this many columns.
constexpr int64_t kColumnsPerCopy = 500;
// What the GPU copies in the time that a small launch takes.
constexpr int64_t kBytesPerLaunch = 4L << 20;
constexpr int64_t kMostExpandedBytes = 256L << 20;

bool is_batched(const Call& call, Slot slot) { return !call.along(slot).batch.empty(); }

// The call as it would be with a matrix of its own in `slot` for each of the output's.
GemmCall as_if_copied(GemmCall call, Slot slot) {
  call.tensors[slot].row_stride = 1;
  call.stack(slot, kOut, call.m);
  call.simplify();
  return call;
}

// Against one weight, the rows of all matrices could fill the same tiles.
bool gains_by_joining_rows(const GemmCall& call) {
  if (is_batched(call, kB)) return false;
  const int64_t joined = as_if_copied(call, kA).m;
  const auto padding = [](int64_t rows) {
    return static_cast<double>(round_up(rows, kUsualTileRows)) / static_cast<double>(rows);
  };
  return (padding(call.m) - padding(joined)) * static_cast<double>(call.n) > kColumnsPerCopy;
}

// Each index beyond a kernel's batch dimensions is a launch.
bool gains_by_expanding(const GemmCall& call) {
  int64_t launches = 1;
  for (size_t i = kBatchDims; i < call.batch.size(); ++i) launches *= call.batch[i].size;
  const int64_t matrix_bytes =
      (is_batched(call, kA) ? call.m * call.k_bytes(kA) : 0) + (is_batched(call, kB) ? call.n * call.k_bytes(kB) : 0);
  if (launches == 1 || matrix_bytes > min(kMostExpandedBytes, launches * kBytesPerLaunch) / call.matrices())
    return false;
  GemmCall expanded = call;
  for (const Slot slot : {kA, kB}) {
    if (is_batched(expanded, slot)) expanded = as_if_copied(expanded, slot);
  }
  return expanded.batch.size() <= kBatchDims;
}

at::Tensor expanded(const at::Tensor& operand, c10::IntArrayRef batch) {
  std::vector<int64_t> shape = batch.vec();
  shape.insert(shape.end(), {operand.size(-2), operand.size(-1)});
  return operand.expand(shape);
}

// The innermost dimensions along which b stays the same count as rows of a.
at::Tensor without_inner_repeats(at::Tensor b) {
  for (int64_t dim = b.dim() - 3; dim >= 0 && (b.stride(dim) == 0 || b.size(dim) == 1); --dim) b = b.narrow(dim, 0, 1);
  return b;
}

}  // namespace

std::optional<GemmArguments> with_plain_batch(const GemmArguments& args, const at::Tensor& out, const GemmCall& call) {
  if (call.batch.empty() || call.grouping || out.numel() == 0 || call.k == 0) return std::nullopt;
  const bool joins = !args.a.is_contiguous() && gains_by_joining_rows(call);
  if (!joins && !gains_by_expanding(call)) return std::nullopt;
  GemmArguments plain = args;
  const c10::IntArrayRef batch = out.sizes().slice(0, out.dim() - int{args.a.dim() > 1} - int{args.b.dim() > 1});
  if (joins) plain.a = args.a.contiguous();
  if (!joins && is_batched(call, kA)) plain.a = expanded(args.a, batch).contiguous();
  if (!joins && is_batched(call, kB)) plain.b = without_inner_repeats(expanded(args.b.mT(), batch)).contiguous().mT();
  return plain;
}

}  // namespace tgemm
