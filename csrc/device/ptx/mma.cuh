// The matrix instructions before Hopper. Each adds a @ b to `accumulators`; a is row-major and b column-major.
#pragma once

#include "device/prelude.cuh"

// NOLINTBEGIN(readability-non-const-parameter): it does not see what asm writes
namespace tgemm::ptx {

// The types are part of an instruction's name. This emits the one for kA and kB, each `type` or else its sibling.
#define TGEMM_MIXED(emit, before, type, name, sibling, after)               \
  if constexpr (kA == (type) && kB == (type)) emit(before name name after); \
  else if constexpr (kA == (type)) emit(before name sibling after);         \
  else if constexpr (kB == (type)) emit(before sibling name after);         \
  else emit(before sibling sibling after)

#define TGEMM_FOUR(kind, values) kind((values)[0]), kind((values)[1]), kind((values)[2]), kind((values)[3])
#define TGEMM_EIGHT(kind, values) TGEMM_FOUR(kind, values), TGEMM_FOUR(kind, (values) + 4)

// Ampere: 16 x 8, by 32 bytes of K.
#define TGEMM_MMA(kind, name)                                                                              \
  asm volatile("mma.sync.aligned." name " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : TGEMM_FOUR(kind, accumulators)                                                            \
               : TGEMM_FOUR("r", a), "r"(b[0]), "r"(b[1]))
#define TGEMM_FLOAT_MMA(name) TGEMM_MMA("+f", name)
#define TGEMM_INTEGER_MMA(name) TGEMM_MMA("+r", name)

template <Type kA, Type kB, class Accum>
TGEMM_DEVICE void mma_16x8(Accum* accumulators, const uint32_t* a, const uint32_t* b) {
  if constexpr (kA == Type::tf32) {
    TGEMM_FLOAT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
  } else if constexpr (kA == Type::f16) {
    TGEMM_FLOAT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  } else if constexpr (kA == Type::bf16) {
    TGEMM_FLOAT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  } else if constexpr (is_fp8(kA)) {
    TGEMM_MIXED(TGEMM_FLOAT_MMA, "m16n8k32.row.col.f32", Type::e4m3, ".e4m3", ".e5m2", ".f32");
  } else if constexpr (bits_of(kA) == 8) {
    TGEMM_MIXED(TGEMM_INTEGER_MMA, "m16n8k32.row.col.s32", Type::i8, ".s8", ".u8", ".s32");
  } else {
    TGEMM_MIXED(TGEMM_INTEGER_MMA, "m16n8k64.row.col.s32", Type::i4, ".s4", ".u4", ".s32");
  }
}

// Turing: 16 bytes of K.
TGEMM_DEVICE void mma_16x8_f16(float* accumulators, const uint32_t* a, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : TGEMM_FOUR("+f", accumulators)
               : "r"(a[0]), "r"(a[1]), "r"(b));
}

#define TGEMM_TURING_MMA(name)                                             \
  asm volatile("mma.sync.aligned." name " {%0, %1}, {%2}, {%3}, {%0, %1};" \
               : "+r"(accumulators[0]), "+r"(accumulators[1])              \
               : "r"(a), "r"(b))

template <Type kA, Type kB>
TGEMM_DEVICE void mma_8x8(int32_t* accumulators, uint32_t a, uint32_t b) {
  if constexpr (bits_of(kA) == 8) {
    TGEMM_MIXED(TGEMM_TURING_MMA, "m8n8k16.row.col.s32", Type::i8, ".s8", ".u8", ".s32");
  } else {
    TGEMM_MIXED(TGEMM_TURING_MMA, "m8n8k32.row.col.s32", Type::i4, ".s4", ".u4", ".s32");
  }
}

// Volta: four products of 8 x 8 x 4, each in eight lanes.
TGEMM_DEVICE void mma_four_8x8(float* accumulators, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"
      " {%0, %1, %2, %3, %4, %5, %6, %7};"
      : TGEMM_EIGHT("+f", accumulators)
      : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]));
}

