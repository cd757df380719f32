// The private operators behind nn.Experts: a whole layer in one call, and its first and last step by themselves.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bincount.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "kernels/passes/host.h"
#include "runtime/gemm.h"
#include "torch/check_tools.h"
#include "torch/current_stream.h"
#include "torch/matrices.h"
#include "torch/operators.h"

namespace tgemm {
namespace {

// Longer inputs go in slices. The allocator's rounding leaves the rows under 1 GiB.
constexpr int64_t kWorkspaceBytes = 960L << 20;
constexpr int64_t kMostPairs = 1 << 18;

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

Order order_and_clear(const at::Tensor& given_ids, int64_t experts, const at::Tensor& counters) {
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
                     .to_clear = counters.defined() ? data_of<uint32_t>(counters) : nullptr,
                     .clear_count = static_cast<uint32_t>(counters.defined() ? counters.numel() : 0)});
  return {ends, tokens, places};
}

Order order_pairs(const at::Tensor& ids, int64_t experts) { return order_and_clear(ids, experts, {}); }

// All are contiguous. Without `places`, the rows are in the pairs' order.
struct Mixture {
  at::Tensor rows, ids, weights, places, out;
  int64_t experts;

  Combine arguments() const {
    return {.ids = indices_of(ids),
            .weights = weights.const_data_ptr(),
            .weight_type = type_of(weights),
            .places = places.defined() ? places.const_data_ptr<int32_t>() : nullptr,
            .rows = rows.const_data_ptr(),
            .out = out.mutable_data_ptr(),
            .top_k = Divisor::of(ids.size(1)),
            .experts = static_cast<uint32_t>(experts),
            .columns = static_cast<uint32_t>(out.size(1))};
  }

  void run() const {
    if (!has_work(out)) return;
    if (out.is_cuda() && ids.numel() > 0) {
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
    Mixture{rows.contiguous(), ids.contiguous(), weights.contiguous(), places.contiguous(), out, experts}.run();
  return out;
}

class Layer {
 public:
  explicit Layer(ExpertsArguments args) : args_(std::move(args)) {
    for (const GemmArguments* product : {&args_.gate_up, &args_.down})
      TGEMM_REQUIRE(product->b.dim() == 3, "a weight has shape ", product->b.sym_sizes(),
                    ", expected three dimensions");
    experts_ = args_.down.b.sym_size(0).guard_int(__FILE__, __LINE__);
    check_routing(args_.ids, experts_);
    check_weights(args_.weights, args_.ids, args_.x);
    TGEMM_REQUIRE(args_.x.dim() == 2 && same(args_.x.sym_size(0), args_.ids.sym_size(0)), "x has shape ",
                  args_.x.sym_sizes(), " and expert_ids ", args_.ids.sym_sizes(),
                  ", expected [tokens, H] and [tokens, top_k]");
  }

  at::Tensor run() const {
    const at::Tensor& x = args_.x;
    at::Tensor out = new_tensor({x.sym_size(0), args_.down.b.sym_size(2)}, x.scalar_type(), x);
    const at::Tensor ids = args_.ids.contiguous();
    const at::Tensor weights = args_.weights.contiguous();
    if (x.is_meta() || x.size(0) <= slice_tokens()) {
      run_slice(x, {.ids = ids, .weights = weights, .out = out, .experts = experts_});
      return out;
    }
    const int64_t step = ceil_div(x.size(0), ceil_div(x.size(0), slice_tokens()));
    for (int64_t first = 0; first < x.size(0); first += step) {
      const auto slice = [&](const at::Tensor& tensor) { return tensor.slice(0, first, first + step); };
      run_slice(slice(x), {.ids = slice(ids), .weights = slice(weights), .out = slice(out), .experts = experts_});
    }
    return out;
  }

 private:
  int64_t slice_tokens() const {
    const at::Tensor& down = args_.down.b;
    const int64_t inner = down.size(1) * (args_.down.b_format ? 2 : 1);
    const int64_t top_k = max<int64_t>(args_.ids.size(1), 1);
    const int64_t pair_bytes = (inner + down.size(2)) * args_.x.element_size() + 2 * int64_t{sizeof(int32_t)};
    return max<int64_t>(1, min(kMostPairs / top_k, kWorkspaceBytes / (top_k * pair_bytes + 2 * args_.x.size(1))));
  }

  // Few pairs seldom share an expert, so ordering them would take longer than reading a weight twice.
  bool skips_ordering(const at::Tensor& ids) const {
    constexpr int64_t kExpertsPerPair = 8;
    return ids.is_cuda() && ids.numel() > 0 && (ids.size(0) == 1 || kExpertsPerPair * ids.numel() <= experts_);
  }

  void run_slice(const at::Tensor& x, Mixture mixture) const {
    GemmArguments first = args_.gate_up;
    GemmArguments second = args_.down;
    first.a = x;
    if (args_.granularity) {
      first.op = GemmOp::grouped_gemm_quant;
      first.out_dtype = quantized_like(first);
      std::tie(first.a, first.scale_a) = quantize(x, *first.out_dtype, *args_.granularity);
      second.scale_block = kScaleBlock;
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

    if (skips_ordering(mixture.ids)) {
      // The first product clears the counters on which the second's pairs arrive.
      first.offsets = second.offsets = mixture.ids;
      first.repeats = mixture.ids.size(1);
      second.repeats = 1;
      const at::Tensor counters = new_indices(x, x.size(0) * ceil_div(mixture.out.size(1), kNarrowestTile));
      multiply(
          [&](Grouping& grouping, const at::Tensor& /*out*/) {
            grouping.groups.to_clear = data_of<uint32_t>(counters);
            grouping.groups.clear_count = static_cast<uint32_t>(counters.numel());
          },
          [&](Grouping& grouping, const at::Tensor& rows) {
            mixture.rows = rows;
            grouping.combine = mixture.arguments();
            grouping.counters = data_of<uint32_t>(counters);
          });
      return;
    }
    const at::Tensor counters = x.is_cuda() ? new_indices(x, 2) : at::Tensor();
    std::tie(first.offsets, first.a_rows, mixture.places) = order_and_clear(mixture.ids, experts_, counters);
    second.offsets = first.offsets;
    const auto claiming = [&](int counter) {
      return [&counters, counter](Grouping& grouping, const at::Tensor& /*out*/) {
        grouping.groups.zeroes_rest = false;
        grouping.groups.claimed = data_of<uint32_t>(counters) + counter;
      };
    };
    mixture.rows = multiply(claiming(0), claiming(1));
    mixture.run();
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
  library.def("_order_pairs(Tensor ids, int experts) -> (Tensor, Tensor, Tensor)", tags);
  library.def("_combine(Tensor rows, Tensor ids, Tensor weights, Tensor places, int experts) -> Tensor", tags);
}

TORCH_LIBRARY_IMPL(tgemm, CUDA, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, CPU, library) { register_kernels(library); }
TORCH_LIBRARY_IMPL(tgemm, Meta, library) { register_kernels(library); }

}  // namespace tgemm
