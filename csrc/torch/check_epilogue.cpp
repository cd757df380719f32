#include <cmath>

#include "core/program.h"
#include "torch/check_tools.h"

namespace tgemm {
namespace {

constexpr const char* kAnyDtype =
    "float64, float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int32, int8 or uint8";

std::string activation_names() {
  std::vector<std::string> names(kActivationNames.begin() + 1, kActivationNames.end());
  for (const std::string_view gated : kGatedActivationNames) {
    if (!gated.empty()) names.emplace_back(gated);
  }
  return c10::Join(", ", names);
}

bool broadcasts_to(c10::SymIntArrayRef shape, c10::SymIntArrayRef target) {
  return shape.size() <= target.size() && std::equal(shape.rbegin(), shape.rend(), target.rbegin(),
                                                     [](const c10::SymInt& size, const c10::SymInt& wanted) {
                                                       return is_one(size) || same(size, wanted);
                                                     });
}

bool is_vector_of(const at::Tensor& tensor, const c10::SymInt& size) {
  return tensor.dim() == 1 && same(tensor.sym_size(0), size);
}

bool fits_int32(double value) { return value == std::trunc(value) && value >= -0x1p31 && value < 0x1p31; }

double check_factor(const char* name, const at::Scalar& factor) {
  TGEMM_REQUIRE(!factor.isComplex(), name, " is complex, expected a real number");
  return factor.toDouble();
}

class EpilogueCheck {
 public:
  EpilogueCheck(const GemmArguments& args, const EpilogueContext& context, Checked& checked,
                const ProductShape& product)
      : args_(args), context_(context), checked_(checked), product_(product), spec_(checked.epilogue) {}

  void run() {
    spec_.accumulator = context_.accumulator;
    checked_.alpha = check_factor("alpha", args_.alpha);
    checked_.beta = check_factor("beta", args_.beta);
    spec_.alpha = checked_.alpha != 1;
    if (args_.activation) check_activation(*args_.activation);
    check_program();
    const c10::SymInt out_columns = this->out_columns();
    if (!args_.other_weights.empty()) check_other_weights();
    if (args_.c.defined()) check_c();
    if (args_.bias.defined()) check_bias();
    if (args_.rms_epsilon) {
      check_squares(*args_.rms_epsilon);
    } else if (args_.scale_a.defined() && product_.rows_of_a) {
      EpilogueCheck(args_, context_, checked_, {.m = *product_.rows_of_a, .k = product_.k}).check_scale_a();
    } else if (args_.scale_a.defined()) {
      check_scale_a();
    }
    if (args_.scale_b.defined()) check_scale_b();
    if (args_.scale_b2.defined()) check_scale_b2();
    if (args_.zero_b.defined()) check_zero_b();
    if (args_.zero_a.defined()) check_zero_a();
    if (args_.b_sums.defined()) check_b_sums();
    if (args_.out_scale.defined()) check_out_scale(out_columns);
    choose_out_type();
    if (args_.out_zero.defined()) check_out_zero();
    if (context_.interleave != 0) check_interleave();
    if (checked_.block_scales.any()) spec_.accumulator = Type::f32;
    checked_.out_shape = shape_with(out_columns, bits_of(spec_.out) == 4);
  }

 private:
  // A gate's up layer may be another weight.
  c10::SymInt all_columns() const { return spec_.gated && !args_.other_weights.empty() ? product_.n * 2 : product_.n; }
  c10::SymInt out_columns() const { return spec_.gated ? all_columns() / 2 : product_.n; }

  c10::SymDimVector shape_with(const c10::SymInt& columns, bool packed) const {
    if (context_.interleave != 0) return {columns / context_.interleave, product_.m, kRunUnits};
    return product_.with_columns(packed ? (columns + 1) / 2 : columns);
  }

