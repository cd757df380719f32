#include "torch/arguments.h"

namespace tgemm {
namespace {

// Takes values in the order of the schema.
class Reader {
 public:
  explicit Reader(c10::ArrayRef<c10::IValue> values) : next_(values.begin()) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(*next_++, fields), ...);
  }

 private:
  static void read(const c10::IValue& value, at::Tensor& field) {
    if (!value.isNone()) field = value.toTensor();
  }
  static void read(const c10::IValue& value, at::Scalar& field) { field = value.toScalar(); }
  static void read(const c10::IValue& value, std::string_view& field) { field = value.toStringView(); }
  static void read(const c10::IValue& value, at::ScalarType& field) { field = value.toScalarType(); }
  static void read(const c10::IValue& value, int64_t& field) { field = value.toInt(); }
  static void read(const c10::IValue& value, bool& field) { field = value.toBool(); }
  static void read(const c10::IValue& value, std::vector<at::Tensor>& field) {
    if (!value.isNone()) field = value.toTensorVector();
  }
  static void read(const c10::IValue& value, std::vector<double>& field) {
    if (!value.isNone()) field = value.toDoubleVector();
  }

  template <class T>
  static void read(const c10::IValue& value, std::optional<T>& field) {
    if (!value.isNone()) read(value, field.emplace());
  }

  const c10::IValue* next_;
};

constexpr const char* kProgramTensors = "Tensor[]? epilogue_args=None, ";
constexpr const char* kProgram = ", str? epilogue=None, float[]? epilogue_numbers=None";

std::string weight_parameters(const char* name) {
  return c10::str("Tensor ", name, ", Tensor? ", name, "_bias, Tensor? ", name, "_scale, Tensor? ", name,
                  "_zero_point, Tensor? ", name, "_scale_2, int ", name, "_scale_block, ");
}

// On CUDA without the dispatcher, which would take ten times as long.
at::Tensor transposed(const at::Tensor& matrices) {
  if (!matrices.defined() || matrices.dim() < 2) return matrices;
  if (!matrices.is_cuda()) return matrices.transpose(-1, -2);
  at::Tensor alias =
      at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(matrices.storage()),
                                               c10::DispatchKeySet(c10::DispatchKey::CUDA), matrices.dtype());
  at::DimVector sizes(matrices.sizes());
  at::DimVector strides(matrices.strides());
  std::swap(sizes.rbegin()[0], sizes.rbegin()[1]);
  std::swap(strides.rbegin()[0], strides.rbegin()[1]);
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, matrices.storage_offset());
  return alias;
}

void read_weight(Reader& read, GemmArguments& args) {
  read(args.b, args.bias, args.scale_b, args.zero_b, args.scale_b2, args.scale_block);
  for (at::Tensor* tensor : {&args.b, &args.scale_b, &args.zero_b, &args.scale_b2}) *tensor = transposed(*tensor);
}

void read_grouped(Reader& read, GemmArguments& args) {
  read(args.a, args.b, args.offsets, args.a_rows, args.bias, args.scale_a, args.scale_b, args.zero_b, args.scale_b2);
  read(args.epilogue_args, args.activation, args.out_dtype, args.b_format, args.scale_block);
  read(args.fast_accum, args.batch_invariant, args.plan);
}

void read_dense(Reader& read, GemmArguments& args) {
  const GemmOp op = args.op;
  if (op == GemmOp::gemm_out) read(args.out);
  read(args.a, args.b, args.c, args.bias, args.scale_a, args.scale_b, args.zero_a, args.b_sums);
  if (op != GemmOp::gemm_quant) read(args.out_scale, args.out_zero);
  read(args.zero_b, args.scale_b2, args.epilogue_args, args.alpha, args.beta, args.activation);
  if (op != GemmOp::gemm_out) read(args.out_dtype);
  read(args.a_format, args.b_format, args.scale_block);
  if (op != GemmOp::gemm_quant) read(args.out_format, args.interleave);
  read(args.split_k, args.split_k_mode, args.fast_accum, args.batch_invariant, args.plan);
}

}  // namespace

