// A checked call's tensors, all seen in one way: as [batch..., rows, columns], with 1 for what a tensor lacks.
#pragma once

#include "core/call.h"
#include "torch/check.h"

namespace tgemm {

// By slot. Each is [runs, rows, columns] if it is interleaved, and undefined if it is absent or not read.
using Views = std::array<at::Tensor, kSlots>;

// Of a vector, or of a contiguous tensor as if it were one.
Indices indices_of(const at::Tensor& tensor);

class Matrices {
 public:
  Matrices(const GemmArguments& args, const at::Tensor& out, const Checked& checked);

  Views views() const;

  // Simplified. Meta tensors count as starting on an aligned address.
  Call call() const;
  GemmCall gemm_call() const;

 private:
  void set(Slot slot, const at::Tensor& tensor) { tensors_[slot] = tensor.defined() ? &tensor : nullptr; }

  // A dimension of the tensor in `slot`, counted from the end of [batch..., rows, columns]: its size and stride.
  std::pair<int64_t, int64_t> dimension(Slot slot, int64_t from_end) const;

  bool is_interleaved(Slot slot) const {
    return checked_.epilogue.interleaved && (slot == kA || slot == kB || slot == kOut || slot == kC);
  }

  const Checked& checked_;
  const GemmArguments* grouped_ = nullptr;
  std::array<const at::Tensor*, kSlots> tensors_{};
};

}  // namespace tgemm
