// Launching the memory-bound kernels.
#pragma once

#include "core/call.h"
#include "kernels/passes/spec.h"
#include "runtime/stream.h"

namespace tgemm {

void run_reduce(Stream& stream, const ReduceCall& whole);

// Finishes the split tiles of a last wave, whose partial sums the product's kernel has left in `gemm.partials`.
void run_tail_reduce(Stream& stream, const GemmSpec& spec, const GemmParams& gemm);

// Merges a reduction's partial results, which are in its slot of `partials`, into its results in `call`.
void run_merge(Stream& stream, const Call& call, const Call& partials, int sink);

// Copies those of a and b that the kernel cannot read as they lie, and points `call` at the copies, which it returns.
std::array<Workspace, 2> repack_operands(Stream& stream, GemmCall& call, const GemmSpec& kernel);

// Points `call` at the bfloat16 terms of its float32 a, which it returns. It no longer gathers: the pass has.
Workspace split_into_terms(Stream& stream, GemmCall& call);

// The matrices in one slot of a call.
struct CastCall {
  Slot slot;
  int64_t rows;
  int64_t columns;
};

// Points the slot at a float32 copy, which it returns.
Workspace run_cast(Stream& stream, Call& call, const CastCall& cast);

// `rows` rows of `length` elements, in matrices of `matrix_rows`. By tensor it has one row.
struct QuantizeCall {
  Matrix x;
  Matrix q;
  float* scale;
  int64_t rows;
  int64_t matrix_rows;
  int64_t length;
  Granularity granularity;
};

void run_quantize(Stream& stream, const QuantizeCall& call);

// It fills in `counts`.
void run_order(Stream& stream, OrderParams params);

// The rows and the output are contiguous, and of this type.
void run_combine(Stream& stream, const Combine& combine, Type type, int64_t tokens);

std::string name_of(QuantizePass pass);

Source source_of(const ReduceSpec& spec);
Source source_of(const MergeSpec& spec);
Source source_of(const RepackSpec& spec);
Source source_of(const SplitSpec& spec);
Source source_of(const CastSpec& spec);
Source source_of(const QuantizeSpec& spec);
Source source_of(const OrderSpec& spec);
Source source_of(const CombineSpec& spec);

}  // namespace tgemm
