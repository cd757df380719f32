// The few lines that instantiate the Hopper kernel, with the wrapper of its wgmma.
#include "kernels/sm90/host.h"

namespace tgemm::sm90 {
namespace {

std::string operand_name(const OperandSpec& operand) {
  return operand.type == Type::f32 ? "tf32" : ptx_name_of(operand.type);
}

// wgmma names each of up to 128 accumulator registers, and its last operands depend on the type.
std::string wgmma_wrapper(const GemmSpec& spec) {
  const Type operand = spec.a.type;
  const bool integer = is_integer(operand);
  const int count = wgmma_columns(spec) / 2;
  std::string registers;
  std::string outputs;
  for (int i = 0; i < count; ++i) {
    registers += str(i > 0 ? ", %" : "%", i);
    outputs += str(i > 0 ? ", " : "", integer ? "\"+r\"" : "\"+f\"", "(d[", i, "])");
  }
  const std::string instruction =
      str("wgmma.mma_async.sync.aligned.m64n", 2 * count, "k", 32 / bytes_of(operand), ".",
          ptx_name_of(accumulator_type(operand)), ".", operand_name(spec.a), ".", operand_name(spec.b));
  const char* const signs = integer ? "" : ", 1, 1";
  const std::string transposes =
      bits_of(operand) == 16 ? str(", ", int{spec.a.major == Major::mn}, ", ", int{spec.b.major == Major::mn}) : "";
  return str("struct Instruction {\n  TGEMM_DEVICE static void start(", integer ? "int32_t" : "float", " (&d)[", count,
             "], uint64_t a, uint64_t b, bool accumulate) {\n    asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %",
             count + 2, ", 0; ", instruction, " {", registers, "}, %", count, ", %", count + 1, ", p", signs,
             transposes, "; }\"\n        : ", outputs,
             "\n        : \"l\"(a), \"l\"(b), \"r\"(int{accumulate}));\n  }\n};\n");
}

}  // namespace

Source source(const GemmSpec& spec) {
  return Entry{.name = label_of(spec),
               .header = "kernels/sm90/kernel.cuh",
               .params = "Sm90Params",
               .spec = "GemmSpec" + code_of(spec),
               .launch_bounds = str(sm90_threads(spec.tile), ", 1"),
               .body = "Sm90Gemm<kKernel, Instruction>::run",
               .preamble = wgmma_wrapper(spec),
               .shared_bytes = Sm90Memory(spec).total}
      .source();
}

}  // namespace tgemm::sm90
