// Runs the thin kernel's source on the CPU, behind the real planner and runtime, and compares each result exactly.
// Every tensor has an allocation that ends with its last element, and its gaps hold NaN.
#include <bit>
#include <cmath>
#include <cstring>
#include <random>

#include "core/operands.h"
#include "core/plan_text.h"
#include "core/program.h"
#include "expect.h"
#include "runtime/gemm.h"
#include "runtime/plan_lookup.h"

namespace {

using namespace tgemm;

std::mt19937 generator(0);  // NOLINT(cert-msc32-c, cert-msc51-cpp): each run makes the same calls

int64_t between(int64_t low, int64_t high) { return low + static_cast<int64_t>(generator() % (high - low + 1)); }

Workspace allocate(int64_t bytes) {
  void* memory = nullptr;
  expect(posix_memalign(&memory, 256, bytes) == 0, "no memory");
  return {std::memset(memory, 0xFF, bytes), std::free};
}

// Of a whole number that the type holds exactly.
uint64_t encoded(Type type, double value) {
  if (is_integer(type)) return static_cast<int64_t>(value);
  if (type == Type::f64) return std::bit_cast<uint64_t>(value);
  const int fraction = type == Type::f32 ? 23 : type == Type::f16 ? 10 : type == Type::bf16 ? 7 : 3;
  const int exponent = bits_of(type) - 1 - fraction;
  const uint64_t magnitude = std::bit_cast<uint64_t>(std::abs(value)) >> (52 - fraction);
  const uint64_t rebias = uint64_t{1024U - (1U << (exponent - 1))} << fraction;
  return value == 0 ? 0 : (magnitude - rebias) | (value < 0 ? 1UL << (bits_of(type) - 1) : 0);
}

// Which dimension is contiguous, if any, and how many elements lie before the first and after each line.
struct Layout {
  enum Order : uint8_t { rows, columns, spread } order = rows;
  int64_t padding = 0;
};

class Tensor {
 public:
  Tensor(Type type, int64_t batch, int64_t rows, int64_t columns, Layout layout = {})
      : type_(type), rows_(rows), columns_(columns), values_(batch * rows * columns) {
    const bool by_rows = layout.order != Layout::columns;
    const int64_t step = layout.order == Layout::spread ? 2 : 1;
    const int64_t pitch = step * (by_rows ? columns : rows) + layout.padding;
    first_ = layout.padding;
    row_stride_ = rows == 1 ? 0 : by_rows ? pitch : 1;
    column_stride_ = columns == 1 ? 0 : by_rows ? step : pitch;
    batch_stride_ = batch == 1 ? 0 : pitch * (by_rows ? rows : columns);
    bytes_ = offset(values_.size() - 1) + bytes_of(type);
    memory_ = allocate(bytes_);
  }

  Tensor& fill() {
    for (size_t i = 0; i < values_.size(); ++i) set(i, static_cast<double>(between(type_ == Type::u8 ? 0 : -2, 2)));
    return *this;
  }

  void set(size_t index, double value) {
    const uint64_t bits = encoded(type_, values_[index] = value);
    std::memcpy(static_cast<char*>(memory_.get()) + offset(index), &bits, bytes_of(type_));
  }

  double at(int64_t matrix, int64_t row, int64_t column) const {
    return values_[((batch_stride_ == 0 ? 0 : matrix) * rows_ + row % rows_) * columns_ + column % columns_];
  }

  void give_to(Call& call, Slot slot) const {
    call.tensors[slot] = {reinterpret_cast<uintptr_t>(memory_.get()) + offset(0), type_, row_stride_, column_stride_};
    call.batch[0].stride[slot] = batch_stride_;
  }

  // Zero's sign aside, and with the gaps.
  bool has_the_bytes_of(const Tensor& other) const {
    const int size = bytes_of(type_);
    for (int64_t byte = 0; byte < bytes_; byte += size) {
      uint64_t own = 0;
      uint64_t others = 0;
      std::memcpy(&own, static_cast<char*>(memory_.get()) + byte, size);
      std::memcpy(&others, static_cast<char*>(other.memory_.get()) + byte, size);
      if (own != others && (others != 0 || own != 1UL << (8 * size - 1))) return false;
    }
    return true;
  }

 private:
  int64_t offset(size_t index) const {
    const auto i = static_cast<int64_t>(index);
    return bytes_of(type_) * (first_ + i / columns_ / rows_ * batch_stride_ + i / columns_ % rows_ * row_stride_ +
                              i % columns_ * column_stride_);
  }

