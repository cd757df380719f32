// The vocabulary that host and device share. NVRTC has no standard library, so nothing here needs one.
#pragma once

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned int;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <cstdint>
#endif

namespace tgemm {

enum class Encoding : uint8_t { none, floating, power_of_two, signed_integer, unsigned_integer };

// Name, bits, values in a pack, encoding, PyTorch's name for the dtype (or `gemm`'s for the packed format), and PTX's
// name. A pack is the fewest values that are stored together. With more than one, the tensor is one of bytes.
#define TGEMM_TYPES(X)                             \
  X(none, 0, 1, none, "", "")                      \
  X(f64, 64, 1, floating, "float64", "f64")        \
  X(f32, 32, 1, floating, "float32", "f32")        \
  X(tf32, 32, 1, floating, "", "tf32")             \
  X(f16, 16, 1, floating, "float16", "f16")        \
  X(bf16, 16, 1, floating, "bfloat16", "bf16")     \
  X(e4m3, 8, 1, floating, "float8_e4m3fn", "e4m3") \
  X(e5m2, 8, 1, floating, "float8_e5m2", "e5m2")   \
  X(i32, 32, 1, signed_integer, "int32", "s32")    \
  X(i8, 8, 1, signed_integer, "int8", "s8")        \
  X(u8, 8, 1, unsigned_integer, "uint8", "u8")     \
  X(i4, 4, 2, signed_integer, "int4", "s4")        \
  X(u4, 4, 2, unsigned_integer, "uint4", "u4")     \
  X(e2m1, 4, 2, floating, "fp4", "e2m1")           \
  X(e4m7, 12, 32, floating, "fp12", "")            \
  X(e8m0, 8, 1, power_of_two, "float8_e8m0fnu", "ue8m0")

// Name, the name of its gated form if it has one, and its program (docs/epilogues.md).
#define TGEMM_ACTIVATIONS(X)                     \
  X(none, "", "v1;y")                            \
  X(relu, "", "v1;y;relu 0")                     \
  X(gelu, "geglu", "v1;y;gelu 0")                \
  X(gelu_tanh, "geglu_tanh", "v1;y;gelu_tanh 0") \
  X(silu, "swiglu", "v1;y;silu 0")               \
  X(sigmoid, "", "v1;y;sigmoid 0")               \
  X(tanh, "", "v1;y;tanh 0")                     \
  X(quick_gelu, "", "v1;y;constant 1.702;mul 0 1;sigmoid 2;mul 0 3")

#define TGEMM_ENUMERATOR(name, ...) name,
enum class Type : uint8_t { TGEMM_TYPES(TGEMM_ENUMERATOR) };
enum class Activation : uint8_t { TGEMM_ACTIVATIONS(TGEMM_ENUMERATOR) };

struct TypeFacts {
  int bits;
  int pack;
  Encoding encoding;
};

constexpr TypeFacts facts_of(Type type) {
#define TGEMM_CASE(name, bits, pack, encoding, ...) \
  case Type::name: return {bits, pack, Encoding::encoding};
  switch (type) { TGEMM_TYPES(TGEMM_CASE) }
#undef TGEMM_CASE
  return {};
}

constexpr int bits_of(Type type) { return facts_of(type).bits; }

constexpr int values_per_pack(Type type) { return facts_of(type).pack; }
constexpr bool is_packed(Type type) { return values_per_pack(type) > 1; }

// The size of the unit that strides count.
constexpr int bytes_of(Type type) { return is_packed(type) ? 1 : bits_of(type) / 8; }
constexpr int units_per_pack(Type type) { return is_packed(type) ? values_per_pack(type) * bits_of(type) / 8 : 1; }

// Those that a run of values takes, in whole packs.
template <class Count>
constexpr Count units_of(Type type, Count values) {
  return (values + values_per_pack(type) - 1) / values_per_pack(type) * units_per_pack(type);
}

constexpr bool is_signed_integer(Type type) { return facts_of(type).encoding == Encoding::signed_integer; }
constexpr bool is_integer(Type type) {
  return is_signed_integer(type) || facts_of(type).encoding == Encoding::unsigned_integer;
}
constexpr bool is_fp8(Type type) { return bits_of(type) == 8 && facts_of(type).encoding == Encoding::floating; }

// Whether b is a weight with fewer bits than a, which is dequantised inside the kernel.
constexpr bool is_low_bit(Type a, Type b) { return bits_of(b) < bits_of(a); }

// What an instruction adds products of this type up in.
constexpr Type accumulator_type(Type operand) {
  return is_integer(operand) ? Type::i32 : operand == Type::f64 ? Type::f64 : Type::f32;
}

// The largest magnitude that `quantize` maps a group onto.
constexpr float quantized_max(Type type) { return type == Type::i8 ? 127.0F : type == Type::e4m3 ? 448.0F : 57344.0F; }

// Which dimension of an operand is contiguous: K, or its other one (M for a, N for b).
enum class Major : uint8_t { k, mn };

enum class SplitMode : uint8_t { none, serial, batched, cluster };

// The groups of values that `quantize` finds a scale for.
enum class Granularity : uint8_t { tensor, row, block, tile };

// The instructions that a kernel multiplies with.
enum class Family : uint8_t { simt, dp4a, wmma, sm70, sm75, sm80, sm90, thin };

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kVectorBytes = 16;
constexpr int kCacheLine = 128;
constexpr int kScaleBlock = 128;  // values that share a block scale
constexpr int kTerms = 3;         // of bfloat16, that add up to a float32
constexpr int kTermRun = 32;      // values of K whose terms lie together
constexpr int kRunUnits = 32;     // the last dimension of an interleaved tensor

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

// For integers. Device code takes ::min and ::max for floats, which are one instruction.
template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// A spec is what a kernel is compiled with. Its fields are one list of (type, name, default), from which come both the
// struct and the text that the JIT prints for it, so that no field can be left out of either.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types and names that are being declared
#define TGEMM_DECLARE_FIELD(Field, name, initial) Field name = initial;
#define TGEMM_VISIT_FIELD(Field, name, initial) visit(#Field, #name, name);
#define TGEMM_SPEC(Spec, FIELDS)                          \
  FIELDS(TGEMM_DECLARE_FIELD)                             \
  constexpr bool operator==(const Spec&) const = default; \
  template <class Visit>                                  \
  void for_each_field(Visit visit) const {                \
    FIELDS(TGEMM_VISIT_FIELD)                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace tgemm
