// A checked call's tensors, all seen in one way: as [batch..., rows, columns], with 1 for what a tensor lacks.
#pragma once

#include "core/call.h"
#include "torch/check.h"

namespace tgemm {

class Matrices {
 public:
  Matrices(const GemmArguments& args, const at::Tensor& out, const Checked& checked);
  Matrices(const ReduceArguments& args, const at::Tensor& out, const Checked& checked);

  // A view of the tensor, [runs, rows, columns] if it is interleaved. Undefined for one that is absent or not read.
  at::Tensor operator[](Slot slot) const;

  // Simplified. Meta tensors count as starting on an aligned address.
  Call call() const;
  GemmCall gemm_call() const;

 private:
  Matrices(const EpilogueArguments& args, const at::Tensor& out, const Checked& checked);

  void set(Slot slot, const at::Tensor& tensor) { tensors_[slot] = tensor.defined() ? &tensor : nullptr; }

  // A dimension of the tensor in `slot`, counted from the end of [batch..., rows, columns]: its size and stride.
  std::pair<int64_t, int64_t> dimension(Slot slot, int64_t from_end) const;

  bool is_interleaved(Slot slot) const {
    return checked_.epilogue.interleaved && (slot == kA || slot == kB || slot == kOut || slot == kC);
  }

  const Checked& checked_;
  std::array<const at::Tensor*, kSlots> tensors_{};
};

}  // namespace tgemm
