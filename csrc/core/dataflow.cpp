#include "core/dataflow.h"

#include <functional>
#include <map>

#include "core/call.h"

namespace tgemm {
namespace {

class Builder {
 public:
  explicit Builder(const EpilogueSpec& spec) : spec_(spec) {}

  Dataflow build() && {
    flow_.sinks =
        spec_.user.any()
            ? inline_program(program_of(spec_.user.id),
                             [&](ColumnChoice columns) { return spec_.user_halves ? activated(columns) : activated(); })
            : std::vector{Sink{SinkKind::store, activated()}};
    Sink& first = flow_.sinks.front();
    if (spec_.quantize) {
      first.kind = SinkKind::quantize;
    } else if (spec_.out_scale != Type::none) {
      const int scale = load(kOutScale, spec_.out_scale, spec_.out_scale_by_column ? Extent::column : Extent::row);
      first.value = apply(Opcode::mul, {first.value, hoisted(Opcode::reciprocal, {scale})});
    }
    if (spec_.out_zero) flow_.out_zero = load_integer(kOutZero, Extent::row);
    return std::move(flow_);
  }

 private:
  using Operands = std::array<int, 3>;
  using ValueOfY = std::function<int(ColumnChoice)>;

  int add(const Step& step) {
    flow_.steps.push_back(step);
    return static_cast<int>(flow_.steps.size()) - 1;
  }

  int apply(Opcode opcode, const Operands& operands = {}) { return add({{opcode, operands}}); }
  int hoisted(Opcode opcode, const Operands& operands) {
    return add({{opcode, operands}, flow_.steps[operands[0]].extent});
  }
  int factor(Opcode opcode) { return add({{opcode}, Extent::scalar}); }

  int load(Slot slot, Type type, Extent extent, ColumnChoice columns = {}) {
    if (extent == Extent::row) columns = {};
    else if (spec_.apart && belongs_to_columns(slot)) columns.halving = Halving::apart;
    const auto [entry, is_new] = loads_.try_emplace({slot, columns}, flow_.steps.size());
    return is_new ? add({{Opcode::load}, extent, spec_.exact, slot, type, columns}) : entry->second;
  }

  int load_integer(Slot slot, Extent extent, ColumnChoice columns = {}) {
    const int step = load(slot, Type::i32, extent, columns);
    flow_.steps[step].integer = true;
    return step;
  }

  // alpha * scale_a, if either is there.
  std::optional<int> row_scale() {
    if (spec_.scale_a == Type::none) return spec_.alpha ? std::optional(factor(Opcode::alpha)) : std::nullopt;
    if (!row_scale_) {
      const int scale = load(kScaleA, spec_.scale_a, Extent::row);
      row_scale_ = spec_.alpha ? hoisted(Opcode::mul, {scale, factor(Opcode::alpha)}) : scale;
    }
    return row_scale_;
  }

  std::optional<int> column_scale(ColumnChoice columns) {
    std::optional<int> product;
    for (const auto& [slot, type] : {std::pair{kScaleB, spec_.scale_b}, {kScaleB2, spec_.scale_b2}}) {
      if (type == Type::none) continue;
      const int scale = load(slot, type, Extent::column, columns);
      product = product ? hoisted(Opcode::mul, {*product, scale}) : scale;
    }
    return product;
  }

  // alpha * scale_a * scale_b * sum + bias + beta * c
  int affine(ColumnChoice columns) {
    int y = add({{Opcode::sum}, Extent::tile, false, kOut, Type::none, columns});
    // (a - zero) @ b = a @ b - zero * (column sums of b)
    if (spec_.zero_a) {
      y = apply(Opcode::minus_product,
                {y, load_integer(kZeroA, Extent::row), load_integer(kBSums, Extent::column, columns)});
    }
    y = apply(Opcode::widen, {y});
    if (const std::optional<int> scale = row_scale()) y = apply(Opcode::mul, {y, *scale});
    const std::optional<int> scale = column_scale(columns);
    if (spec_.bias != Type::none) {
      const int bias = load(kBias, spec_.bias, Extent::column, columns);
      y = scale ? apply(Opcode::fma, {y, *scale, bias}) : apply(Opcode::add, {y, bias});
    } else if (scale) {
      y = apply(Opcode::mul, {y, *scale});
    }
    if (!spec_.has_c()) return y;
    return apply(spec_.exact ? Opcode::saturating_fma : Opcode::fma,
                 {factor(Opcode::beta), load(kC, spec_.c, Extent::tile, columns), y});
  }

  int activated(ColumnChoice columns) {
    return inline_program(program_of(spec_.activation), [&](ColumnChoice /*all*/) { return affine(columns); })[0].value;
  }

  int activated() {
    if (!spec_.gated) return activated({});
    const int gate = activated({Halving::chunks, 0});
    return apply(Opcode::mul, {gate, affine({Halving::chunks, 1})});
  }

  // A later factor, or a small scale, would magnify the error of a coarse activation.
  Opcode cheapest(Opcode opcode) const {
    const bool hidden = bits_of(spec_.out) <= 8 && spec_.accumulator != Type::f64 && !spec_.gated && !spec_.quantize;
    return opcode == Opcode::gelu_tanh && hidden && !spec_.user.any() ? Opcode::coarse_gelu_tanh : opcode;
  }

