#include "torch/arguments.h"

namespace tgemm {
namespace {

// Takes values in the order of the schema.
class Reader {
 public:
  explicit Reader(c10::ArrayRef<c10::IValue> values) : next_(values.begin()) {}

  template <class Field>
  void operator()(const char* /*type*/, const char* /*name*/, Field& field) {
    read(*next_++, field);
  }

 private:
  static void read(const c10::IValue& value, at::Tensor& field) {
    if (!value.isNone()) field = value.toTensor();
  }
  static void read(const c10::IValue& value, at::Scalar& field) { field = value.toScalar(); }
  static void read(const c10::IValue& value, std::string_view& field) { field = value.toStringView(); }
  static void read(const c10::IValue& value, at::ScalarType& field) { field = value.toScalarType(); }
  static void read(const c10::IValue& value, int64_t& field) { field = value.toInt(); }
  static void read(const c10::IValue& value, double& field) { field = value.toDouble(); }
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

class SchemaWriter {
 public:
  // Parameters have defaults from the one named `first_default` on. With `keywords`, a `*` follows the first tensors.
  SchemaWriter(std::string_view first_default, bool keywords) : first_default_(first_default), keywords_(keywords) {}

  template <class Field>
  void operator()(std::string_view type, std::string_view name, const Field& initial) {
    has_defaults_ |= name == first_default_;
    if (keywords_ && !type.starts_with("Tensor")) {
      parameters_.emplace_back("*");
      keywords_ = false;
    }
    c10::IValue value;
    if constexpr (std::is_integral_v<Field> || std::is_same_v<Field, at::Scalar>) value = initial;
    parameters_.push_back(c10::str(type, " ", name, has_defaults_ ? c10::str("=", value) : ""));
  }

  std::string text() const { return c10::Join(", ", parameters_); }

 private:
  std::string_view first_default_;
  bool keywords_;
  bool has_defaults_ = false;
  std::vector<std::string> parameters_;
};

template <class Arguments>
std::string parameters_of(Arguments args, SchemaWriter writer) {
  args.for_each_field(writer);
  return writer.text();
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

void transpose_weight(GemmArguments& args) {
  for (at::Tensor* tensor : {&args.b, &args.scale_b, &args.zero_b, &args.scale_b2}) *tensor = transposed(*tensor);
}

}  // namespace

std::string gemm_parameters(GemmOp op) {
  return parameters_of(GemmArguments{op}, {is_grouped(op) ? "a_rows" : "c", true});
}

std::string planning_parameters() { return parameters_of(PlanningArguments{}, {"c", true}); }

// PyTorch spends time on each default and keyword, so an eager layer's operator has none.
std::string linear_parameters() { return parameters_of(LinearArguments{}, {"", false}); }

std::string experts_parameters() { return parameters_of(ExpertsArguments{}, {"epilogue_args", false}); }

GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values) {
  GemmArguments args{op};
  args.for_each_field(Reader(values));
  if (op == kGemmOut) args.out_dtype = args.out.scalar_type();
  if (quantizes(op)) args.out_dtype = args.out_dtype.value_or(at::kFloat8_e4m3fn);
  return args;
}

PlanningArguments read_planning_arguments(c10::ArrayRef<c10::IValue> values) {
  PlanningArguments args;
  args.for_each_field(Reader(values));
  return args;
}

LinearArguments read_linear_arguments(c10::ArrayRef<c10::IValue> values) {
  LinearArguments args;
  args.for_each_field(Reader(values));
  transpose_weight(args.product);
  return args;
}

ExpertsArguments read_experts_arguments(c10::ArrayRef<c10::IValue> values) {
  ExpertsArguments args;
  args.for_each_field(Reader(values));
  transpose_weight(args.gate_up);
  transpose_weight(args.down);
  args.down.b_format = args.gate_up.b_format;
  args.down.batch_invariant = args.gate_up.batch_invariant;
  return args;
}

}  // namespace tgemm
