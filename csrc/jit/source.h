// A spec -> a few lines of source. Only enumerations and numbers go in, never a caller's text.
#pragma once

#include <string>

#include "core/messages.h"
#include "core/names.h"
#include "core/spec.h"

namespace tgemm {

struct Source {
  std::string kernel_name;
  std::string text;
  int shared_bytes = 0;
};

// A spec as its own initialiser.
template <class Spec>
std::string code_of(const Spec& spec) {
  std::string fields;
  spec.for_each_field([&]<class Field>(const char* type, const char* name, const Field& value) {
    fields += str(fields.empty() ? "." : ", .", name, " = ");
    if constexpr (std::is_enum_v<Field>) fields += str(type, "::", name_of(value));
    else if constexpr (std::is_integral_v<Field>) fields += std::to_string(value);
    else fields += code_of(value);
  });
  return "{" + fields + "}";
}

// A kernel `name` that hands its one argument, of the type `params`, to `body`, in which the spec is `kKernel`.
struct Entry {
  std::string name;
  const char* header;
  const char* params;
  std::string spec;
  std::string launch_bounds;
  const char* body;
  std::string preamble;
  int shared_bytes = 0;

  Source source() const;
};

// The definition of the epilogue's `Program`, for an Entry's preamble.
std::string program_source(const EpilogueSpec& spec);

// How kernels are named in a profile.
std::string label_of(const EpilogueSpec& spec);
std::string label_of(const GemmSpec& spec);

}  // namespace tgemm
