#include "core/family.h"

#include <atomic>

#include "core/call.h"
#include "core/messages.h"

namespace tgemm {
namespace {

// The operands that one instruction serves, whatever their signs or their kind of fp8.
enum Operands : uint8_t {
  kF64,
  kF32,
  kF16,
  kBf16,
  kFp8,
  kInt8,
  kInt4,
  kF16LowBit,
  kBf16LowBit,
  kFp8LowBit,
  kOperandClasses
};

constexpr int kNever = 1000;

struct FamilyFacts {
  Family family;
  std::array<int, kOperandClasses> oldest;  // architecture
  int newest = kNever;
};

// The fastest first. simt takes every call. thin, and sm90 for float32 as terms, are no call's family unless plan text
// names them: they compete by their models.
// clang-format off
constexpr FamilyFacts kFamilies[] = {
    //                                                                      a low-bit weight against
    //              f64     f32     f16     bf16    fp8     int8    int4    f16     bf16    fp8
    {Family::sm90, {kNever, 90,     90,     90,     90,     90,     kNever, 90,     90,     90}, 90},
    {Family::sm80, {80,     80,     80,     80,     80,     80,     80,     80,     80,     80}},
    {Family::sm75, {kNever, kNever, 75,     kNever, 75,     75,     75,     75,     kNever, 75}},
    {Family::sm70, {kNever, kNever, 70,     kNever, kNever, kNever, kNever, kNever, kNever, kNever}},
    {Family::wmma, {kNever, kNever, 70,     kNever, kNever, 72,     kNever, kNever, kNever, kNever}},
    {Family::dp4a, {kNever, kNever, kNever, kNever, kNever, 61,     kNever, kNever, kNever, kNever}},
    {Family::simt, {0,      0,      0,      0,      0,      0,      0,      0,      0,      0}},
    {Family::thin, {0,      0,      0,      0,      0,      0,      kNever, kNever, kNever, kNever}},
};
// clang-format on

const FamilyFacts& facts_of(Family family) {
  return *std::find_if(std::begin(kFamilies), std::end(kFamilies),
                       [&](const FamilyFacts& facts) { return facts.family == family; });
}

Operands class_of(Type a, Type b) {
  if (is_low_bit(a, b)) return is_fp8(a) ? kFp8LowBit : a == Type::f16 ? kF16LowBit : kBf16LowBit;
  if (is_integer(a)) return bits_of(a) == 4 ? kInt4 : kInt8;
  if (is_fp8(a)) return kFp8;
  return a == Type::f64 ? kF64 : a == Type::f32 ? kF32 : a == Type::f16 ? kF16 : kBf16;
}

// Why the family cannot run the call on any GPU, or null if it can.
const char* obstacle(Family family, const Needs& needs, const Request& request) {
  if (!takes(family, needs.a, needs.b)) return "has no instructions for these operands";
  if (needs.a == Type::f32 && request.tf32) {
    if (needs.gathers && family == Family::sm90) return "gathers no float32 rows, as only TMA rounds them";
  } else if (needs.a == Type::f32 && family == Family::sm90) {
    if (needs.least_term_bytes > kWorkspaceLimit) return "would need more than 256 MiB for the bfloat16 terms of a";
  } else if (needs.a == Type::f32 && !is_scalar(family)) {
    return "multiplies float32 as TF32, and PyTorch's matmul precision setting does not allow that";
  }
  const bool thin = family == Family::thin;
  if (needs.interleaved && (family == Family::sm90 || thin)) return "takes no interleaved tensors";
  if (needs.block_scales && (family == Family::wmma || thin)) return "takes no block scales";
  if (thin && needs.grouped) return "takes no groups";
  if (thin && needs.whole_blocks)
    return "has no tile as wide as the blocks that gemm_quant scales and a reduction takes";
  if (thin && request.split_mode != SplitMode::none && request.split_mode != SplitMode::batched)
    return "splits K in the mode 'batched' alone";
  return nullptr;
}

bool has_instructions(const FamilyFacts& facts, Operands operands, int architecture) {
  return facts.oldest.at(operands) <= architecture && architecture <= facts.newest;
}

// float32 and float64 get no warning, as simt is their usual path.
void warn_of_simt(const Needs& needs, int architecture) {
  static std::array<std::atomic<bool>, kOperandClasses> warned{};
  const Operands operands = class_of(needs.a, needs.b);
  if (bits_of(needs.a) >= 32 || warned.at(operands).exchange(true)) return;
  const bool halves = has_instructions(facts_of(Family::sm70), kF16, architecture);
  const char* const remedy = architecture >= 75                            ? "float16 in place of bfloat16"
                             : bits_of(needs.a) <= 8 && architecture >= 61 ? "int8 operands"
                             : halves                                      ? "float16 operands"
                                                                           : "float32 operands";
  warn("sm_", architecture, " has no tensor cores for ", public_name_of(needs.a), " @ ", public_name_of(needs.b),
       ", so it runs on the simt family, which can be tens of times slower. Use ", remedy,
       ", or pass plan='simt' to accept that");
}

}  // namespace

bool takes(Family family, Type a, Type b) { return facts_of(family).oldest.at(class_of(a, b)) != kNever; }

bool can_run(Family family, const Needs& needs, const Request& request) {
  return obstacle(family, needs, request) == nullptr;
}

bool runs_on(Family family, int architecture) {
  const FamilyFacts& facts = facts_of(family);
  return has_instructions(facts, kF16, architecture) || has_instructions(facts, kInt8, architecture);
}

Family choose_family(const Needs& needs, const Request& request, int architecture) {
  const Operands operands = class_of(needs.a, needs.b);
  if (!request.family) {
    const Family fastest = std::find_if(std::begin(kFamilies), std::end(kFamilies), [&](const FamilyFacts& facts) {
                             const bool is_contender =
                                 facts.family == Family::sm90 && operands == kF32 && !request.tf32;
                             return has_instructions(facts, operands, architecture) && !is_contender &&
                                    can_run(facts.family, needs, request);
                           })->family;
    if (fastest == Family::simt) warn_of_simt(needs, architecture);
    return fastest;
  }
  const FamilyFacts& facts = facts_of(*request.family);
  const auto refuse = [&](const auto&... reason) {
    fail("plan names the family ", name_of(facts.family), ", which ", reason...);
  };
  if (const char* const reason = obstacle(facts.family, needs, request)) refuse(reason);
  if (!has_instructions(facts, operands, architecture)) {
    const int oldest = facts.oldest.at(operands);
    if (oldest == facts.newest) refuse("runs on sm_", oldest, " alone, but the GPU is sm_", architecture);
    refuse("takes these operands from sm_", oldest, " on, but the GPU is sm_", architecture);
  }
  return facts.family;
}

bool transposes(Family family, Type operand) {
  if (family == Family::thin) return true;
  if (family == Family::simt) return bits_of(operand) >= 32;
  const bool has_transposing_loads = family == Family::sm75 || family == Family::sm80 || family == Family::sm90;
  return has_transposing_loads && (bits_of(operand) == 16 || operand == Type::f64);
}

}  // namespace tgemm
