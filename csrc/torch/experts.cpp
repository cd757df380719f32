// The private operators behind nn.Experts: a whole layer in one call, and its first and last step by themselves.
#include "runtime/experts.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "kernels/passes/host.h"
#include "torch/check_tools.h"
#include "torch/current_stream.h"
#include "torch/matrices.h"
#include "torch/operators.h"

namespace tgemm {
namespace {

at::Tensor new_indices(const at::Tensor& like, const c10::SymInt& count) { return new_tensor({count}, at::kInt, like); }

template <class T>
T* data_of(const at::Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

void check_routing(const at::Tensor& ids, int64_t experts) {
  TGEMM_REQUIRE(is_index(ids), "expert_ids is ", name_of(ids.scalar_type()), ", expected int32 or int64");
  TGEMM_REQUIRE(ids.dim() == 2, "expert_ids has shape ", ids.sym_sizes(), ", expected [tokens, top_k]");
  TGEMM_REQUIRE(experts >= 1 && experts <= kMaxExperts, "there are ", experts, " experts, expected 1 to ", kMaxExperts);
}

void check_weights(const at::Tensor& weights, const at::Tensor& ids, const at::Tensor& x) {
  const auto is_wide_float = [](const at::Tensor& t) { return t.is_floating_point() && t.element_size() > 1; };
  TGEMM_REQUIRE(is_wide_float(x), "x is ", name_of(x.scalar_type()), ", expected floats of 16 bits or more");
  TGEMM_REQUIRE(is_wide_float(weights), "expert_weights is ", name_of(weights.scalar_type()),
                ", expected floats of 16 bits or more");
  TGEMM_REQUIRE(same(weights.sym_sizes(), ids.sym_sizes()), "expert_weights has shape ", weights.sym_sizes(),
                ", expected that of expert_ids, ", ids.sym_sizes());
  TGEMM_REQUIRE(ids.device() == x.device() && weights.device() == x.device(), "expert_ids is on ", ids.device(),
                " and expert_weights on ", weights.device(), ", expected ", x.device(), ", where x is");
}

// Where each expert's rows end, the token of each row, and the row of each pair.
using Order = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

Order order_and_clear(const at::Tensor& given_ids, int64_t experts, const ExpertCounters* counters) {
  check_routing(given_ids, experts);
  const at::Tensor ends = new_indices(given_ids, experts);
  const at::Tensor tokens = new_indices(given_ids, given_ids.sym_numel());
  const at::Tensor places = new_indices(given_ids, given_ids.sym_numel());
  if (!has_work(places)) return {ends.is_meta() ? ends : ends.zero_(), tokens, places};
  TGEMM_REQUIRE(places.numel() <= kMostPairs, "there are ", places.numel(), " pairs, expected at most ", kMostPairs);
  const at::Tensor ids = given_ids.reshape(-1);
  if (ids.is_cpu()) {
    const at::Tensor buckets = at::where(ids.ge(0).logical_and(ids < experts), ids, experts);
    const at::Tensor pairs = buckets.argsort(/*stable=*/true);
    ends.copy_(at::bincount(buckets, {}, experts + 1).narrow(0, 0, experts).cumsum(0));
    tokens.copy_(pairs.floor_divide(given_ids.size(1)));
    places.scatter_(0, pairs, at::arange(pairs.numel(), places.options()));
    return {ends, tokens, places};
  }
  CurrentStream stream(ids.device());
  run_order(stream, {.ids = indices_of(ids),
                     .pairs = static_cast<uint32_t>(ids.numel()),
                     .experts = static_cast<uint32_t>(experts),
                     .top_k = Divisor::of(given_ids.size(1)),
                     .ends = data_of<int32_t>(ends),
                     .tokens = data_of<int32_t>(tokens),
                     .places = data_of<int32_t>(places),
                     .to_clear = counters != nullptr ? counters->first() : nullptr,
                     .clear_count = counters != nullptr ? counters->count() : 0});
  return {ends, tokens, places};
}

Order order_pairs(const at::Tensor& ids, int64_t experts) { return order_and_clear(ids, experts, nullptr); }

// All are contiguous. Without `places`, the rows are in the pairs' order.
struct WeightedSum {
  at::Tensor rows, ids, weights, places, out;
  int64_t experts;

  Combine arguments() const {
    return {.ids = indices_of(ids),
            .weights = weights.const_data_ptr(),
            .weight_type = type_of(weights),
            .places = places.defined() ? data_of<int32_t>(places) : nullptr,
            .rows = rows.const_data_ptr(),
            .out = out.mutable_data_ptr(),
            .top_k = Divisor::of(ids.size(1)),
            .experts = static_cast<uint32_t>(experts),
            .columns = static_cast<uint32_t>(out.size(1))};
  }

  void run() const {
    if (!has_work(out)) return;
    if (takes_cuda_path(out) && ids.numel() > 0) {
      CurrentStream stream(out.device());
      return run_combine(stream, arguments(), type_of(out), out.size(0));
    }
    at::Tensor sums = at::zeros(out.sizes(), out.options().dtype(at::promoteTypes(out.scalar_type(), at::kFloat)));
    for (int64_t slot = 0; slot < ids.size(1); ++slot) {
      const at::Tensor id = ids.narrow(1, slot, 1);
      const at::Tensor row = rows.index_select(0, places.view(ids.sizes()).select(1, slot));
      const at::Tensor term = row.to(sums.scalar_type()) * weights.narrow(1, slot, 1).to(sums.scalar_type());
      sums += at::where(id.ge(0).logical_and(id < experts), term, 0);
    }
    out.copy_(sums);
  }
};

// `places` is that of order_pairs.
at::Tensor combine(const at::Tensor& rows, const at::Tensor& ids, const at::Tensor& weights, const at::Tensor& places,
                   int64_t experts) {
  check_routing(ids, experts);
  check_weights(weights, ids, rows);
  TGEMM_REQUIRE(rows.dim() == 2 && same(rows.sym_size(0), ids.sym_numel()) && places.scalar_type() == at::kInt &&
                    same(places.sym_numel(), ids.sym_numel()),
                "the experts' rows have shape ", rows.sym_sizes(), ", expected one for each of ", ids.sym_numel(),
                " pairs");
  at::Tensor out = new_tensor({ids.sym_size(0), rows.sym_size(1)}, rows.scalar_type(), rows);
  if (has_work(out))
    WeightedSum{rows.contiguous(), ids.contiguous(), weights.contiguous(), places.contiguous(), out, experts}.run();
  return out;
}

// A weight is [E, N, K] or its transpose.
int64_t slice_tokens(const at::Tensor& x, const at::Tensor& ids, const at::Tensor& gate_up, const at::Tensor& down,
                     int64_t first_columns, int64_t inner, bool in_steps) {
  const auto known = [](const c10::SymInt& size) { return size.guard_int(__FILE__, __LINE__); };
  const auto copied_bytes = [&](const at::Tensor& weight) {
    const int64_t pitch = max(known(weight.sym_stride(1)), known(weight.sym_stride(2))) * weight.element_size();
    return pitch % kVectorBytes == 0 ? 0 : known(weight.sym_numel()) * weight.element_size();
  };
  return tokens_per_slice({.hidden = known(x.sym_size(1)),
                           .first_columns = first_columns,
                           .inner = inner,
                           .top_k = known(ids.sym_size(1)),
                           .value_bytes = x.element_size(),
                           .copied_weight_bytes = max(copied_bytes(gate_up), copied_bytes(down)),
                           .in_steps = in_steps});
}

// K, rounded up to whole packs.
int64_t inputs_of(const GemmArguments& product) {
  const Type type = check_format("b_format", product.b_format, true);
  return product.b.size(1) / units_per_pack(type) * values_per_pack(type);
}

// Slices of about one size.
std::vector<at::Tensor> slices_of(const at::Tensor& by_token, int64_t most_tokens) {
  if (by_token.sym_size(0) <= most_tokens) return {by_token};
  const c10::SymInt count = (by_token.sym_size(0) + most_tokens - 1) / most_tokens;
  return by_token.tensor_split(count.guard_int(__FILE__, __LINE__));
}

void check_tokens(const at::Tensor& x, const at::Tensor& ids, const at::Tensor& weights, int64_t experts) {
  check_routing(ids, experts);
  check_weights(weights, ids, x);
  TGEMM_REQUIRE(x.dim() == 2 && same(x.sym_size(0), ids.sym_size(0)), "x has shape ", x.sym_sizes(), " and expert_ids ",
                ids.sym_sizes(), ", expected [tokens, H] and [tokens, top_k]");
}

// For a layer that Python runs a step at a time.
std::tuple<std::vector<at::Tensor>, std::vector<at::Tensor>, std::vector<at::Tensor>> slice_inputs(
    const at::Tensor& x, const at::Tensor& ids, const at::Tensor& weights, const at::Tensor& gate_up,
    const at::Tensor& down) {
  check_tokens(x, ids, weights, down.sym_size(0).guard_int(__FILE__, __LINE__));
  const int64_t columns = gate_up.sym_size(1).guard_int(__FILE__, __LINE__);
  const int64_t tokens = slice_tokens(x, ids, gate_up, down, columns, columns, true);
  return {slices_of(x, tokens), slices_of(ids, tokens), slices_of(weights, tokens)};
}

class Layer {
 public:
  explicit Layer(ExpertsArguments args) : args_(std::move(args)) {
    for (const GemmArguments* product : {&args_.gate_up, &args_.down})
      TGEMM_REQUIRE(product->b.dim() == 3, "a weight has shape ", product->b.sym_sizes(),
                    ", expected three dimensions");
    experts_ = args_.down.b.sym_size(0).guard_int(__FILE__, __LINE__);
    check_tokens(args_.x, args_.ids, args_.weights, experts_);
  }

  at::Tensor run() const {
    const at::Tensor& x = args_.x;
    const at::Tensor& gate_up = args_.gate_up.b;
    const at::Tensor& down = args_.down.b;
    at::Tensor out = new_tensor({x.sym_size(0), down.sym_size(2)}, x.scalar_type(), x);
    const at::Tensor ids = args_.ids.contiguous();
    const at::Tensor weights = args_.weights.contiguous();
    const bool is_traced = x.is_meta() && !takes_cuda_path(x);
    const int64_t tokens =
        is_traced ? 0 : slice_tokens(x, ids, gate_up, down, gate_up.size(2), inputs_of(args_.down), false);
    if (is_traced || x.size(0) <= tokens) {
      run_slice(x, {.ids = ids, .weights = weights, .out = out, .experts = experts_});
      return out;
    }
    const std::array slices{slices_of(x, tokens), slices_of(ids, tokens), slices_of(weights, tokens),
                            slices_of(out, tokens)};
    for (size_t i = 0; i < slices[0].size(); ++i)
      run_slice(slices[0][i], {.ids = slices[1][i], .weights = slices[2][i], .out = slices[3][i], .experts = experts_});
    return out;
  }

 private:
  void run_slice(const at::Tensor& x, WeightedSum sum) const {
    GemmArguments first = args_.gate_up;
    GemmArguments second = args_.down;
    first.a = x;
    if (args_.granularity) {
      first.op = kGroupedQuant;
      first.out_dtype = quantized_like(first);
      std::tie(first.a, first.scale_a) = quantize(x, *first.out_dtype, *args_.granularity);
      if (second.scale_block == 0) second.scale_block = kScaleBlock;
    }
    second.out_dtype = x.scalar_type();
    const auto multiply = [&](const Regrouping& of_first, const Regrouping& of_second) {
      second.a = new_product(first, of_first);
      if (args_.granularity) second.scale_a = first.out_scale;
      return new_product(second, [&](Grouping& grouping, const at::Tensor& rows) {
        grouping.groups.settled = has_work(second.a);
        of_second(grouping, rows);
      });
    };

    if (takes_cuda_path(x) && skips_ordering(x.size(0), sum.ids.numel(), experts_)) {
      first.offsets = second.offsets = sum.ids;
      first.repeats = sum.ids.size(1);
      second.repeats = 1;
      const ExpertCounters counters =
          ExpertCounters::of_arrivals(CurrentStream(x.device()), x.size(0), sum.out.size(1));
      multiply([&](Grouping& grouping, const at::Tensor& /*out*/) { counters.clear_in(grouping); },
               [&](Grouping& grouping, const at::Tensor& rows) {
                 sum.rows = rows;
                 counters.combine_in(grouping, sum.arguments());
               });
      return;
    }
    std::optional<ExpertCounters> counters;
    if (takes_cuda_path(x)) counters = ExpertCounters::of_claims(CurrentStream(x.device()));
    std::tie(first.offsets, first.a_rows, sum.places) =
        order_and_clear(sum.ids, experts_, counters ? &*counters : nullptr);
    second.offsets = first.offsets;
    const auto claiming = [&](int product) {
      return [&counters, product](Grouping& grouping, const at::Tensor& /*out*/) {
        counters.value().claim_in(grouping, product);
      };
    };
    sum.rows = multiply(claiming(0), claiming(1));
    sum.run();
  }

  ExpertsArguments args_;
  int64_t experts_ = 0;
};

void experts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  at::Tensor out = Layer(read_experts_arguments(arguments_of(op, *stack))).run();
  return_from(op, *stack, std::move(out));
}

void register_kernels(torch::Library& library) {
  library.impl("_experts", torch::CppFunction::makeFromBoxedFunction<&experts>());
  library.impl("_order_pairs", &order_pairs);
  library.impl("_combine", &combine);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tgemm, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag};
  library.def(("_experts(" + experts_parameters() + ") -> Tensor").c_str(), tags);
  library.def(
      "_slice_inputs(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down) -> (Tensor[], Tensor[], "
      "Tensor[])",
      &slice_inputs, tags);
  library.def("_order_pairs(Tensor ids, int experts) -> (Tensor, Tensor, Tensor)", tags);
  library.def("_combine(Tensor rows, Tensor ids, Tensor weights, Tensor places, int experts) -> Tensor", tags);
}

TORCH_LIBRARY_IMPL(tgemm, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, Meta, library) { register_kernels(library); }

}  // namespace tgemm
