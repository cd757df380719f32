// Lets clang-tidy read the kernels as C++: declares what NVRTC has built in, and instantiates each kernel's options.
#include "abi/types.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __device__
#define __forceinline__ inline
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dim3 {
  unsigned x;
};
extern const Dim3 threadIdx, blockIdx, blockDim;

void __syncthreads();
void __syncwarp();
void __threadfence();
int __shfl_sync(unsigned mask, int value, int lane);
unsigned __reduce_max_sync(unsigned mask, unsigned value);
uint64_t __cvta_generic_to_shared(const void* pointer);
int __float2int_rn(float value);
float __double2float_rz(double value);
// NOLINTEND(bugprone-reserved-identifier)

unsigned atomicAdd(unsigned* address, unsigned value);
unsigned atomicMax(unsigned* address, unsigned value);
template <class T>
T min(T a, T b);
template <class T>
T max(T a, T b);
template <class T>
T fma(T a, T b, T c);
template <class T>
T tanh(T x);
float fabs(float x);
double exp2(double x);
double erfc(double x);
bool isinf(double x);
bool isnan(double x);
template <class T>
int64_t llrint(T x);
void* memcpy(void* to, const void* from, uint64_t bytes);

#include "kernels/quantize.cuh"
#include "kernels/reduce.cuh"
#include "kernels/repack.cuh"
#include "kernels/sm90_gemm.cuh"

using namespace tgemm;

struct Instruction {
  template <class Sums>
  static void start(Sums& sums, uint64_t a, uint64_t b, bool accumulate);
};

constexpr EpilogueSpec kPlain{.accumulator = Type::f32, .out = Type::bf16};
constexpr EpilogueSpec kExact{.accumulator = Type::i32, .out = Type::i32, .c = Type::i8, .exact = true};
constexpr EpilogueSpec kEveryTerm{Type::i32,        Type::i4, Type::f16, Type::bf16, Type::f32, Type::f32, Type::f32,
                                  Activation::gelu, true,     false,     true,       true,      true,      true};

template <Type kOperand, EpilogueSpec kEpilogue, SplitMode kSplit>
constexpr Sm90Spec kSpec{.tile = {128, 128, 2, 1},
                         .a = kOperand,
                         .b = kOperand,
                         .promote = is_fp8(kOperand),
                         .tma_store = is_fp8(kOperand),
                         .split = kSplit,
                         .epilogue = kEpilogue};

void instantiate() {
  Sm90Gemm<kSpec<Type::e4m3, kPlain, SplitMode::none>, Instruction>::run({});
  Sm90Gemm<kSpec<Type::i8, kEveryTerm, SplitMode::none>, Instruction>::run({});
  Sm90Gemm<kSpec<Type::i8, kExact, SplitMode::serial>, Instruction>::run({});
  Sm90Gemm<kSpec<Type::bf16, kPlain, SplitMode::cluster>, Instruction>::run({});
  reduce<ReduceSpec{kEveryTerm}>({});
  repack<RepackSpec{2, true}>({});
  Quantize<QuantizeSpec{Type::bf16, Type::i8, QuantizePass::row, true}>::run({});
  Quantize<QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::tensor_apply, false}>::run({});
}
