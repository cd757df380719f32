#include "core/program.h"

#include <bit>
#include <charconv>
#include <deque>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "core/messages.h"
#include "core/text.h"

namespace tgemm {
namespace {

#define TGEMM_OPCODE_FACTS(name, operands, cost) OpcodeFacts{#name, operands, cost},
#define TGEMM_ACTIVATION_TEXT(name, gated_name, text) text,
constexpr std::array kOpcodes{TGEMM_OPCODES(TGEMM_OPCODE_FACTS)};
constexpr std::array kPublicNames{TGEMM_OPERATIONS(TGEMM_NAME) TGEMM_HALVINGS(TGEMM_NAME) TGEMM_LEAVES(TGEMM_NAME)};
constexpr std::array kActivationTexts{TGEMM_ACTIVATIONS(TGEMM_ACTIVATION_TEXT)};

constexpr size_t kMaxText = 1 << 15;

Halving halving_of(Opcode opcode) {
  if (opcode == Opcode::first || opcode == Opcode::second) return Halving::chunks;
  return opcode == Opcode::even || opcode == Opcode::odd ? Halving::alternating : Halving::none;
}

class Parser {
 public:
  Program parse(std::string_view text) && {
    if (text.size() > kMaxText) fail("epilogue has ", text.size(), " characters, expected at most ", kMaxText);
    auto [version, rest] = cut(text, ';');
    const bool lists_sinks = version == "v2";
    if ((version != "v1" && !lists_sinks) || !rest) {
      fail("epilogue starts with '", printable(version),
           "', expected 'v1;' or 'v2;' and statements. A later version needs a later torch_gemm");
    }
    while (rest) {
      std::string_view name;
      std::tie(statement_, rest) = cut(*rest, ';');
      std::tie(name, words_) = cut(statement_, ' ');
      const std::optional<SinkKind> kind = named<SinkKind>(name, kSinkNames);
      if (lists_sinks && kind && kind != SinkKind::quantize) program_.sinks.push_back(read_sink(*kind));
      else program_.statements.push_back(read_statement(name));
      if (words_) refuse("fewer operands");
      ++position_;
    }
    if (!lists_sinks) program_.sinks.push_back({SinkKind::store, position_ - 1});
    if (program_.sinks.empty()) fail("epilogue of version 2 has no sink, expected 1 to ", kMaxSinks);
    find_widths();
    return std::move(program_);
  }

 private:
  template <class... Words>
  [[noreturn]] void refuse(const Words&... expected) const {
    fail("epilogue has '", printable(statement_), "' as statement ", position_, ", expected ", expected...);
  }

  template <class Number>
  std::optional<Number> read_number() {
    const auto [word, rest] = cut(words_.value_or(""), ' ');
    words_ = rest;
    return number_in<Number>(word);
  }

  int read_index(size_t count, const char* what) {
    const std::optional<int> index = read_number<int>();
    if (!index || *index < 0 || static_cast<size_t>(*index) >= count) refuse("the index of ", what, ", below ", count);
    return *index;
  }

  Sink read_sink(SinkKind kind) {
    const std::vector<Sink>& earlier = program_.sinks;
    if (earlier.size() == kMaxSinks) refuse("at most ", kMaxSinks, " sinks");
    if (kind == SinkKind::store && !earlier.empty() && earlier.back().kind != kind) refuse("stores before reductions");
    const int value = read_index(program_.statements.size(), "an earlier statement");
    // Any other value has a shape of its own, over which PyTorch would reduce it.
    if (kind != SinkKind::store && !is_of_y_[value]) refuse("the reduction of a value that is made from y");
    return {kind, value};
  }