// float64, by four values of K.
TGEMM_DEVICE void mma_8x8_f64(double* accumulators, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(accumulators[0]), "+d"(accumulators[1])
               : "d"(a), "d"(b));
}

TGEMM_DEVICE void mma_16x8_f64(double* accumulators, const double* a, double b) {
  asm volatile("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : TGEMM_FOUR("+d", accumulators)
               : "d"(a[0]), "d"(a[1]), "d"(b));
}

#define TGEMM_DP4A(name) asm(name " %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b))

// In one thread: four pairs of bytes.
template <Type kA, Type kB>
TGEMM_DEVICE void dp4a(int32_t& sum, uint32_t a, uint32_t b) {
  TGEMM_MIXED(TGEMM_DP4A, "dp4a", Type::i8, ".s32", ".u32", "");
}

// wmma: 16 x 16 x 16, in fragments whose layout is not documented. Strides count elements.
#define TGEMM_WMMA_LOAD(matrix)                                                                          \
  if constexpr (kType == Type::f16) {                                                                    \
    asm volatile("wmma.load." matrix ".m16n16k16.shared.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8], %9;" \
                 : TGEMM_EIGHT("=r", fragment)                                                           \
                 : "r"(address), "r"(stride)                                                             \
                 : "memory");                                                                            \
  } else if constexpr (kType == Type::i8) {                                                              \
    TGEMM_WMMA_LOAD_BYTES(matrix ".m16n16k16.shared.s8");                                                \
  } else {                                                                                               \
    TGEMM_WMMA_LOAD_BYTES(matrix ".m16n16k16.shared.u8");                                                \
  }
#define TGEMM_WMMA_LOAD_BYTES(name)                     \
  asm volatile("wmma.load." name " {%0, %1}, [%2], %3;" \
               : "=r"(fragment[0]), "=r"(fragment[1])   \
               : "r"(address), "r"(stride)              \
               : "memory")

template <Type kType, bool kIsB>
TGEMM_DEVICE void wmma_load(uint32_t* fragment, uint32_t address, int stride) {
  if constexpr (kIsB) {
    TGEMM_WMMA_LOAD("b.sync.aligned.col")
  } else {
    TGEMM_WMMA_LOAD("a.sync.aligned.row")
  }
}

#define TGEMM_WMMA_BYTES(types)                                                                                 \
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.s32" types                                              \
               ".s32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};" \
               : TGEMM_EIGHT("+r", accumulators)                                                                \
               : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

template <Type kType, class Accum>
TGEMM_DEVICE void wmma(Accum* accumulators, const uint32_t* a, const uint32_t* b) {
  if constexpr (kType == Type::f16) {
    asm volatile(
        "wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%0, %1, %2, %3, %4, %5, %6, %7},"
        " {%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23},"
        " {%0, %1, %2, %3, %4, %5, %6, %7};"
        : TGEMM_EIGHT("+f", accumulators)
        : TGEMM_EIGHT("r", a), TGEMM_EIGHT("r", b));
  } else if constexpr (kType == Type::i8) {
    TGEMM_WMMA_BYTES(".s8.s8");
  } else {
    TGEMM_WMMA_BYTES(".u8.u8");
  }
}

#define TGEMM_WMMA_STORE(kind, type)                                          \
  asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared." type         \
               " [%0], {%2, %3, %4, %5, %6, %7, %8, %9}, %1;" ::"r"(address), \
               "r"(stride), TGEMM_EIGHT(kind, accumulators)                   \
               : "memory")

TGEMM_DEVICE void wmma_store(const float* accumulators, uint32_t address, int stride) { TGEMM_WMMA_STORE("f", "f32"); }
TGEMM_DEVICE void wmma_store(const int32_t* accumulators, uint32_t address, int stride) {
  TGEMM_WMMA_STORE("r", "s32");
}

}  // namespace tgemm::ptx
// NOLINTEND(readability-non-const-parameter)
