// Prints a Dataflow as the `Program` that device/epilogue/program.cuh declares.
#include <bit>

#include "core/dataflow.h"
#include "jit/source.h"

namespace tgemm {
namespace {

class Printer {
 public:
  explicit Printer(const EpilogueSpec& spec) : spec_(spec), flow_(dataflow_of(spec)) {}

  std::string print() const {
    return str("template <EpilogueSpec kSpec> struct tgemm::Program {\n",  //
               broadcasts("Row", Extent::row), broadcasts("Column", Extent::column), tile_inputs(), outputs(),
               "  TGEMM_DEVICE static int32_t out_zero(const Row& row) { return ",
               flow_.out_zero ? str("row.v", *flow_.out_zero) : "0", "; }\n};\n");
  }

 private:
  static std::string type_of(const Step& step) { return step.integer ? "int32_t" : "Real<kSpec>"; }

  static std::string input_of(const Step& step) {
    return str("EpilogueInput<Slot(", int{step.slot}, "), Type::", name_of(step.type), ", Halving(",
               static_cast<int>(step.columns.halving), "), ", step.columns.half, ">");
  }

  // As the function for this extent spells the step's value.
  std::string value(int at, Extent extent) const {
    const Step& step = flow_.steps[at];
    switch (step.opcode) {
      case Opcode::alpha:
      case Opcode::beta: return str("as_broadcast<kSpec>(params.", facts_of(step.opcode).name, ")");
      case Opcode::number: return str("number<kSpec>(params, ", step.index, ")");
      case Opcode::constant:
        return str("static_cast<Real<kSpec>>(bit_cast<double>(", std::bit_cast<uint64_t>(step.constant), "UL))");
      default: return str(step.extent == extent ? "v" : step.extent == Extent::row ? "row.v" : "column.v", at);
    }
  }

  std::string expression(int at) const {
    const Step& step = flow_.steps[at];
    if (step.opcode == Opcode::sum) return str("element.sums[", step.columns.half, "]");
    if (step.opcode == Opcode::load && step.extent == Extent::tile) {
      const std::vector<int> tiles = flow_.inputs(Extent::tile);
      return str("element.tiles[", std::find(tiles.begin(), tiles.end(), at) - tiles.begin(), "]");
    }
    if (step.opcode == Opcode::load) {
      const char* const load = step.slot != kScaleA ? "::load<"
                               : spec_.gathered     ? "::load_gathered<"
                               : spec_.norms        ? "::load_inverse_rms<"
                                                    : "::load<";
      return str(input_of(step), load, type_of(step), ">(params, coord)");
    }
    std::string operands;
    for (int i = 0; i < facts_of(step.opcode).operands; ++i)
      operands += str(i > 0 ? ", " : "", value(step.operands.at(i), step.extent));
    return str("op::", facts_of(step.opcode).name, step.opcode == Opcode::widen ? "<Value<kSpec>>(" : "(", operands,
               ")");
  }

  std::string steps(Extent extent) const {
    std::string text;
    for (int at = 0; at < static_cast<int>(flow_.steps.size()); ++at) {
      if (flow_.steps[at].extent == extent) text += str("    const auto v", at, " = ", expression(at), ";\n");
    }
    return text;
  }

  std::string broadcasts(const char* name, Extent extent) const {
    std::string fields;
    std::string values;
    for (const int at : flow_.inputs(extent)) {
      fields += str(" ", type_of(flow_.steps[at]), " v", at, ";");
      values += str("v", at, ", ");
    }
    return str("  struct ", name, " {", fields, " static constexpr int kWords = ", flow_.inputs(extent).size(), ";\n",
               "  TGEMM_DEVICE static ", name, " load(const EpilogueParams& params, const Coord& coord) {\n",
               steps(extent), "    return {", values, "};\n  } };\n");
  }

  std::string tile_inputs() const {
    std::string visits;
    int index = 0;
    for (const int at : flow_.inputs(Extent::tile))
      visits += str(" visit(", input_of(flow_.steps[at]), "{}, ", index++, ");");
    return str("  static constexpr int kTileInputs = ", index, ";\n",
               "  template <class Visit> TGEMM_DEVICE static void for_each_tile_input(Visit visit) {", visits, " }\n");
  }

  std::string outputs() const {
    std::string kinds;
    std::string values;
    for (const Sink& sink : flow_.sinks) {
      kinds += str("SinkKind::", name_of(sink.kind), ", ");
      values += str(value(sink.value, Extent::tile), ", ");
    }
    return str("  static constexpr SinkKind kSinks[] = {", kinds, "};\n",
               "  template <class Element> TGEMM_DEVICE static Outputs<kSpec> outputs(const EpilogueParams& params, "
               "const Row& row, const Column& column, const Element& element) {\n",
               steps(Extent::tile), "    return {{", values, "}};\n  }\n");
  }

  const EpilogueSpec& spec_;
  Dataflow flow_;
};

}  // namespace

std::string program_source(const EpilogueSpec& spec) { return Printer(spec).print(); }

}  // namespace tgemm