  Type check_tensor(const char* name, const at::Tensor& tensor, bool accepted, const char* expected) const {
    TGEMM_REQUIRE(tensor.device() == context_.device, name, " is on ", tensor.device(), ", expected ", context_.device,
                  ", where the operands are");
    TGEMM_REQUIRE(accepted, name, " is ", name_of(tensor.scalar_type()), ", expected ", expected);
    return scale_type_of(tensor.scalar_type());
  }

  Type check_scale_type(const char* name, const at::Tensor& scale) const {
    return check_tensor(name, scale, type_of(scale) == Type::f32 || bits_of(type_of(scale)) == 16,
                        "float32, float16 or bfloat16");
  }

  void check_int32(const char* name, const at::Tensor& tensor) const {
    check_tensor(name, tensor, type_of(tensor) == Type::i32, "int32");
  }

  // [..., rows, columns], with leading dimensions that broadcast over the batch.
  bool is_matrix(const at::Tensor& tensor, const c10::SymInt& rows, const c10::SymInt& columns) const {
    return tensor.dim() >= 2 && same(tensor.sym_size(-1), columns) && same(tensor.sym_size(-2), rows) &&
           broadcasts_to(without_last(tensor.sym_sizes(), 2), product_.batch);
  }

  bool is_per_matrix(const at::Tensor& tensor) const {
    return has_one_element(tensor) ||
           (tensor.dim() >= 2 && is_one(tensor.sym_size(-1)) && is_one(tensor.sym_size(-2)) && is_matrix(tensor, 1, 1));
  }

  bool is_per_row(const at::Tensor& tensor) const {
    return tensor.dim() >= 2 && is_one(tensor.sym_size(-1)) && is_matrix(tensor, product_.m, 1);
  }

  bool is_per_column(const at::Tensor& tensor) const {
    return is_vector_of(tensor, product_.n) ||
           (tensor.dim() >= 2 && is_one(tensor.sym_size(-2)) && is_matrix(tensor, 1, product_.n));
  }

  bool goes_with_rows(const at::Tensor& tensor) const {
    return is_per_matrix(tensor) || is_vector_of(tensor, product_.m) || is_per_row(tensor);
  }

  std::string row_shapes() const { return c10::str("one element, [", product_.m, "] or [..., ", product_.m, ", 1]"); }
  std::string column_shapes() const { return c10::str("[", product_.n, "] or [..., 1, ", product_.n, "]"); }
  std::string over_batch() const { return c10::str(", where ... broadcasts to the batch ", shown(product_.batch)); }

  void check_activation(std::string_view name) {
    const std::optional<Activation> gate = named<Activation>(name, kGatedActivationNames);
    spec_.gated = gate.has_value();
    spec_.activation = gate.value_or(named<Activation>(name, kActivationNames).value_or(Activation::none));
    TGEMM_REQUIRE(spec_.activation != Activation::none, "activation is '", name, "', expected one of ",
                  activation_names());
    TGEMM_REQUIRE(!spec_.gated || same(all_columns() % 2, 0), "activation '", name, "' is gated and N is ", product_.n,
                  ", expected an even N");
  }

  void check_program() {
    const size_t tensors = args_.epilogue_args.size();
    const size_t numbers = args_.epilogue_numbers.size();
    if (!args_.epilogue) {
      TGEMM_REQUIRE(tensors + numbers == 0, "epilogue_args or epilogue_numbers is given, expected an epilogue too");
      return;
    }
    spec_.user.id = program_named(*args_.epilogue);
    const Program& program = program_of(spec_.user.id);
    TGEMM_REQUIRE(std::cmp_equal(tensors, program.tensors) && std::cmp_equal(numbers, program.numbers),
                  "epilogue_args has ", tensors, " tensors and epilogue_numbers ", numbers, " numbers, expected the ",
                  program.tensors, " and ", program.numbers, " that the epilogue names");
    std::copy(args_.epilogue_numbers.begin(), args_.epilogue_numbers.end(), checked_.numbers.begin());
    if (program.halving != Halving::none) {
      TGEMM_REQUIRE(!spec_.gated, "the epilogue halves the columns after the gated activation '",
                    args_.activation.value_or(""), "' has, expected one halving");
      TGEMM_REQUIRE(context_.interleave == 0,
                    "the epilogue halves the columns, expected none that does with interleave");
      spec_.gated = spec_.user_halves = true;
      TGEMM_REQUIRE(same(all_columns() % 2, 0), "the epilogue halves the columns and N is ", product_.n,
                    ", expected an even N");
      spec_.alternating = program.halving == Halving::alternating;
    }
    for (int i = 0; i < program.tensors; ++i) check_program_tensor(program, i);
    check_sinks(program.sinks);
  }

