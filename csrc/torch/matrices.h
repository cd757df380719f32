// A checked call's tensors, all seen in one way: as [batch..., rows, columns], with 1 for what a tensor lacks.
#pragma once

#include "core/call.h"
#include "torch/check.h"

namespace tgemm {

class Matrices {
 public:
  // `a` is the first of the partials for `reduce`, which has no `b`.
  Matrices(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out, const EpilogueArguments& args,
           const Checked& checked);

  // A view of the tensor, [runs, rows, columns] if it is interleaved. Undefined for one that is absent or not read.
  at::Tensor operator[](Slot slot) const;

  // Simplified. Meta tensors count as starting on an aligned address.
  Call call() const;

 private:
  // A dimension of the tensor in `slot`, counted from the end of [batch..., rows, columns]: its size and stride.
  std::pair<int64_t, int64_t> dimension(Slot slot, int64_t from_end) const;

  bool is_interleaved(Slot slot) const {
    return checked_.epilogue.interleaved && (slot == kA || slot == kB || slot == kOut || slot == kC);
  }

  const Checked& checked_;
  std::array<const at::Tensor*, kSlots> tensors_;
};

}  // namespace tgemm
