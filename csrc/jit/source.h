// KernelSpec -> a few lines of source. Only enumerations and numbers go in, never a caller's text.
#pragma once

#include <string>

#include "kernels/multistage/spec.h"
#include "kernels/passes/spec.h"
#include "kernels/sm90/spec.h"

namespace tgemm {

struct Source {
  std::string kernel_name;
  std::string text;
};

Source source_of(const GemmSpec& spec);
Source source_of(const ReduceSpec& spec);
Source source_of(const RepackSpec& spec);
Source source_of(const QuantizeSpec& spec);
Source empty_kernel_source();

}  // namespace tgemm