  void check_sinks(const std::vector<Sink>& sinks) {
    spec_.stores = 0;
    for (const Sink& sink : sinks) ++(sink.kind == SinkKind::store ? spec_.stores : spec_.reductions);
    if (spec_.only_fills_out()) return;
    constexpr const char* kHasSinks = "the epilogue has several results or a reduction, expected ";
    TGEMM_REQUIRE(args_.op == kGemmResults, kHasSinks, "one pointwise result: only torch_gemm.gemm returns others");
    TGEMM_REQUIRE(!args_.out_scale.defined() && !args_.out_zero.defined() && !args_.out_format && args_.interleave == 0,
                  kHasSinks, "no out_scale, out_zero, out_format or interleave");
    for (const Sink& sink : std::span(sinks).subspan(spec_.stores)) {
      TGEMM_REQUIRE(product_.has_columns, "b is a vector, expected [..., K, N]: the epilogue reduces the columns");
      TGEMM_REQUIRE(
          adds_up(sink.kind) || sink.kind == SinkKind::logsumexp || !TORCH_GUARD_OR_FALSE(product_.n.sym_eq(0)),
          "N is 0, expected a column for the epilogue's ", name_of(sink.kind));
    }
  }

  void check_program_tensor(const Program& program, int index) {
    const at::Tensor& tensor = args_.epilogue_args[index];
    const Type type = tensor.scalar_type() == at::kBool ? Type::u8 : type_of(tensor);
    check_tensor("a tensor of the epilogue", tensor, type != Type::none, "bool, or a dtype that c accepts");
    const auto check_shape = [&](uint32_t tensors, const c10::SymInt& columns) {
      const c10::SymDimVector shape = product_.with_columns(columns);
      TGEMM_REQUIRE((tensors >> index & 1) == 0 || broadcasts_to(tensor.sym_sizes(), shape), "tensor ", index,
                    " of the epilogue has shape ", tensor.sym_sizes(), ", expected one that broadcasts to ",
                    shown(shape));
    };
    check_shape(program.before_halving, all_columns());
    check_shape(program.after_halving, out_columns());

    // Matrices of one row become the rows of one matrix, so there the batch counts as rows.
    const c10::SymIntArrayRef leading = without_last(tensor.sym_sizes(), product_.has_columns ? 1 : 0);
    const bool by_column = product_.has_columns && tensor.dim() > 0 && !is_one(tensor.sym_size(-1));
    const bool by_row = is_one(product_.m) ? !std::all_of(leading.begin(), leading.end(), is_one)
                                           : !leading.empty() && !is_one(leading.back());
    spec_.user.tensors[index] = {type, !by_column ? Extent::row : by_row ? Extent::tile : Extent::column};
  }

  void check_other_weights() {
    const bool has_others = args_.c.defined() || args_.zero_a.defined() || args_.out_scale.defined() ||
                            args_.out_zero.defined() || args_.out_format || args_.interleave != 0;
    TGEMM_REQUIRE(
        !has_others && product_.has_rows && product_.has_columns && spec_.only_fills_out() && !spec_.alternating,
        "other_weights is given, expected matrices, an epilogue with one result and no alternating halves, "
        "and no c, zero_a, out_scale, out_zero, out_format or interleave");
    spec_.apart = spec_.gated;
  }