std::string gemm_parameters(GemmOp op) {
  if (is_grouped(op)) {
    return c10::str(
        "Tensor a, Tensor b, Tensor offsets, Tensor? a_rows=None, Tensor? bias=None, Tensor? scale_a=None, "
        "Tensor? scale_b=None, Tensor? zero_b=None, Tensor? scale_b2=None, ",
        kProgramTensors,
        "*, str? activation=None, ScalarType? out_dtype=None, str? b_format=None, int scale_block=0, "
        "bool fast_accum=False, bool batch_invariant=False, str? plan=None",
        kProgram);
  }
  const bool writes = op == GemmOp::gemm_out;
  return c10::str(writes ? "Tensor(a!) out, " : "",
                  "Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
                  "Tensor? zero_a=None, Tensor? b_sums=None, ",
                  quantizes(op) ? "" : "Tensor? out_scale=None, Tensor? out_zero=None, ",
                  "Tensor? zero_b=None, Tensor? scale_b2=None, ", kProgramTensors,
                  "*, Scalar alpha=1, Scalar beta=1, str? activation=None, ",
                  writes ? "" : "ScalarType? out_dtype=None, ",
                  "str? a_format=None, str? b_format=None, int scale_block=0, ",
                  quantizes(op) ? "" : "str? out_format=None, int interleave=0, ",
                  "int? split_k=None, str? split_k_mode=None, bool fast_accum=False, bool batch_invariant=False, "
                  "str? plan=None",
                  kProgram);
}

GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  GemmArguments args;
  args.op = op;
  if (is_grouped(op)) read_grouped(read, args);
  else read_dense(read, args);
  read(args.epilogue, args.epilogue_numbers);

  if (op == GemmOp::gemm_out) args.out_dtype = args.out.scalar_type();
  if (quantizes(op)) args.out_dtype = args.out_dtype.value_or(at::kFloat8_e4m3fn);
  return args;
}

std::string reduce_parameters() {
  return c10::str(
      "Tensor partials, Tensor? c=None, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
      "Tensor? out_scale=None, Tensor? out_zero=None, ",
      kProgramTensors,
      "*, Scalar alpha=1, Scalar beta=1, str? activation=None, "
      "ScalarType? out_dtype=None, str? out_format=None",
      kProgram);
}

ReduceArguments read_reduce_arguments(c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  ReduceArguments args;
  read(args.partials, args.c, args.bias, args.scale_a, args.scale_b, args.out_scale, args.out_zero, args.epilogue_args);
  read(args.alpha, args.beta, args.activation, args.out_dtype, args.out_format, args.epilogue, args.epilogue_numbers);
  return args;
}

// PyTorch spends time on each parameter, given or not, so these have no defaults and no keywords.
std::string linear_parameters() {
  return "Tensor x, " + weight_parameters("weight") +
         "str? b_format, str? granularity, str? activation, bool batch_invariant, Tensor? x_scale, ScalarType? "
         "out_dtype";
}

LinearArguments read_linear_arguments(c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  LinearArguments args;
  read(args.product.a);
  read_weight(read, args.product);
  read(args.product.b_format, args.granularity, args.product.activation, args.product.batch_invariant);
  read(args.product.scale_a, args.product.out_dtype);
  return args;
}

std::string experts_parameters() {
  return c10::str(
      "Tensor x, Tensor ids, Tensor weights, ", weight_parameters("gate_up"), weight_parameters("down"),
      "str? b_format, str? granularity, str? activation, bool batch_invariant, Tensor[]? epilogue_args=None", kProgram);
}

ExpertsArguments read_experts_arguments(c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  ExpertsArguments args;
  GemmArguments& first = args.gate_up;
  read(args.x, args.ids, args.weights);
  read_weight(read, first);
  read_weight(read, args.down);
  read(first.b_format, args.granularity, first.activation, first.batch_invariant);
  read(first.epilogue_args, first.epilogue, first.epilogue_numbers);
  first.op = args.down.op = GemmOp::grouped_gemm;
  args.down.b_format = first.b_format;
  args.down.batch_invariant = first.batch_invariant;
  return args;
}

}  // namespace tgemm