  Type type_;
  int64_t rows_, columns_;
  int64_t first_ = 0, row_stride_ = 0, column_stride_ = 0, batch_stride_ = 0, bytes_ = 0;
  std::vector<double> values_;
  Workspace memory_;
};

enum class Tail : uint8_t { none, terms, gated, alternating };

// All that selects a kernel. N and K are multiples of `multiple`.
struct Configuration {
  const char* plan;
  Type a, b;
  Layout of_a, of_b;
  int64_t multiple;
  Tail tail = Tail::none;
  int64_t longest_sum = 0;
};

struct Sizes {
  int64_t batch, m, n, k;
};

EpilogueSpec epilogue_of(const Configuration& configuration) {
  const Type sum = accumulator_type(configuration.a);
  const Type real = sum == Type::f64 ? sum : Type::f32;
  const Tail tail = configuration.tail;
  if (tail == Tail::none) return {.accumulator = sum, .out = sum, .exact = sum == Type::i32};
  EpilogueSpec spec{.accumulator = sum, .out = real, .c = Type::bf16, .bias = Type::f16, .scale_a = Type::f32};
  spec.gated = tail != Tail::terms;
  if (tail == Tail::alternating) {
    spec.user_halves = spec.alternating = true;
    spec.user.id = program_named("v1;y;even 0;odd 0;relu 1;mul 3 2");
  } else {
    spec.activation = Activation::relu;
  }
  return spec;
}

// Gives the text of the plan that ran.
std::string check(const Configuration& configuration, const Sizes& sizes) {
  const auto [batch, m, n, k] = sizes;
  GemmCall call{{.m = m, .n = n, .batch = {BatchDim{batch}}, .epilogue = epilogue_of(configuration)}, k};
  const int64_t out_columns = call.out_columns();
  const Tensor a = Tensor(configuration.a, batch, m, k, configuration.of_a).fill();
  const Tensor b = Tensor(configuration.b, between(0, 3) == 0 ? 1 : batch, k, n, configuration.of_b).fill();
  const Tensor c = Tensor(Type::bf16, batch, m, n).fill();
  const Tensor bias = Tensor(Type::f16, 1, 1, n).fill();
  const Tensor scale = Tensor(Type::f32, batch, m, 1).fill();
  const Layout of_out{between(0, 3) == 0 ? Layout::columns : Layout::rows, between(0, 1) * 3};
  const Tensor out(call.epilogue.out, batch, m, out_columns, of_out);
  a.give_to(call, kA);
  b.give_to(call, kB);
  out.give_to(call, kOut);
  if (configuration.tail != Tail::none) {
    c.give_to(call, kC);
    bias.give_to(call, kBias);
    scale.give_to(call, kScaleA);
  }
  call.longest_sum = configuration.longest_sum;
  call.simplify();
  const Request request = parse_plan(configuration.plan);
  Stream stream(0, nullptr, allocate);
  run_gemm(stream, call, request);

  Tensor expected(call.epilogue.out, batch, m, out_columns, of_out);
  const int64_t depth = k;
  for (int64_t i = 0; i < batch * m * out_columns; ++i) {
    const int64_t matrix = i / out_columns / m;
    const int64_t row = i / out_columns % m;
    const int64_t column = i % out_columns;
    const auto y = [&](int64_t of_product) {
      double sum = 0;
      for (int64_t j = 0; j < depth; ++j) sum += a.at(matrix, row, j) * b.at(matrix, j, of_product);
      if (configuration.tail == Tail::none) return sum;
      return sum * scale.at(matrix, row, 0) + bias.at(0, 0, of_product) + c.at(matrix, row, of_product);
    };
    switch (configuration.tail) {
      case Tail::none: expected.set(i, y(column)); break;
      case Tail::terms: expected.set(i, std::max(y(column), 0.0)); break;
      case Tail::gated: expected.set(i, std::max(y(column), 0.0) * y(out_columns + column)); break;
      case Tail::alternating: expected.set(i, std::max(y(2 * column), 0.0) * y(2 * column + 1)); break;
    }
  }
  std::string plan = to_text(plan_for(problem_of(call, request, stream.gpu().architecture()), "", stream.facts()));
  expect(out.has_the_bytes_of(expected), plan, name_of(configuration.a), "differs on", batch, m, n, k);
  return plan;
}

constexpr Layout kRows{Layout::rows};
constexpr Layout kColumns{Layout::columns};
constexpr Layout kOddRows{Layout::rows, 1};
constexpr Layout kOddColumns{Layout::columns, 1};
constexpr Layout kSpread{Layout::spread};

// A b of kColumns is K-major, as a linear layer's is.
constexpr Configuration kConfigurations[] = {
    {"thin:tile=1x4,slices=1,split_k=1", Type::f32, Type::f32, kRows, kColumns, 4},
    {"thin:tile=1x4,slices=8,split_k=1", Type::bf16, Type::bf16, kOddRows, kOddRows, 1},
    {"thin:tile=1x4,slices=32,split_k=1", Type::f32, Type::f32, kRows, kColumns, 4, Tail::terms},
    {"thin:tile=1x4,slices=128,split_k=1", Type::f16, Type::f16, kRows, kRows, 8},
    {"thin:tile=4x4,slices=1,split_k=1", Type::bf16, Type::bf16, kRows, kColumns, 4, Tail::terms},
    {"thin:tile=4x4,slices=1,split_k=1", Type::f64, Type::f64, kOddColumns, kRows, 2},
    {"thin:tile=4x4,slices=8,split_k=1", Type::i8, Type::u8, kRows, kColumns, 8},
    {"thin:tile=4x4,slices=32,split_k=1", Type::u8, Type::i8, kOddRows, kRows, 4, Tail::terms},
    {"thin:tile=4x4,slices=128,split_k=1", Type::f32, Type::f32, kOddColumns, kOddColumns, 1},
    {"thin:tile=4x4,slices=8,split_k=1", Type::f16, Type::f16, kColumns, kOddRows, 2},
    {"thin:tile=8x4,slices=8,split_k=1", Type::e4m3, Type::e4m3, kRows, kRows, 2},
    {"thin:tile=8x4,slices=32,split_k=1", Type::f64, Type::f64, kRows, kColumns, 2, Tail::terms},
    {"thin:tile=16x4,slices=8,split_k=1", Type::f16, Type::f16, kRows, kColumns, 8},
    {"thin:tile=16x4,slices=32,split_k=1", Type::f32, Type::f32, kRows, kRows, 4, Tail::terms},
    {"thin:tile=1x8,slices=128,split_k=1", Type::bf16, Type::bf16, kRows, kColumns, 8, Tail::gated},
    {"thin:tile=4x8,slices=8,split_k=1", Type::f32, Type::f32, kRows, kRows, 8, Tail::gated},
    {"thin:tile=4x8,slices=32,split_k=1", Type::bf16, Type::bf16, kOddRows, kOddRows, 2, Tail::gated},
    {"thin:tile=4x8,slices=32,split_k=1", Type::f16, Type::f16, kRows, kColumns, 2, Tail::alternating},
    {"thin:tile=1x8,slices=8,split_k=1", Type::f32, Type::f32, kRows, kRows, 2, Tail::alternating},
    {"thin:tile=1x4,slices=128,split_k=7", Type::bf16, Type::bf16, kRows, kColumns, 8},
    {"thin:tile=4x4,slices=32,split_k=3", Type::f32, Type::f32, kOddRows, kOddRows, 2, Tail::gated},
    {"thin:tile=4x4,slices=32,split_k=1", Type::u8, Type::i8, kOddRows, kRows, 4, Tail::terms, 300},
    {"thin:tile=4x8,slices=8,split_k=1", Type::i8, Type::u8, kRows, kColumns, 8, Tail::gated, 300},
    {"thin:tile=4x4,slices=8,split_k=2", Type::i8, Type::i8, kSpread, kSpread, 1},
};

}  // namespace

int main() {
  setenv("TGEMM_EMULATE", "", 1);
  for (const Configuration& configuration : kConfigurations) {
    const int64_t step = configuration.multiple;
    const auto near = [&](int64_t size) { return round_up(size, step); };
    // The least of each size, a batch that fills more than one CTA, and a K that takes each loop of 128 slices.
    for (const Sizes& sizes : {Sizes{1, 1, step, step}, Sizes{70, 3, near(5), near(3)}, Sizes{2, 17, near(9), near(50)},
                               Sizes{1, 2, near(70), near(between(300, 600))}})
      check(configuration, sizes);
    const std::string plan = check(configuration, {1, 5, near(6), near(between(5200, 6000))});
    expect(plan.starts_with(configuration.plan), plan, "ran in place of", configuration.plan);
  }
  const std::string of_a_dot = check({"thin", Type::bf16, Type::bf16, kRows, kColumns, 8}, {1, 1, 1, 1 << 20});
  expect(of_a_dot.ends_with("batched"), "a long dot is not split:", of_a_dot);
}
