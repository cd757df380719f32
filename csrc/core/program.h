// The expression form of an epilogue, and its text. docs/epilogues.md defines both.
#pragma once

#include <string_view>
#include <vector>

#include "core/names.h"
#include "device/epilogue/spec.h"

namespace tgemm {

// Name, operands, and about how many instructions it takes. Stored text holds these names, so none may change.
// The device has a function of each name in device/epilogue/operations.cuh, and the CPU a case in
// torch/cpu_program.cpp.
#define TGEMM_OPERATIONS(X) \
  X(add, 2, 1)              \
  X(sub, 2, 1)              \
  X(mul, 2, 1)              \
  X(div, 2, 6)              \
  X(neg, 1, 0)              \
  X(abs, 1, 0)              \
  X(minimum, 2, 1)          \
  X(maximum, 2, 1)          \
  X(lt, 2, 1)               \
  X(le, 2, 1)               \
  X(eq, 2, 1)               \
  X(ne, 2, 1)               \
  X(where, 3, 1)            \
  X(round, 1, 2)            \
  X(pow, 2, 60)             \
  X(exp, 1, 4)              \
  X(expm1, 1, 20)           \
  X(log, 1, 24)             \
  X(log1p, 1, 30)           \
  X(sqrt, 1, 8)             \
  X(rsqrt, 1, 5)            \
  X(sin, 1, 40)             \
  X(cos, 1, 40)             \
  X(erf, 1, 24)             \
  X(tanh, 1, 14)            \
  X(sigmoid, 1, 7)          \
  X(relu, 1, 1)             \
  X(silu, 1, 8)             \
  X(gelu, 1, 14)            \
  X(gelu_tanh, 1, 10)       \
  X(to_f32, 1, 0)           \
  X(to_f16, 1, 2)           \
  X(to_bf16, 1, 1)          \
  X(to_e4m3, 1, 4)          \
  X(to_e5m2, 1, 4)

// These take half of a value's columns.
#define TGEMM_HALVINGS(X) X(first, 1, 0) X(second, 1, 0) X(even, 1, 0) X(odd, 1, 0)

#define TGEMM_LEAVES(X) X(y, 0, 0) X(tensor, 0, 0) X(number, 0, 0) X(constant, 0, 0)

// No text can name these. The arithmetic of `gemm`'s own arguments needs them.
#define TGEMM_INTERNALS(X) \
  X(sum, 0, 0)             \
  X(load, 0, 0)            \
  X(alpha, 0, 0)           \
  X(beta, 0, 0)            \
  X(widen, 1, 0)           \
  X(fma, 3, 1)             \
  X(saturating_fma, 3, 8)  \
  X(minus_product, 3, 1)   \
  X(reciprocal, 1, 8)      \
  X(coarse_gelu_tanh, 1, 6)

#define TGEMM_OPCODES(X) TGEMM_OPERATIONS(X) TGEMM_HALVINGS(X) TGEMM_LEAVES(X) TGEMM_INTERNALS(X)
enum class Opcode : uint8_t { TGEMM_OPCODES(TGEMM_ENUMERATOR) };

struct OpcodeFacts {
  const char* name;
  int operands;
  int cost;
};

const OpcodeFacts& facts_of(Opcode opcode);

constexpr int kMaxOperations = 256;

// Its operands are earlier statements.
struct Statement {
  Opcode opcode;
  std::array<int, 3> operands{};
  int index = 0;  // of a tensor or a number
  double constant = 0;
};

struct Sink {
  SinkKind kind;
  int value;  // a statement, or in a Dataflow a step
};

// A function of y.
struct Program {
  std::vector<Statement> statements;
  std::vector<Sink> sinks;  // the stores come first
  Halving halving = Halving::none;
  int tensors = 0;
  int numbers = 0;
  // A bit for each tensor that meets a value with all of y's columns, and for each that meets one with the result's.
  uint32_t before_halving = 0;
  uint32_t after_halving = 0;
};

// Each distinct text is parsed and checked once, and then lives as long as the process.
ProgramId program_named(std::string_view text);
const Program& program_of(ProgramId id);

const Program& program_of(Activation activation);

}  // namespace tgemm
