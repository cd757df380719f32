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

  template <class T>
  static void read(const c10::IValue& value, std::optional<T>& field) {
    if (!value.isNone()) read(value, field.emplace());
  }

  const c10::IValue* next_;
};

}  // namespace

std::string gemm_parameters(GemmOp op) {
  const bool writes = op == GemmOp::gemm_out;
  const bool quantizes = op == GemmOp::gemm_quant;
  return c10::str(
      writes ? "Tensor(a!) out, " : "",
      "Tensor a, Tensor b, Tensor? c=None, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
      "Tensor? zero_a=None, Tensor? b_sums=None, ",
      quantizes ? "" : "Tensor? out_scale=None, Tensor? out_zero=None, ",
      "Tensor? zero_b=None, Tensor? scale_b2=None, *, Scalar alpha=1, Scalar beta=1, str? activation=None, ",
      writes ? "" : "ScalarType? out_dtype=None, ", "str? a_format=None, str? b_format=None, int scale_block=0, ",
      quantizes ? "" : "str? out_format=None, int interleave=0, ",
      "int? split_k=None, str? split_k_mode=None, bool fast_accum=False, bool batch_invariant=False, "
      "str? plan=None");
}

GemmArguments read_gemm_arguments(GemmOp op, c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  GemmArguments args;
  args.op = op;
  if (op == GemmOp::gemm_out) read(args.out);
  read(args.a, args.b, args.c, args.bias, args.scale_a, args.scale_b, args.zero_a, args.b_sums);
  if (op != GemmOp::gemm_quant) read(args.out_scale, args.out_zero);
  read(args.zero_b, args.scale_b2, args.alpha, args.beta, args.activation);
  if (op != GemmOp::gemm_out) read(args.out_dtype);
  read(args.a_format, args.b_format, args.scale_block);
  if (op != GemmOp::gemm_quant) read(args.out_format, args.interleave);
  read(args.split_k, args.split_k_mode, args.fast_accum, args.batch_invariant, args.plan);

  if (op == GemmOp::gemm_out) args.out_dtype = args.out.scalar_type();
  if (op == GemmOp::gemm_quant) args.out_dtype = args.out_dtype.value_or(at::kFloat8_e4m3fn);
  return args;
}

std::string reduce_parameters() {
  return "Tensor partials, Tensor? c=None, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
         "Tensor? out_scale=None, Tensor? out_zero=None, *, Scalar alpha=1, Scalar beta=1, str? activation=None, "
         "ScalarType? out_dtype=None, str? out_format=None";
}

ReduceArguments read_reduce_arguments(c10::ArrayRef<c10::IValue> values) {
  Reader read(values);
  ReduceArguments args;
  read(args.partials, args.c, args.bias, args.scale_a, args.scale_b, args.out_scale, args.out_zero);
  read(args.alpha, args.beta, args.activation, args.out_dtype, args.out_format);
  return args;
}

}  // namespace tgemm
