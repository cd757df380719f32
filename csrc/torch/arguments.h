// The operators' arguments. One list of an operator's fields gives its struct, its schema and its reader. The kernels
// are boxed, so that no signature repeats the two dozen arguments.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string_view>

#include "device/epilogue/spec.h"

namespace tgemm {

// gemm and the operators that vary its arguments, a bit each.
enum GemmOp : uint8_t {
  kGemm = 1,
  kGemmOut = 2,
  kGemmQuant = 4,
  kGrouped = 8,
  kGroupedQuant = 16,
  kReduce = 32,
  kGemmResults = 64
};

constexpr unsigned kGemms = kGemm | kGemmResults;
constexpr unsigned kDense = kGemms | kGemmOut | kGemmQuant;
constexpr unsigned kByGroups = kGrouped | kGroupedQuant;
constexpr unsigned kProducts = kDense | kByGroups;
constexpr unsigned kEveryOp = kProducts | kReduce;

constexpr bool is_grouped(GemmOp op) { return (op & kByGroups) != 0; }
constexpr bool quantizes(GemmOp op) { return (op & (kGemmQuant | kGroupedQuant)) != 0; }

// A name points into the value that it was read from. An absent tensor is undefined.
using Name = std::optional<std::string_view>;

// Type, name, default, type in the schema, and the operators that take it. Stored programs call by position and by
// name, so a new tensor goes last among the tensors, and anything else at the end.
#define TGEMM_ARGUMENTS(X)                                                             \
  X(at::Tensor, out, {}, "Tensor(a!)", kGemmOut)                                       \
  X(at::Tensor, partials, {}, "Tensor", kReduce)                                       \
  X(at::Tensor, a, {}, "Tensor", kProducts)                                            \
  X(at::Tensor, b, {}, "Tensor", kProducts)                                            \
  X(at::Tensor, offsets, {}, "Tensor", kByGroups)                                      \
  X(at::Tensor, a_rows, {}, "Tensor?", kByGroups)                                      \
  X(at::Tensor, c, {}, "Tensor?", kDense | kReduce)                                    \
  X(at::Tensor, bias, {}, "Tensor?", kEveryOp)                                         \
  X(at::Tensor, scale_a, {}, "Tensor?", kEveryOp)                                      \
  X(at::Tensor, scale_b, {}, "Tensor?", kEveryOp)                                      \
  X(at::Tensor, zero_a, {}, "Tensor?", kDense)                                         \
  X(at::Tensor, b_sums, {}, "Tensor?", kDense)                                         \
  X(at::Tensor, out_scale, {}, "Tensor?", kGemms | kGemmOut | kReduce)                 \
  X(at::Tensor, out_zero, {}, "Tensor?", kGemms | kGemmOut | kReduce)                  \
  X(at::Tensor, zero_b, {}, "Tensor?", kProducts)                                      \
  X(at::Tensor, scale_b2, {}, "Tensor?", kProducts)                                    \
  X(std::vector<at::Tensor>, epilogue_args, {}, "Tensor[]?", kEveryOp)                 \
  X(std::vector<at::Tensor>, other_weights, {}, "Tensor[]?", kGemmResults)             \
  X(at::Scalar, alpha, 1, "Scalar", kDense | kReduce)                                  \
  X(at::Scalar, beta, 1, "Scalar", kDense | kReduce)                                   \
  X(Name, activation, {}, "str?", kEveryOp)                                            \
  X(std::optional<at::ScalarType>, out_dtype, {}, "ScalarType?", kEveryOp & ~kGemmOut) \
  X(Name, a_format, {}, "str?", kDense)                                                \
  X(Name, b_format, {}, "str?", kProducts)                                             \
  X(int64_t, scale_block, 0, "int", kProducts)                                         \
  X(Name, out_format, {}, "str?", kGemms | kGemmOut | kReduce)                         \
  X(int64_t, interleave, 0, "int", kGemms | kGemmOut)                                  \
  X(std::optional<int64_t>, split_k, {}, "int?", kDense)                               \
  X(Name, split_k_mode, {}, "str?", kDense)                                            \
  X(bool, fast_accum, false, "bool", kProducts)                                        \
  X(bool, batch_invariant, false, "bool", kProducts)                                   \
  X(Name, plan, {}, "str?", kProducts)                                                 \
  X(Name, epilogue, {}, "str?", kEveryOp)                                              \
  X(std::vector<double>, epilogue_numbers, {}, "float[]?", kEveryOp)                   \
  X(bool, autocast, true, "bool", kGemms | kGemmQuant)                                 \
  X(std::optional<double>, rms_epsilon, {}, "float?", kGemmResults)                    \
  X(bool, pads_rows, false, "bool", kGemmResults)

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names that are being declared
#define TGEMM_DECLARE_ARGUMENT(Field, name, initial, type, ops) Field name = initial;
#define TGEMM_VISIT_ARGUMENT(Field, name, initial, type, ops) \
  if ((op & (ops)) != 0) visit(type, #name, name);
// NOLINTEND(bugprone-macro-parentheses)

// `for_each_field` gives a visitor each argument's type in the schema, its name and its field.
struct GemmArguments {
  GemmOp op = kGemm;
  TGEMM_ARGUMENTS(TGEMM_DECLARE_ARGUMENT)
  // Unless it is 0, `offsets` has the matrix of each row instead, and so many rows take each row of a.
  int64_t repeats = 0;
  // The tensors of an epilogue's sinks, in the order in which they are returned.
  std::vector<std::pair<Slot, at::Tensor>> results;

  template <class Visit>
  void for_each_field(Visit&& visit) {
    TGEMM_ARGUMENTS(TGEMM_VISIT_ARGUMENT)
  }
};

// Of explain() and its kin, which plan any of the products.
struct PlanningArguments {
  GemmArguments product{kGemmResults};
  Name arch;
  bool block_quantized = false;
  std::vector<double> costs;  // in place of the constants of the first candidate's model

  template <class Visit>
  void for_each_field(Visit&& visit) {
    product.for_each_field(visit);
    visit("Tensor?", "offsets", product.offsets);
    visit("Tensor?", "a_rows", product.a_rows);
    visit("str?", "arch", arch);
    visit("bool", "block_quantized", block_quantized);
    visit("float[]?", "costs", costs);
  }
};

// A layer's weight comes as it is stored, with a row for each output.
#define TGEMM_VISIT_WEIGHT(name, product)                 \
  visit("Tensor", name, (product).b);                     \
  visit("Tensor?", name "_bias", (product).bias);         \
  visit("Tensor?", name "_scale", (product).scale_b);     \
  visit("Tensor?", name "_zero_point", (product).zero_b); \
  visit("Tensor?", name "_scale_2", (product).scale_b2);  \
  visit("int", name "_scale_block", (product).scale_block)

// With a `granularity`, a layer's input is quantised.
struct LinearArguments {
  GemmArguments product;
  Name granularity;

  template <class Visit>
  void for_each_field(Visit&& visit) {
    visit("Tensor", "x", product.a);
    TGEMM_VISIT_WEIGHT("weight", product);
    visit("str?", "b_format", product.b_format);
    visit("str?", "granularity", granularity);
    visit("str?", "activation", product.activation);
    visit("bool", "batch_invariant", product.batch_invariant);
    visit("Tensor?", "x_scale", product.scale_a);
    visit("ScalarType?", "out_dtype", product.out_dtype);
  }
};

struct ExpertsArguments {
  at::Tensor x, ids, weights;
  GemmArguments gate_up{kGrouped}, down{kGrouped};
  Name granularity;

  template <class Visit>
  void for_each_field(Visit&& visit) {
    visit("Tensor", "x", x);
    visit("Tensor", "ids", ids);
    visit("Tensor", "weights", weights);
    TGEMM_VISIT_WEIGHT("gate_up", gate_up);
    TGEMM_VISIT_WEIGHT("down", down);
    visit("str?", "b_format", gate_up.b_format);
    visit("str?", "granularity", granularity);
    visit("str?", "activation", gate_up.activation);
    visit("bool", "batch_invariant", gate_up.batch_invariant);
    visit("Tensor[]?", "epilogue_args", gate_up.epilogue_args);
    visit("str?", "epilogue", gate_up.epilogue);
    visit("float[]?", "epilogue_numbers", gate_up.epilogue_numbers);
  }
};

// The text between a schema's parentheses.
std::string gemm_parameters(GemmOp op);
std::string planning_parameters();
std::string linear_parameters();
std::string experts_parameters();

GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values);
PlanningArguments read_planning_arguments(c10::ArrayRef<c10::IValue> values);
LinearArguments read_linear_arguments(c10::ArrayRef<c10::IValue> values);
ExpertsArguments read_experts_arguments(c10::ArrayRef<c10::IValue> values);

// The 8-bit type that meets this weight.
inline at::ScalarType quantized_like(const GemmArguments& args) {
  return args.b_format ? at::kFloat8_e4m3fn : args.b.scalar_type();
}

}  // namespace tgemm
