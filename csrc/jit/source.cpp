#include "jit/source.h"

#include <c10/util/StringUtil.h>

#include "core/names.h"

namespace tgemm {

static std::string name_of(QuantizePass pass) {
  return std::array{"row", "tensor_max", "tensor_apply", "block", "tile"}.at(static_cast<size_t>(pass));
}

namespace {

using c10::str;

template <class Spec>
std::string code(const Spec& spec) {
  std::string fields;
  spec.for_each_field([&]<class Field>(const char* type, const char* name, const Field& value) {
    fields += str(fields.empty() ? "." : ", .", name, " = ");
    if constexpr (std::is_enum_v<Field>) fields += str(type, "::", name_of(value));
    else if constexpr (std::is_integral_v<Field>) fields += std::to_string(value);
    else fields += code(value);
  });
  return "{" + fields + "}";
}

// The end of a kernel's name in a profile.
std::string label(const EpilogueSpec& spec) {
  const std::string activation = spec.activation == Activation::none ? "" : "_" + name_of(spec.activation);
  return str(spec.gated ? "_gated" : "", activation, "_to_", name_of(spec.out), spec.quantize ? "_blocks" : "");
}

// A kernel `name` that hands its one argument, a `<params>Params`, to `body`, compiled for `spec`.
struct Entry {
  std::string name;
  const char* header;
  const char* params;
  std::string spec;
  std::string launch_bounds;
  const char* body;
  std::string preamble;

  Source source() const {
    return {name, str("#include \"kernels/", header, "\"\nusing namespace tgemm;\n", preamble,  //
                      "constexpr auto kKernel = ", spec, ";\n",                                 //
                      "extern \"C\" __global__ void __launch_bounds__(", launch_bounds, ") ", name, "(TGEMM_ARGUMENT ",
                      params, "Params params) { ", body, "(params); }\n")};
  }
};

std::string ptx_name(Type type) { return ptx_name_of(type); }
std::string ptx_name(const OperandSpec& operand) { return operand.type == Type::f32 ? "tf32" : ptx_name(operand.type); }

// wgmma names each of up to 128 accumulator registers, and its last operands depend on the type.
std::string wgmma_wrapper(const GemmSpec& spec) {
  const Type operand = spec.a.type;
  const bool integer = is_integer(operand);
  const int count = wgmma_columns(spec) / 2;
  std::string registers;
  std::string operands;
  for (int i = 0; i < count; ++i) {
    registers += str(i > 0 ? ", %" : "%", i);
    operands += str(i > 0 ? ", " : "", integer ? "\"+r\"" : "\"+f\"", "(accumulators[", i, "])");
  }
  const char* const signs = integer ? "" : ", 1, 1";
  const std::string transposes =
      bits_of(operand) == 16 ? str(", ", int{spec.a.major == Major::mn}, ", ", int{spec.b.major == Major::mn}) : "";
  return str("struct Instruction {\n  TGEMM_DEVICE static void start(", integer ? "int32_t" : "float",
             " (&accumulators)[", count,
             "], uint64_t a, uint64_t b, bool accumulate) {\n    asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %",
             count + 2, ", 0; wgmma.mma_async.sync.aligned.m64n", 2 * count, "k", 32 / bytes_of(operand), ".",
             ptx_name(accumulator_type(operand)), ".", ptx_name(spec.a), ".", ptx_name(spec.b), " {", registers, "}, %",
             count, ", %", count + 1, ", p", signs, transposes, "; }\"\n        : ", operands,
             "\n        : \"l\"(a), \"l\"(b), \"r\"(int{accumulate}));\n  }\n};\n");
}

}  // namespace

Source source_of(const GemmSpec& spec) {
  const Tile& tile = spec.tile;
  const std::string name =
      str("tgemm_", name_of(spec.family), "_", name_of(spec.a.type), spec.block_scales.any() ? "_blocks_" : "_", tile.m,
          "x", tile.n, tile.consumers == 2 ? "_pingpong" : "", tile.slices > 1 ? "_sliced" : "",
          spec.split_mode == SplitMode::none ? "" : "_" + name_of(spec.split_mode), label(spec.epilogue));
  if (spec.family == Family::sm90) {
    return Entry{.name = name,
                 .header = "sm90/kernel.cuh",
                 .params = "Sm90",
                 .spec = "GemmSpec" + code(spec),
                 .launch_bounds = str(sm90_threads(tile), ", 1"),
                 .body = "Sm90Gemm<kKernel, Instruction>::run",
                 .preamble = wgmma_wrapper(spec)}
        .source();
  }
  return Entry{.name = name,
               .header = "multistage/kernel.cuh",
               .params = "Multistage",
               .spec = "GemmSpec" + code(spec),
               .launch_bounds = str(tile.threads(), ", 1"),
               .body = "MultistageGemm<kKernel>::run"}
      .source();
}

Source empty_kernel_source() { return {"tgemm_empty", "extern \"C\" __global__ void tgemm_empty() {}\n"}; }

Source source_of(const ReduceSpec& spec) {
  return Entry{.name = str("tgemm_reduce_", name_of(spec.epilogue.accumulator), label(spec.epilogue)),
               .header = "passes/reduce.cuh",
               .params = "Reduce",
               .spec = "ReduceSpec" + code(spec),
               .launch_bounds = "kReduceThreads, 1",
               .body = "reduce<kKernel>"}
      .source();
}

Source source_of(const RepackSpec& spec) {
  return Entry{
      .name = str("tgemm_repack_", 8 * spec.element_bytes, "bit", spec.lanes_across_rows ? "_transposing" : ""),
      .header = "passes/repack.cuh",
      .params = "Repack",
      .spec = "RepackSpec" + code(spec),
      .launch_bounds = "kRepackThreads",
      .body = "repack<kKernel>"}
      .source();
}

Source source_of(const QuantizeSpec& spec) {
  const std::string pass = name_of(spec.pass);
  return Entry{.name = str("tgemm_quantize_", pass, "_", name_of(spec.x), "_to_", name_of(spec.q)),
               .header = "passes/quantize.cuh",
               .params = "Quantize",
               .spec = "QuantizeSpec" + code(spec),
               .launch_bounds = "kQuantizeMaxThreads",
               .body = "quantize<kKernel>"}
      .source();
}

}  // namespace tgemm
