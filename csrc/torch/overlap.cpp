// Views of one buffer often interleave without touching, as the column blocks of a matrix do. So overlap is decided
// exactly: it is the question whether bounded multiples of the strides can add up to a given distance.
#include "torch/overlap.h"

#include <numeric>
#include <span>

#include "torch/check_tools.h"

namespace tgemm {
namespace {

// Any of 0, stride, ..., count * stride.
struct Term {
  int64_t stride;
  int64_t count;
};

using Terms = c10::SmallVector<Term, 8>;

int64_t reach(std::span<const Term> terms) {
  return std::accumulate(terms.begin(), terms.end(), 0L,
                         [](int64_t sum, const Term& term) { return sum + term.stride * term.count; });
}

// `terms` ascend by stride. A search that runs out of `budget` counts as a hit.
bool search(std::span<const Term> terms, int64_t target, int64_t& budget) {
  if (terms.empty()) return target == 0;
  const int64_t step = std::accumulate(terms.begin(), terms.end(), 0L,
                                       [](int64_t gcd, const Term& term) { return std::gcd(gcd, term.stride); });
  if (target % step != 0) return false;
  const auto [stride, count] = terms.back();
  const std::span rest = terms.first(terms.size() - 1);
  const int64_t fewest = ceil_div(std::max(target - reach(rest), 0L), stride);
  for (int64_t times = min(count, target / stride); times >= fewest; --times) {
    if (--budget < 0 || search(rest, target - times * stride, budget)) return true;
  }
  return false;
}

bool can_add_up(Terms terms, int64_t target) {
  if (target < 0 || target > reach(terms)) return false;
  std::sort(terms.begin(), terms.end(), [](const Term& a, const Term& b) { return a.stride < b.stride; });
  Terms merged;
  for (const Term& term : terms) {
    if (term.stride == 0 || term.count == 0) continue;
    // Two terms that leave no gap between them are one.
    if (!merged.empty() && term.stride % merged.back().stride == 0 &&
        term.stride / merged.back().stride <= merged.back().count + 1) {
      merged.back().count += term.count * (term.stride / merged.back().stride);
    } else {
      merged.push_back(term);
    }
  }
  int64_t budget = 1 << 20;
  return search(merged, target, budget);
}

// The offsets of all of a tensor's bytes.
Terms byte_terms(const at::Tensor& tensor) {
  Terms terms{{1, tensor.element_size() - 1}};
  for (int64_t i = 0; i < tensor.dim(); ++i)
    terms.push_back({tensor.stride(i) * tensor.element_size(), tensor.size(i) - 1});
  return terms;
}

int64_t address_of(const at::Tensor& tensor) { return reinterpret_cast<intptr_t>(tensor.const_data_ptr()); }

// They overlap if an offset into x and one back from y's last byte add up to that byte's distance from x.
bool overlap(const at::Tensor& x, const at::Tensor& y) {
  Terms terms = byte_terms(y);
  const int64_t end_of_y = address_of(y) + reach(terms);
  terms.append(byte_terms(x));
  return can_add_up(terms, end_of_y - address_of(x));
}

// Two elements coincide if, from the first dimension in which they differ, the steps up and down cancel.
bool overlaps_itself(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  Terms later;
  for (int64_t i = tensor.dim() - 1; i >= 0; --i) {
    if (tensor.size(i) == 1) continue;
    Terms terms = later;
    terms.push_back({tensor.stride(i), tensor.size(i) - 2});
    if (can_add_up(terms, reach(later) / 2 - tensor.stride(i))) return true;
    later.push_back({tensor.stride(i), 2 * (tensor.size(i) - 1)});
  }
  return false;
}

bool same_elements(const at::Tensor& x, const at::Tensor& y) {
  if (address_of(x) != address_of(y) || x.scalar_type() != y.scalar_type() || x.sizes() != y.sizes()) return false;
  for (int64_t i = 0; i < x.dim(); ++i) {
    if (x.size(i) != 1 && x.stride(i) != y.stride(i)) return false;
  }
  return true;
}

}  // namespace

void check_out_overlap(GemmArguments& args) {
  const at::Tensor& out = args.out;
  if (out.numel() == 0) return;
  TGEMM_REQUIRE(!overlaps_itself(out), "out has shape ", out.sizes(), " and strides ", out.strides(),
                ", expected strides under which its elements do not overlap");
  const auto check = [&](const char* name, const at::Tensor& input) {
    TGEMM_REQUIRE(!input.defined() || input.numel() == 0 || !overlap(out, input), "out overlaps ", name,
                  ", expected memory that no input uses, or c itself");
  };
  args.for_each_field([&]<class Field>(const char* /*type*/, const char* name, const Field& field) {
    if constexpr (std::is_same_v<Field, at::Tensor>) {
      const bool may_be_out = &field == &out || (&field == &args.c && field.defined() && same_elements(out, field));
      if (!may_be_out) check(name, field);
    }
  });
  for (const at::Tensor& tensor : args.epilogue_args) check("a tensor of the epilogue", tensor);
}

}  // namespace tgemm