  // A statement that is halved later becomes a step for each half.
  std::vector<Sink> inline_program(const Program& program, const ValueOfY& y) {
    std::map<std::pair<int, ColumnChoice>, int> known;
    std::map<ColumnChoice, int> of_y;
    const std::function<int(int, ColumnChoice)> step_of = [&](int at, ColumnChoice columns) {
      if (const auto found = known.find({at, columns}); found != known.end()) return found->second;
      Statement statement = program.statements[at];
      int& step = known[{at, columns}];
      switch (const Opcode opcode = statement.opcode) {
        case Opcode::y: return step = of_y.contains(columns) ? of_y[columns] : of_y[columns] = y(columns);
        case Opcode::number:
        case Opcode::constant: return step = add({statement, Extent::scalar});
        case Opcode::tensor: {
          const auto& [type, extent] = spec_.user.tensors[statement.index];
          return step = load(tensor_slot(statement.index), type, extent, columns);
        }
        case Opcode::first:
        case Opcode::even: return step = step_of(statement.operands[0], {program.halving, 0});
        case Opcode::second:
        case Opcode::odd: return step = step_of(statement.operands[0], {program.halving, 1});
        default:
          for (int i = 0; i < facts_of(opcode).operands; ++i)
            statement.operands.at(i) = step_of(statement.operands.at(i), columns);
          return step = apply(cheapest(opcode), statement.operands);
      }
    };
    std::vector<Sink> sinks = program.sinks;
    for (Sink& sink : sinks) sink.value = step_of(sink.value, {});
    return sinks;
  }

  const EpilogueSpec& spec_;
  Dataflow flow_;
  std::map<std::pair<Slot, ColumnChoice>, int> loads_;
  std::optional<int> row_scale_;
};

// The most values of an element's function that are alive at one time.
int most_alive(const Dataflow& flow) {
  std::vector<bool> alive(flow.steps.size());
  int count = 0;
  int most = 0;
  for (size_t at = flow.steps.size(); at-- > 0;) {
    const Step& step = flow.steps[at];
    count -= int{alive[at]};
    for (int i = 0; i < facts_of(step.opcode).operands; ++i) {
      const int operand = step.operands.at(i);
      if (flow.steps[operand].extent == Extent::tile && !alive[operand]) {
        alive[operand] = true;
        ++count;
      }
    }
    most = max(most, count);
  }
  return most;
}

// About how many instructions it takes for an element.
int cost_of(SinkKind kind) {
  if (kind == SinkKind::store || kind == SinkKind::quantize) return 0;
  return kind == SinkKind::logsumexp ? 7 : has_index(kind) ? 5 : 2;
}

// What a lane holds of two rows, beside the first store's results. A logsumexp or a search holds the values of a block,
// which take the place of their accumulators, but only for one.
int registers_of(const std::vector<Sink>& sinks) {
  int registers = 0;
  int held = 0;
  for (const Sink& sink : sinks) {
    if (sink.kind == SinkKind::logsumexp || has_index(sink.kind)) registers += held++ > 0 ? kScaleBlock / 2 : 16;
    else if (cost_of(sink.kind) > 0 || &sink != sinks.data()) registers += 16;
  }
  return registers;
}

uint8_t saturated(size_t count) { return static_cast<uint8_t>(min<size_t>(count, UINT8_MAX)); }

}  // namespace

std::vector<int> Dataflow::inputs(Extent extent) const {
  std::vector<bool> taken(steps.size());
  for (const Sink& sink : sinks) taken[sink.value] = true;
  if (out_zero) taken[*out_zero] = true;
  for (const Step& step : steps) {
    for (int i = 0; step.extent == Extent::tile && i < facts_of(step.opcode).operands; ++i)
      taken[step.operands.at(i)] = true;
  }
  std::vector<int> found;
  for (size_t at = 0; at < steps.size(); ++at) {
    if (taken[at] && steps[at].extent == extent && (extent != Extent::tile || steps[at].opcode == Opcode::load))
      found.push_back(static_cast<int>(at));
  }
  return found;
}

Dataflow dataflow_of(const EpilogueSpec& spec) { return Builder(spec).build(); }

EpilogueSpec with_needs(EpilogueSpec spec) {
  const Dataflow flow = dataflow_of(spec);
  const std::vector<int> tiles = flow.inputs(Extent::tile);
  EpilogueNeeds& needs = spec.needs = {.row_words = saturated(flow.inputs(Extent::row).size()),
                                       .column_words = saturated(flow.inputs(Extent::column).size()),
                                       .tile_inputs = saturated(tiles.size())};
  int tile_bytes = 0;
  for (const int tile : tiles) tile_bytes += bytes_of(flow.steps[tile].type);
  needs.tile_bytes = saturated(tile_bytes);

  // The models of time were fitted with an activation as one heavy step, and `gemm`'s own arithmetic as none.
  constexpr int kHeavyStep = 10;
  int cost = 0;
  for (const Step& step : flow.steps) cost += step.extent == Extent::tile ? facts_of(step.opcode).cost : 0;
  for (const Sink& sink : flow.sinks) cost += cost_of(sink.kind);
  const bool heavy_activation = spec.activation != Activation::none && spec.activation != Activation::relu;
  needs.heavy_steps =
      saturated((spec.user.any() ? (cost + kHeavyStep / 2) / kHeavyStep : int{heavy_activation}) + int{spec.quantize});
  if (spec.user.any()) {
    // Two rows and two columns are in flight, and the compiler interleaves more of a long function.
    const int words = 2 * (most_alive(flow) + needs.row_words + needs.column_words + needs.tile_inputs);
    needs.registers = saturated(min(words + cost / 8 + registers_of(flow.sinks), kMostProgramRegisters));
  }
  return spec;
}

}  // namespace tgemm