  void check_squares(double epsilon) {
    const at::Tensor& squares = args_.scale_a;
    const c10::SymInt blocks = blocks_of(product_.k);
    TGEMM_REQUIRE(squares.defined() && spec_.accumulator == Type::f32 && is_matrix(squares, product_.m, blocks) &&
                      squares.is_contiguous_or_false(),
                  "rms_epsilon is given, expected operands that add up in float32, and a contiguous scale_a of [..., ",
                  product_.m, ", ", blocks, "] with the sums of squares");
    spec_.scale_a = check_tensor("scale_a", squares, type_of(squares) == Type::f32, "float32 with rms_epsilon");
    spec_.norms = true;
    // Only a call that runs needs them, and its sizes are known.
    checked_.norm = {static_cast<uint32_t>(blocks.maybe_as_int().value_or(0)),
                     static_cast<float>(product_.k.maybe_as_int().value_or(0)), static_cast<float>(epsilon)};
  }

  void check_c() {
    const Type type = check_tensor("c", args_.c, type_of(args_.c) != Type::none, kAnyDtype);
    TGEMM_REQUIRE(context_.interleave != 64, "c is given with interleave=64, expected none");
    const c10::SymDimVector shape = shape_with(product_.n, false);
    TGEMM_REQUIRE(broadcasts_to(args_.c.sym_sizes(), shape), "c has shape ", args_.c.sym_sizes(),
                  ", expected one that broadcasts to ", shown(shape));
    if (checked_.beta != 0) spec_.c = type;
  }

  void check_bias() {
    spec_.bias = check_tensor("bias", args_.bias, bits_of(type_of(args_.bias)) >= 16,
                              "float64, float32, float16, bfloat16 or int32");
    TGEMM_REQUIRE(is_per_column(args_.bias), "bias has shape ", args_.bias.sym_sizes(), ", expected ", column_shapes(),
                  over_batch());
  }

  void check_scale_a() {
    const at::Tensor& scale = args_.scale_a;
    spec_.scale_a = check_scale_type("scale_a", scale);
    if (goes_with_rows(scale)) return;
    const c10::SymInt k_blocks = blocks_of(product_.k);
    // A vector is quantised to a vector of scales.
    const bool of_vector = !product_.has_rows && is_vector_of(scale, k_blocks);
    // Beside MXFP4's groups, the blocks of an fp8 a are as long as ever.
    const bool has_blocks = context_.scale_block == kScaleBlock || (context_.scale_block != 0 && is_fp8(checked_.a));
    TGEMM_REQUIRE(has_blocks && (of_vector || is_matrix(scale, product_.m, k_blocks)), "scale_a has shape ",
                  scale.sym_sizes(), ", expected ", row_shapes(), ", or with scale_block=128 [..., ", product_.m, ", ",
                  k_blocks, "]", over_batch());
    checked_.block_scales.a = true;
    spec_.scale_a = Type::none;
  }

  bool low_bit() const { return is_low_bit(checked_.a, checked_.b); }

  Type check_scale_b_type() const {
    if (!low_bit()) return check_scale_type("scale_b", args_.scale_b);
    const Type type = scale_type_of(args_.scale_b.scalar_type());
    return check_tensor("scale_b", args_.scale_b,
                        type == Type::f32 || bits_of(type) == 16 || type == Type::e4m3 || type == Type::e8m0,
                        "float32, float16, bfloat16, float8_e4m3fn or float8_e8m0fnu");
  }

