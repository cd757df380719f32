// What a layer of experts needs beyond its two grouped products: its slices, its ordering and its counters.
#pragma once

#include "core/call.h"
#include "runtime/stream.h"

namespace tgemm {

// The most (token, expert) pairs that one launch orders.
constexpr int64_t kMostPairs = 1 << 18;

struct ExpertsSizes {
  int64_t hidden;
  int64_t first_columns;  // of the first product, before its activation
  int64_t inner;          // after it
  int64_t top_k;
  int64_t value_bytes;
  int64_t copied_weight_bytes;  // of a weight whose rows are unaligned, and so repacked by each call
  bool in_steps;                // with PyTorch's operations between the products
};

// As many as keep the layer's workspace under 1 GiB.
int64_t tokens_per_slice(const ExpertsSizes& sizes);

// Few pairs seldom share an expert, so ordering them would take longer than reading a weight twice.
bool skips_ordering(int64_t tokens, int64_t pairs, int64_t experts);

// They start undefined. An earlier kernel of the layer clears them, which spares a memset.
class ExpertCounters {
 public:
  // For ordered pairs: each product's CTAs claim their tiles from one. The ordering pass clears both.
  static ExpertCounters of_claims(const Stream& stream) { return {stream, 2}; }
  void claim_in(Grouping& grouping, int product) const;

  // For unordered pairs: the first product clears them, and in the second a token's rows arrive on one for each tile.
  static ExpertCounters of_arrivals(const Stream& stream, int64_t tokens, int64_t hidden);
  void clear_in(Grouping& grouping) const;
  void combine_in(Grouping& grouping, const Combine& combine) const;

  uint32_t* first() const { return static_cast<uint32_t*>(memory_.get()); }
  uint32_t count() const { return count_; }

 private:
  ExpertCounters(const Stream& stream, int64_t count)
      : memory_(stream.workspace(count * int64_t{sizeof(uint32_t)})), count_(static_cast<uint32_t>(count)) {}

  Workspace memory_;
  uint32_t count_;
};

}  // namespace tgemm