  Statement read_statement(std::string_view name) {
    if (!program_.sinks.empty()) refuse("only sinks behind the first");
    const std::optional<Opcode> opcode = named<Opcode>(name, kPublicNames);
    if (!opcode) refuse("a known operation");
    Statement statement{*opcode};
    bool is_of_y = opcode == Opcode::y;
    for (int i = 0; i < facts_of(*opcode).operands; ++i) {
      statement.operands.at(i) = read_index(program_.statements.size(), "an earlier statement");
      is_of_y |= is_of_y_[statement.operands.at(i)];
    }
    is_of_y_.push_back(is_of_y);
    if (opcode == Opcode::tensor) {
      statement.index = read_index(kMaxEpilogueTensors, "a tensor");
      program_.tensors = max(program_.tensors, statement.index + 1);
    } else if (opcode == Opcode::number) {
      statement.index = read_index(kMaxEpilogueNumbers, "a number");
      program_.numbers = max(program_.numbers, statement.index + 1);
    } else if (opcode == Opcode::constant) {
      const std::optional<double> constant = read_number<double>();
      if (!constant) refuse("a number");
      statement.constant = *constant;
    } else if (opcode != Opcode::y && ++operations_ > kMaxOperations) {
      refuse("at most ", kMaxOperations, " operations");
    }
    return statement;
  }

  // From the sinks backwards, as a tensor has whatever width the value has that it meets.
  void find_widths() {
    struct Use {
      bool before_halving, after_halving;
    };
    const std::vector<Statement>& statements = program_.statements;
    std::vector<Use> uses(statements.size());
    for (const Sink& sink : program_.sinks) uses[sink.value].after_halving = true;
    bool whole_y = false;
    for (size_t at = statements.size(); at-- > 0;) {
      const Statement& statement = statements[at];
      Use use = uses[at];
      if (!use.before_halving && !use.after_halving) continue;
      if (const Halving halving = halving_of(statement.opcode); halving != Halving::none) {
        if (use.before_halving || (program_.halving != Halving::none && program_.halving != halving))
          fail("epilogue halves the columns twice or in two ways, expected one halving");
        program_.halving = halving;
        use = {true, false};
      }
      whole_y |= statement.opcode == Opcode::y && use.after_halving;
      if (statement.opcode == Opcode::tensor) {
        program_.before_halving |= uint32_t{use.before_halving} << statement.index;
        program_.after_halving |= uint32_t{use.after_halving} << statement.index;
      }
      for (int i = 0; i < facts_of(statement.opcode).operands; ++i) {
        Use& of_operand = uses[statement.operands.at(i)];
        of_operand.before_halving |= use.before_halving;
        of_operand.after_halving |= use.after_halving;
      }
    }
    if (whole_y && program_.halving != Halving::none)
      fail("epilogue joins a half of the columns with all of y, expected values of one width");
  }

  Program program_;
  std::string_view statement_;
  std::optional<std::string_view> words_;
  std::vector<bool> is_of_y_;  // of each statement
  int position_ = 0;
  int operations_ = 0;
};

struct Registry {
  std::shared_mutex mutex;
  std::map<std::string, ProgramId, std::less<>> ids;
  std::deque<Program> programs;  // that of id 1 first
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

const OpcodeFacts& facts_of(Opcode opcode) { return kOpcodes.at(static_cast<size_t>(opcode)); }

ProgramId program_named(std::string_view text) {
  Registry& known = registry();
  {
    const std::shared_lock reading(known.mutex);
    if (const auto found = known.ids.find(text); found != known.ids.end()) return found->second;
  }
  Program program = Parser().parse(text);
  const std::unique_lock writing(known.mutex);
  const auto next = std::bit_cast<ProgramId>(static_cast<uint32_t>(known.programs.size() + 1));
  const auto [entry, is_new] = known.ids.try_emplace(std::string(text), next);
  if (is_new) known.programs.push_back(std::move(program));
  return entry->second;
}

const Program& program_of(ProgramId id) {
  const std::shared_lock reading(registry().mutex);
  return registry().programs.at(std::bit_cast<uint32_t>(id) - 1);
}

const Program& program_of(Activation activation) {
  return program_of(program_named(kActivationTexts.at(static_cast<size_t>(activation))));
}

}  // namespace tgemm
