#include "runtime/experts.h"

namespace tgemm {
namespace {

// The allocator's rounding leaves the whole under 1 GiB.
constexpr int64_t kWorkspaceBytes = 960L << 20;

// Of a row of a product's input, with its block scales, and with its repacked copy if it may be unaligned.
int64_t input_row_bytes(int64_t values, int64_t value_bytes) {
  const int64_t copy = values % kVectorBytes == 0 ? 0 : round_up(values * value_bytes, kCacheLine);
  return values * value_bytes + ceil_div(values, kScaleBlock) * int64_t{sizeof(float)} + copy;
}

}  // namespace

int64_t tokens_per_slice(const ExpertsSizes& sizes) {
  // PyTorch's operations leave about four float32 temporaries, or an int64 index and a gathered copy.
  constexpr int64_t kTemporaryBytes = 16;
  // Of a float32 row, for one product at a time.
  const int64_t terms = sizes.value_bytes == bytes_of(Type::f32) ? term_bytes(max(sizes.hidden, sizes.inner)) : 0;
  const int64_t pair_bytes = input_row_bytes(sizes.inner, sizes.value_bytes) + sizes.hidden * sizes.value_bytes +
                             2 * int64_t{sizeof(int32_t)} + terms +
                             (sizes.in_steps ? (sizes.first_columns + sizes.hidden) * kTemporaryBytes : 0);
  const int64_t top_k = max<int64_t>(sizes.top_k, 1);
  const int64_t token_bytes = top_k * pair_bytes + input_row_bytes(sizes.hidden, sizes.value_bytes);
  const int64_t room = max(kWorkspaceBytes - sizes.copied_weight_bytes, kWorkspaceBytes / 4);
  const int64_t most_pairs = min<int64_t>(kMostPairs, kWorkspaceLimit / max<int64_t>(terms, 1));
  return max<int64_t>(1, min(most_pairs / top_k, room / token_bytes));
}

bool skips_ordering(int64_t tokens, int64_t pairs, int64_t experts) {
  constexpr int64_t kExpertsPerPair = 8;
  return pairs > 0 && (tokens == 1 || kExpertsPerPair * pairs <= experts);
}

void ExpertCounters::claim_in(Grouping& grouping, int product) const {
  grouping.groups.zeroes_rest = false;
  grouping.groups.claimed = first() + product;
}

ExpertCounters ExpertCounters::of_arrivals(const Stream& stream, int64_t tokens, int64_t hidden) {
  return {stream, tokens * ceil_div(hidden, kNarrowestTile)};
}

void ExpertCounters::clear_in(Grouping& grouping) const {
  grouping.groups.to_clear = first();
  grouping.groups.clear_count = count_;
}

void ExpertCounters::combine_in(Grouping& grouping, const Combine& combine) const {
  grouping.combine = combine;
  grouping.counters = first();
}

}  // namespace tgemm