  void check_scale_b() {
    const at::Tensor& scale = args_.scale_b;
    spec_.scale_b = check_scale_b_type();
    if (low_bit()) checked_.block_scales.segment = 1;
    if (is_per_matrix(scale) || is_per_column(scale)) return;
    const int64_t block = context_.scale_block != 0 ? context_.scale_block : kScaleBlock;
    const c10::SymInt k_blocks = blocks_of(product_.k, block);
    const c10::SymInt n_blocks = block == kScaleBlock ? blocks_of(product_.n) : product_.n;
    const bool in_blocks =
        context_.scale_block != 0 && (is_matrix(scale, k_blocks, n_blocks) || is_matrix(scale, k_blocks, product_.n));
    TGEMM_REQUIRE(in_blocks, "scale_b has shape ", scale.sym_sizes(), ", expected one element, ", column_shapes(),
                  ", or with scale_block=", block, " [..., ", k_blocks, ", ", n_blocks, "]",
                  block == kScaleBlock ? c10::str(" or [..., ", k_blocks, ", ", product_.n, "]") : "", over_batch(),
                  is_matrix(scale, product_.n, 1)
                      ? ". Checkpoints store one scale a channel as [N, 1]: pass scale_b.t()"
                  : is_matrix(scale, product_.n, k_blocks) ? ". Checkpoints store them as [N, groups]: pass scale_b.t()"
                                                           : "");
    spec_.scale_b = Type::none;
    checked_.block_scales.segment = block == kScaleBlock && same(scale.sym_size(-1), n_blocks) ? kScaleBlock : 1;
    if (low_bit()) checked_.group = block;
    else checked_.block_scales.b = true;
  }

  void check_scale_b2() {
    const at::Tensor& scale = args_.scale_b2;
    spec_.scale_b2 = check_scale_type("scale_b2", scale);
    TGEMM_REQUIRE(low_bit(), "scale_b2 is given with operands of one kind, expected a low-bit weight");
    TGEMM_REQUIRE(is_per_matrix(scale) || is_per_column(scale), "scale_b2 has shape ", scale.sym_sizes(),
                  ", expected one element, ", column_shapes(), over_batch());
  }

  void check_zero_b() const {
    const at::Tensor& zero = args_.zero_b;
    check_tensor("zero_b", zero, type_of(zero) == Type::i8 || type_of(zero) == Type::u8, "int8 or uint8");
    TGEMM_REQUIRE(low_bit() && is_integer(checked_.b), "zero_b is given with a in ", public_name_of(checked_.a),
                  " and b in ", public_name_of(checked_.b), ", expected a low-bit weight of integers");
    const bool has_scale = args_.scale_b.defined();
    TGEMM_REQUIRE(
        has_one_element(zero) || (product_.rows_of_a && is_per_matrix(zero)) ||
            (has_scale && same(zero.sym_sizes(), args_.scale_b.sym_sizes())),
        "zero_b has shape ", zero.sym_sizes(), ", expected one element",
        has_scale ? c10::str(" or scale_b's shape, ", args_.scale_b.sym_sizes()) : ", as there is no scale_b");
  }

  void check_zero_a() {
    check_int32("zero_a", args_.zero_a);
    TGEMM_REQUIRE(spec_.accumulator == Type::i32,
                  "zero_a is given with floating-point operands, expected integer operands");
    TGEMM_REQUIRE(!checked_.block_scales.any(), "zero_a is given with block scales, expected scales without blocks");
    TGEMM_REQUIRE(goes_with_rows(args_.zero_a), "zero_a has shape ", args_.zero_a.sym_sizes(), ", expected ",
                  row_shapes(), over_batch());
    spec_.zero_a = true;
  }

  void check_b_sums() const {
    const at::Tensor& sums = args_.b_sums;
    check_int32("b_sums", sums);
    TGEMM_REQUIRE(spec_.zero_a,
                  "b_sums is given without zero_a, expected both: the sums serve only to apply a zero point");
    TGEMM_REQUIRE(sums.dim() >= 1 && same(sums.sym_size(-1), product_.n) &&
                      broadcasts_to(without_last(sums.sym_sizes(), 1), product_.batch),
                  "b_sums has shape ", sums.sym_sizes(), ", expected [..., ", product_.n, "]", over_batch());
  }

