// The few lines that instantiate the Hopper kernel, with the wrapper of its wgmma.
#include <set>

#include "kernels/sm90/host.h"

namespace tgemm::sm90 {
namespace {

// wgmma names each of up to 128 accumulator registers, and its last operands depend on the type.
std::string wgmma_wrapper(const GemmSpec& spec, int columns) {
  const Type operand = spec.a.mma_type;
  const bool integer = is_integer(operand);
  const int count = columns / 2;
  std::string registers;
  std::string outputs;
  for (int i = 0; i < count; ++i) {
    registers += str(i > 0 ? ", %" : "%", i);
    outputs += str(i > 0 ? ", " : "", integer ? "\"+r\"" : "\"+f\"", "(d[", i, "])");
  }
  const std::string instruction =
      str("wgmma.mma_async.sync.aligned.m64n", 2 * count, "k", kWgmmaKBytes / bytes_of(operand), ".",
          ptx_name_of(accumulator_type(operand)), ".", ptx_name_of((spec.swapped ? spec.b : spec.a).mma_type), ".",
          ptx_name_of((spec.swapped ? spec.a : spec.b).mma_type));
  // The first operand is four registers, which cannot be transposed, or a descriptor.
  const int first = count + 2;
  const std::string a =
      spec.swapped ? str("{%", first, ", %", first + 1, ", %", first + 2, ", %", first + 3, "}") : str("%", first);
  const char* const a_inputs = spec.swapped ? R"("r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]))" : R"("l"(a))";
  const std::string transposes =
      spec.swapped ? ", 0" : str(", ", int{spec.a.major == Major::mn}, ", ", int{spec.b.major == Major::mn});
  return str("  TGEMM_DEVICE static void start(", integer ? "int32_t" : "float", " (&d)[", count, "], ",
             spec.swapped ? "const Bytes16&" : "uint64_t", " a, uint64_t b, bool accumulate) {\n",
             "    asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %", count + 1, ", 0; ", instruction, " {", registers,
             "}, ", a, ", %", count, ", p", integer ? "" : ", 1, 1", bits_of(operand) == 16 ? transposes : "",
             "; }\"\n        : ", outputs, "\n        : \"l\"(b), \"r\"(int{accumulate}), ", a_inputs, ");\n  }\n");
}

// With swapped operands, a tile whose height varies takes the narrowest of several widths.
std::string instruction(const GemmSpec& spec) {
  std::set<int> widths{wgmma_columns(spec)};
  for (int tokens = spec.lowest_tile(); spec.swapped && tokens < spec.tile.m; tokens += spec.row_step)
    widths.insert(wgmma_tokens(spec, tokens));
  std::string text = "struct Instruction {\n";
  for (const int columns : widths) text += wgmma_wrapper(spec, columns);
  return text + "};\n";
}

}  // namespace

Source source(const GemmSpec& spec) {
  return Entry{.name = label_of(spec),
               .header = spec.multiplies_terms() ? "kernels/sm90/terms/kernel.cuh" : "kernels/sm90/kernel.cuh",
               .params = spec.is_joined() ? "JoinedParams" : "Sm90Params",
               .spec = "GemmSpec" + code_of(spec),
               .launch_bounds = str(sm90_threads(spec.tile), ", 1"),
               .body = "Sm90Gemm<kKernel, Instruction>::run",
               .preamble = instruction(spec) + program_source(spec.epilogue),
               .shared_bytes = Sm90Memory(spec).total}
      .source();
}

}  // namespace tgemm::sm90
