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

enum class Type : uint8_t { none, f64, f32, f16, bf16, e4m3, e5m2, i32, i8, u8, i4, u4 };

constexpr int bits_of(Type type) {
  switch (type) {
    case Type::none: return 0;
    case Type::f64: return 64;
    case Type::f32:
    case Type::i32: return 32;
    case Type::f16:
    case Type::bf16: return 16;
    case Type::i4:
    case Type::u4: return 4;
    default: return 8;
  }
}

// The size of the unit that strides count: a 4-bit tensor is a tensor of bytes.
constexpr int bytes_of(Type type) { return (bits_of(type) + 7) / 8; }
constexpr bool is_integer(Type type) { return type >= Type::i32; }
constexpr bool is_fp8(Type type) { return type == Type::e4m3 || type == Type::e5m2; }
constexpr int values_per_unit(Type type) { return bits_of(type) == 4 ? 2 : 1; }

// What an instruction adds products of this type up in.
constexpr Type accumulator_type(Type operand) {
  return is_integer(operand) ? Type::i32 : operand == Type::f64 ? Type::f64 : Type::f32;
}

// The largest magnitude that `quantize` maps a group onto.
constexpr float quantized_max(Type type) { return type == Type::i8 ? 127.0F : type == Type::e4m3 ? 448.0F : 57344.0F; }

enum class Activation : uint8_t { none, relu, gelu, gelu_tanh, silu, sigmoid, tanh };

// Which dimension of an operand is contiguous: K, or its other one (M for a, N for b).
enum class Major : uint8_t { k, mn };

enum class SplitMode : uint8_t { none, serial, batched, cluster };

// The groups of values that `quantize` finds a scale for.
enum class Granularity : uint8_t { tensor, row, block, tile };

// The instructions that a kernel multiplies with.
enum class Family : uint8_t { simt, dp4a, wmma, sm70, sm75, sm80, sm90 };

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kVectorBytes = 16;
constexpr int kScaleBlock = 128;  // values that share a block scale
constexpr int kRunUnits = 32;     // the last dimension of an interleaved tensor

template <class T, class U>
constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace tgemm