  void check_out_scale(const c10::SymInt& columns) {
    const at::Tensor& scale = args_.out_scale;
    spec_.out_scale = check_scale_type("out_scale", scale);
    TGEMM_REQUIRE(args_.out_dtype || args_.out_format,
                  "out_scale is given without out_dtype, expected out_dtype or out_format too");
    if (is_per_matrix(scale) || is_per_row(scale)) return;
    TGEMM_REQUIRE(is_vector_of(scale, columns) || (scale.dim() == 2 && is_matrix(scale, 1, columns)),
                  "out_scale has shape ", scale.sym_sizes(), ", expected one element, [", columns, "], [1, ", columns,
                  "] or [..., ", product_.m, ", 1]", over_batch());
    spec_.out_scale_by_column = true;
  }

  void check_out_zero() {
    check_int32("out_zero", args_.out_zero);
    TGEMM_REQUIRE(has_one_element(args_.out_zero), "out_zero has shape ", args_.out_zero.sym_sizes(),
                  ", expected one element");
    TGEMM_REQUIRE(is_integer(spec_.out), "out_zero is given with a ", name_of(dtype_of(spec_.out)),
                  " output, expected an integer output");
    spec_.out_zero = true;
  }

  void check_interleave() {
    TGEMM_REQUIRE(!spec_.gated, "activation '", args_.activation.value_or(""),
                  "' is gated, expected none that is with interleave");
    const bool packed = context_.interleave == 64;
    TGEMM_REQUIRE(args_.out_format.has_value() == packed, "out_format is ", packed ? "missing" : "given",
                  " with interleave=", context_.interleave, ", expected it with 64 and not with 32");
    spec_.interleaved = true;
  }

  // Whether nothing but the output type keeps the call from being exact.
  bool is_whole_arithmetic() const {
    const auto absent_or_integer = [](const at::Tensor& tensor) {
      return !tensor.defined() || is_integer(type_of(tensor));
    };
    return spec_.accumulator == Type::i32 && !args_.scale_a.defined() && !args_.scale_b.defined() &&
           !args_.out_scale.defined() && fits_int32(checked_.alpha) && fits_int32(checked_.beta) &&
           absent_or_integer(args_.c) && absent_or_integer(args_.bias) && !args_.epilogue &&
           (spec_.activation == Activation::none || spec_.activation == Activation::relu);
  }

  void choose_out_type() {
    const std::optional<at::ScalarType> dtype = args_.out_dtype;
    if (args_.out_format) {
      spec_.out = check_format("out_format", args_.out_format);
      TGEMM_REQUIRE(!dtype || dtype == at::kByte, "out_dtype is ", name_of(*dtype),
                    ", expected uint8 or None under out_format");
    } else if (dtype) {
      spec_.out = type_of(*dtype);
      TGEMM_REQUIRE(spec_.out != Type::none, "out_dtype is ", name_of(*dtype), ", expected ", kAnyDtype);
    } else if (spec_.stores == 0) {
      spec_.out = Type::f32;  // nothing has that type
    } else if (context_.default_out == Type::i32 && (args_.scale_a.defined() || args_.scale_b.defined())) {
      spec_.out = Type::bf16;
    } else {
      spec_.out = context_.default_out;
      TGEMM_REQUIRE(
          spec_.out != Type::i32 || is_whole_arithmetic(),
          "out_dtype is None, expected a dtype: the default, int32, would round the result of a fractional or "
          "large alpha or beta, a floating-point c or bias, an epilogue, or an activation other than relu");
    }
    spec_.exact = spec_.out == Type::i32 && is_whole_arithmetic();
  }

  const GemmArguments& args_;
  const EpilogueContext& context_;
  Checked& checked_;
  const ProductShape& product_;
  EpilogueSpec& spec_;
};

}  // namespace

void check_epilogue(const GemmArguments& args, const EpilogueContext& context, Checked& checked) {
  EpilogueCheck(args, context, checked, checked.product).run();
  if (checked.epilogue.apart) checked.product.n *= 2;
}

}  // namespace tgemm
