#include <ATen/Context.h>

#include "core/call.h"
#include "core/family.h"
#include "core/plan_text.h"
#include "torch/check_tools.h"

namespace tgemm {
namespace {

// A symbolic size is checked when the call runs: a guard here would put a bound on every dynamic dimension.
void check_limit(const char* name, const c10::SymInt& size) {
  TGEMM_REQUIRE(size.maybe_as_int().value_or(0) <= kMaxIndex, name, " is ", size, ", expected less than 2^31");
}

void check_limits(const ProductShape& shape) {
  check_limit("M", shape.m);
  check_limit("N", shape.n);
  check_limit("K", shape.k);
}

Type check_operand_type(const char* name, const char* format_name, const at::Tensor& operand, const Name& format,
                        bool of_weight) {
  const Type packed = check_format(format_name, format, of_weight);
  const Type type = type_of(operand);
  TGEMM_REQUIRE(packed == Type::none || type == Type::u8, name, " is ", name_of(operand.scalar_type()),
                ", expected uint8 under ", format_name);
  TGEMM_REQUIRE(type != Type::none && type != Type::i32, name, " is ", name_of(operand.scalar_type()),
                ", expected float64, float32, float16, bfloat16, float8_e4m3fn, float8_e5m2, int8 or uint8");
  return packed == Type::none ? type : packed;
}

void check_operand_types(const GemmArguments& args, Checked& checked) {
  const Type a = checked.a = check_operand_type("a", "a_format", args.a, args.a_format, false);
  const Type b = checked.b = check_operand_type("b", "b_format", args.b, args.b_format, !args.a_format);
  if ((bits_of(a) == 16 && bits_of(b) < 16) || (a == Type::e4m3 && bits_of(b) == 4)) return;
  TGEMM_REQUIRE(!args.a_format || args.b_format,
                "only a_format is given, expected both a_format and b_format or neither");
  TGEMM_REQUIRE(b != Type::e4m7, "b_format is 'fp12' and a is ", name_of(args.a.scalar_type()),
                ", expected float16 or bfloat16");
  TGEMM_REQUIRE(args.a_format || !args.b_format, "only b_format is given and a is ", name_of(args.a.scalar_type()),
                ", expected both a_format and b_format, or a in float16, bfloat16 or float8_e4m3fn");
  TGEMM_REQUIRE(a == b || (is_fp8(a) && is_fp8(b)) || (is_integer(a) && is_integer(b)), "a is ",
                name_of(args.a.scalar_type()), " and b is ", name_of(args.b.scalar_type()),
                ", expected the same dtype, two fp8 dtypes, two 8-bit integer dtypes, "
                "or float16 or bfloat16 against a weight of 8 or 4 bits");
}

c10::SymDimVector broadcast_batches(const at::Tensor& a, const at::Tensor& b) {
  c10::SymIntArrayRef longer = without_last(a.sym_sizes(), 2);
  c10::SymIntArrayRef shorter = without_last(b.sym_sizes(), 2);
  if (longer.size() < shorter.size()) std::swap(longer, shorter);
  c10::SymDimVector batch(longer.begin(), longer.end());
  for (size_t i = 0; i < shorter.size(); ++i) {
    c10::SymInt& size = batch[longer.size() - shorter.size() + i];
    if (is_one(size)) size = shorter[i];
    TGEMM_REQUIRE(is_one(shorter[i]) || same(size, shorter[i]), "a has shape ", a.sym_sizes(), " and b has shape ",
                  b.sym_sizes(), ", expected batch dimensions that broadcast");
  }
  return batch;
}

ProductShape matmul_shape(const at::Tensor& a, const at::Tensor& b, const Checked& checked) {
  TGEMM_REQUIRE(a.dim() > 0 && b.dim() > 0, a.dim() == 0 ? "a" : "b", " has shape [], expected at least one dimension");
  const bool has_rows = a.dim() > 1;
  const bool has_columns = b.dim() > 1;
  const c10::SymInt k = a.sym_size(-1) * values_per_pack(checked.a);
  const bool only_b_packed = values_per_pack(checked.b) > values_per_pack(checked.a);
  const c10::SymInt units = blocks_of(k, values_per_pack(checked.b)) * units_per_pack(checked.b);
  TGEMM_REQUIRE(same(only_b_packed ? units : a.sym_size(-1), b.sym_size(has_columns ? -2 : -1)), "a has shape ",
                a.sym_sizes(), " and b has shape ", b.sym_sizes(), ", expected [..., M, K] and [..., ",
                checked.b == Type::e4m7 ? "48 * ceil(K/32)"
                : only_b_packed         ? "K/2"
                                        : "K",
                ", N] with the same K");
  return {broadcast_batches(a, b),
          has_rows ? a.sym_size(-2) : 1,
          has_columns ? b.sym_size(-1) : 1,
          k,
          has_rows,
          has_columns};
}

// From [G], [G, N] or [G, rows, columns].
void give_three_dimensions(const char* name, at::Tensor& tensor, const c10::SymInt& groups) {
  if (!tensor.defined() || (tensor.dim() <= 1 && has_one_element(tensor))) return;
  TGEMM_REQUIRE(tensor.dim() <= 3 && (has_one_element(tensor) || same(tensor.sym_size(0), groups)), name, " has shape ",
                tensor.sym_sizes(), ", expected [", groups, ", ...], with an entry for each matrix of b");
  while (tensor.dim() < 3) tensor = tensor.unsqueeze(1);
}

ProductShape grouped_shape(GemmArguments& args, const Checked& checked) {
  TGEMM_REQUIRE(args.a.dim() == 2 && args.b.dim() == 3, "a has shape ", args.a.sym_sizes(), " and b has shape ",
                args.b.sym_sizes(), ", expected [T, K] and [G, K, N]");
  ProductShape shape = matmul_shape(args.a, args.b, checked);
  const c10::SymInt groups = args.b.sym_size(0);
  check_limit("G", groups);
  check_limit("the number of rows of a", shape.m);
  for (const auto& [name, tensor] : {std::pair{"offsets", args.offsets}, {"a_rows", args.a_rows}}) {
    TGEMM_REQUIRE(!tensor.defined() || tensor.device() == args.a.device(), name, " is on ", tensor.device(),
                  ", expected ", args.a.device(), ", where a is");
  }
  shape.rows_of_a = shape.m;
  if (args.repeats != 0) {
    shape.m *= args.repeats;
  } else {
    TGEMM_REQUIRE(args.offsets.scalar_type() == at::kInt, "offsets is ", name_of(args.offsets.scalar_type()),
                  ", expected int32");
    TGEMM_REQUIRE(args.offsets.dim() == 1 && same(args.offsets.sym_size(0), groups), "offsets has shape ",
                  args.offsets.sym_sizes(), ", expected [", groups, "]: where the rows of each matrix of b end");
  }
  if (args.a_rows.defined()) {
    TGEMM_REQUIRE(is_index(args.a_rows), "a_rows is ", name_of(args.a_rows.scalar_type()), ", expected int32 or int64");
    TGEMM_REQUIRE(args.a_rows.dim() == 1, "a_rows has shape ", args.a_rows.sym_sizes(), ", expected a vector");
    shape.m = args.a_rows.sym_size(0);
  }
  give_three_dimensions("bias", args.bias, groups);
  give_three_dimensions("scale_b", args.scale_b, groups);
  give_three_dimensions("zero_b", args.zero_b, groups);
  give_three_dimensions("scale_b2", args.scale_b2, groups);
  return shape;
}

ProductShape interleaved_shape(const GemmArguments& args, Type operand) {
  const int64_t interleave = args.interleave;
  TGEMM_REQUIRE(interleave == 32 || interleave == 64, "interleave is ", interleave, ", expected 0, 32 or 64");
  TGEMM_REQUIRE(is_integer(operand) && interleave * bits_of(operand) == 8L * kRunUnits, "interleave is ", interleave,
                " with ", bits_of(operand), "-bit ", name_of(args.a.scalar_type()),
                " operands, expected 8-bit integers for 32 and 4-bit integers for 64");
  const auto interleaved = [](const at::Tensor& t) { return t.dim() == 3 && same(t.sym_size(2), kRunUnits); };
  TGEMM_REQUIRE(interleaved(args.a) && interleaved(args.b) && same(args.a.sym_size(0), args.b.sym_size(0)) &&
                    same(args.b.sym_size(1) % interleave, 0),
                "a has shape ", args.a.sym_sizes(), " and b has shape ", args.b.sym_sizes(), ", expected [K/",
                interleave, ", M, 32] and [K/", interleave, ", N, 32] with N a multiple of interleave=", interleave);
  return {{}, args.a.sym_size(1), args.b.sym_size(1), args.a.sym_size(0) * interleave};
}

Request check_request(const GemmArguments& args, const Checked& checked) {
  Request request = args.plan ? parse_plan(*args.plan) : Request{};
  if (const auto family = request.family) {
    TGEMM_REQUIRE(takes(*family, checked.a, checked.b), "plan names the family ", name_of(*family),
                  ", expected one that takes ", public_name_of(checked.a),
                  is_low_bit(checked.a, checked.b) ? " against a low-bit weight" : " operands");
  }
  request.tf32 =
      checked.a == Type::f32 && at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
                                    at::Float32Precision::TF32;
  request.fast_accum = args.fast_accum;
  request.batch_invariant = args.batch_invariant;

  // The arguments overrule the hints in the plan's text.
  if (const auto splits = args.split_k) {
    TGEMM_REQUIRE(*splits >= 1 && *splits <= kMaxSplits, "split_k is ", *splits, ", expected 1 to ", kMaxSplits);
    request.splits = static_cast<int>(*splits);
    request.tail_splits = 0;
  }
  if (const auto mode = args.split_k_mode) {
    request.split_mode = named<SplitMode>(*mode, kSplitModeNames).value_or(SplitMode::none);
    TGEMM_REQUIRE(request.split_mode != SplitMode::none, "split_k_mode is '", *mode,
                  "', expected 'serial', 'batched' or 'cluster'");
    request.split_is_hint = false;
  }
  if (request.split_mode == SplitMode::cluster && request.splits > kMaxCluster) {
    TGEMM_REQUIRE(!args.split_k || !args.split_k_mode, "split_k is ", request.splits, ", expected at most ",
                  kMaxCluster, " with split_k_mode='cluster'");
    if (args.split_k) request.split_mode = SplitMode::none;
    if (args.split_k_mode) request.splits = kMaxCluster;
  }
  return request;
}

void check_scale_block(const GemmArguments& args, const Checked& checked) {
  const int64_t block = args.scale_block;
  TGEMM_REQUIRE(block == 0 || checked.b != Type::e4m7, "scale_block is ", block, " with b_format 'fp12', expected 0");
  const bool is_mx =
      checked.b == Type::e2m1 && args.scale_b.defined() && scale_type_of(args.scale_b.scalar_type()) == Type::e8m0;
  if (is_mx && block == kMxGroup) return;
  if (is_low_bit(checked.a, checked.b) && !is_fp8(checked.a)) {
    const bool whole_blocks = block >= 0 && block <= kMaxIndex && block % kScaleBlock == 0;
    TGEMM_REQUIRE(block == 16 || block == 32 || block == 64 || whole_blocks, "scale_block is ", block,
                  ", expected 0, 16, 32, 64 or a multiple of 128 below 2^31");
    return;
  }
  TGEMM_REQUIRE(block == 0 || block == kScaleBlock, "scale_block is ", block, ", expected 0 or ", kScaleBlock,
                checked.b == Type::e2m1 ? ", or 32 with scales in float8_e8m0fnu" : "");
  TGEMM_REQUIRE(block == 0 || bits_of(checked.a) == 8, "scale_block is ", block, " with ", bits_of(checked.a),
                "-bit operands, expected 8-bit operands or a low-bit weight");
}

// The longest K whose sums cannot pass int32, if scaled sums of bytes have a longer one, and else 0. Those that the
// caller takes unscaled wrap, as torch._int_mm's do.
int64_t longest_sum_of(const GemmArguments& args, const Checked& checked) {
  const bool scaled = args.scale_a.defined() || args.scale_b.defined();
  if (!scaled || checked.epilogue.accumulator != Type::i32 || bits_of(checked.a) != 8 ||
      checked.product.m.is_symbolic())
    return 0;
  const int64_t largest_a = checked.a == Type::i8 && !args.zero_a.defined() ? 128 : 255;
  const int64_t longest = INT32_MAX / (largest_a * (checked.b == Type::i8 ? 128 : 255));
  return checked.product.k.maybe_as_int().value_or(0) > longest ? longest : 0;
}

// With each row's scale repeated as block scales, the kernels move their sums to float32 after each block.
void promote_sums(GemmArguments& args, const ProductShape& product) {
  at::Tensor scale = args.scale_a.defined() ? args.scale_a : args.a.new_ones({}, at::kFloat);
  if (scale.dim() < 2 || has_one_element(scale)) scale = scale.reshape({-1, 1});
  c10::SymDimVector shape(scale.sym_sizes());
  shape.rbegin()[1] = product.rows_of_a.value_or(product.m);
  shape.rbegin()[0] = blocks_of(product.k);
  args.scale_a = scale.expand_symint(shape);
  args.scale_block = kScaleBlock;
}

void check_quantized_dtype(const char* name, at::ScalarType dtype) {
  TGEMM_REQUIRE(dtype == at::kChar || is_fp8(type_of(dtype)), name, " is ", name_of(dtype),
                ", expected int8, float8_e4m3fn or float8_e5m2");
}

}  // namespace

c10::SymDimVector ProductShape::with_columns(const c10::SymInt& columns) const {
  c10::SymDimVector shape = rows_of_a ? c10::SymDimVector() : batch;
  if (has_rows) shape.push_back(m);
  if (has_columns) shape.push_back(columns);
  return shape;
}

c10::SymDimVector scale_shape(c10::SymIntArrayRef shape, Granularity granularity) {
  if (granularity == Granularity::tensor) return {};
  c10::SymDimVector scales(shape.begin(), shape.end());
  scales.back() = granularity == Granularity::row ? 1 : blocks_of(shape.back());
  if (granularity == Granularity::tile) scales.rbegin()[1] = blocks_of(shape.rbegin()[1]);
  return scales;
}

Type check_format(const char* name, const Name& format, bool of_weight) {
  if (!format) return Type::none;
  const Type type = named<Type>(*format, kPublicTypeNames).value_or(Type::none);
  TGEMM_REQUIRE(is_packed(type) && (of_weight || is_integer(type)), name, " is '", *format, "', expected ",
                of_weight ? "'int4', 'uint4', 'fp4' or 'fp12'" : "'int4' or 'uint4'");
  return type;
}

Checked check_gemm(GemmArguments& args) {
  Checked checked;
  const at::Device device = args.a.device();
  TGEMM_REQUIRE(args.b.device() == device, "b is on ", args.b.device(), ", expected ", device, ", where a is");
  check_operand_types(args, checked);
  const Type operand = checked.a;
  checked.product = is_grouped(args.op)    ? grouped_shape(args, checked)
                    : args.interleave != 0 ? interleaved_shape(args, operand)
                                           : matmul_shape(args.a, args.b, checked);
  check_limits(checked.product);
  check_scale_block(args, checked);
  if (quantizes(args.op)) check_quantized_dtype("out_dtype", args.out_dtype.value());
  if (args.op == kGemmOut) {
    TGEMM_REQUIRE(args.out.device() == device, "out is on ", args.out.device(), ", expected ", device, ", where a is");
    TGEMM_REQUIRE(args.out_format ? type_of(args.out) == Type::u8 : type_of(args.out) != Type::none, "out is ",
                  name_of(args.out.scalar_type()), ", expected ",
                  args.out_format ? "uint8 under out_format" : "a dtype that out_dtype accepts");
  }

  const Type default_out = is_integer(operand) ? Type::i32 : is_fp8(operand) ? Type::bf16 : operand;
  check_epilogue(args, {accumulator_type(operand), default_out, device, args.scale_block, args.interleave}, checked);
  checked.longest_sum = longest_sum_of(args, checked);
  // Block scales go with neither of these, so there the runtime cuts K.
  if (checked.longest_sum != 0 && !args.zero_a.defined() && args.interleave == 0) {
    promote_sums(args, checked.product);
    return check_gemm(args);
  }
  checked.epilogue.quantize = quantizes(args.op);
  checked.epilogue.gathered = checked.epilogue.scale_a != Type::none && (args.a_rows.defined() || args.repeats != 0) &&
                              !has_one_element(args.scale_a);
  TGEMM_REQUIRE(!checked.epilogue.quantize || checked.product.has_columns, "b has shape ", args.b.sym_sizes(),
                ", expected [..., K, N]: gemm_quant scales blocks of columns");
  checked.request = check_request(args, checked);
  checked.pads_rows = args.pads_rows;
  TGEMM_REQUIRE(!args.pads_rows || (checked.product.has_columns && args.interleave == 0 && !args.out_format),
                "pads_rows is given, expected a b of [..., K, N], and no interleave or out_format");

  TGEMM_REQUIRE(!args.out.defined() || same(args.out.sym_sizes(), checked.out_shape), "out has shape ",
                args.out.sym_sizes(), ", expected ", shown(checked.out_shape));
  return checked;
}

Checked check_reduce(const GemmArguments& args) {
  const at::Tensor& partials = args.partials;
  const Type type = type_of(partials);
  TGEMM_REQUIRE(type == Type::f32 || type == Type::i32 || type == Type::f64, "partials is ",
                name_of(partials.scalar_type()), ", expected float32, int32 or float64");
  TGEMM_REQUIRE(partials.dim() >= 3, "partials has shape ", partials.sym_sizes(), ", expected [splits, ..., M, N]");
  const c10::SymIntArrayRef batch = without_last(partials.sym_sizes(), 2).slice(1);
  Checked checked;
  checked.product = {{batch.begin(), batch.end()}, partials.sym_size(-2), partials.sym_size(-1)};
  check_limit("the number of partials", partials.sym_size(0));
  check_limits(checked.product);
  check_epilogue(args, {type, type, partials.device()}, checked);
  return checked;
}

Granularity check_quantize(const at::Tensor& x, at::ScalarType dtype, std::string_view granularity) {
  const Type type = type_of(x);
  TGEMM_REQUIRE(type == Type::f32 || bits_of(type) == 16, "x is ", name_of(x.scalar_type()),
                ", expected float32, float16 or bfloat16");
  check_quantized_dtype("dtype", dtype);
  const auto known = named<Granularity>(granularity, std::array{"tensor", "row", "block", "tile"});
  TGEMM_REQUIRE(known, "granularity is '", granularity, "', expected 'tensor', 'row', 'block' or 'tile'");
  const int dims = known == Granularity::tile ? 2 : 1;
  TGEMM_REQUIRE(x.dim() >= dims, "x has shape ", x.sym_sizes(), ", expected at least ", dims,
                dims == 1 ? " dimension" : " dimensions", " for granularity '", granularity, "'");
  c10::SymInt rows = 1;
  for (const c10::SymInt& size : without_last(x.sym_sizes(), 1)) rows *= size;
  check_limit("the number of rows of x", rows);
  if (known == Granularity::block || known == Granularity::tile)
    check_limit("the number of blocks of x", rows * blocks_of(x.sym_size(-1)));
  return *known;
}

}  // namespace tgemm
