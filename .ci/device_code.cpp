// Lets clang-tidy read the kernels as C++: declares what NVRTC has built in, and instantiates each kernel's options.
#include "core/types.h"

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Dim3 {
  unsigned x;
};
extern const Dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
void __threadfence();
template <class T>
T __shfl_sync(unsigned mask, T value, int lane);
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes);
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

#include "kernels/multistage/kernel.cuh"
#include "kernels/passes/cast.cuh"
#include "kernels/passes/quantize.cuh"
#include "kernels/passes/reduce.cuh"
#include "kernels/passes/repack.cuh"
#include "kernels/sm90/kernel.cuh"

using namespace tgemm;

struct Instruction {
  template <class Accums>
  static void start(Accums& accumulators, uint64_t a, uint64_t b, bool accumulate);
};

constexpr EpilogueSpec kPlain{.accumulator = Type::f32, .out = Type::bf16};
constexpr EpilogueSpec kExact{.accumulator = Type::i32, .out = Type::i32, .c = Type::i8, .exact = true};
constexpr EpilogueSpec kEveryBroadcast{
    Type::i32,        Type::i4, Type::f16, Type::bf16, Type::f32, Type::f32, Type::f32,
    Activation::gelu, true,     false,     true,       true,      true,      true};

constexpr EpilogueSpec kQuantizing{
    .accumulator = Type::f32, .out = Type::e4m3, .out_scale = Type::f32, .quantize = true};
constexpr EpilogueSpec kDouble{.accumulator = Type::f64, .out = Type::f64};

constexpr GemmSpec spec_of(Family family, Type operand, EpilogueSpec epilogue, SplitMode split_mode = SplitMode::none) {
  const auto k = static_cast<int16_t>(k_tile_of(operand, operand));
  const Tile hopper_tile{.m = 128, .n = 128, .k = k, .warps_m = 8};
  const Tile other_tile{.m = 64, .n = 128, .k = k, .warps_m = 2, .warps_n = 2};
  const auto copy_bytes = static_cast<uint8_t>(is_scalar(family) ? word_bytes(operand) : kVectorBytes);
  return {.tile = family == Family::sm90 ? hopper_tile : other_tile,
          .family = family,
          .stages = static_cast<uint8_t>(copies_asynchronously(family, kArchitecture) ? 3 : 2),
          .a = {.type = operand, .copy_bytes = copy_bytes},
          .b = {.type = operand, .copy_bytes = copy_bytes},
          .promote = is_fp8(operand),
          .tma_store = family == Family::sm90 && is_fp8(operand),
          .split_mode = split_mode,
          .block_scales = {.a = epilogue.quantize, .b = epilogue.quantize},
          .epilogue = epilogue};
}

void instantiate() {
  Sm90Gemm<spec_of(Family::sm90, Type::e4m3, kQuantizing), Instruction>::run({});
  Sm90Gemm<spec_of(Family::sm90, Type::i8, kEveryBroadcast), Instruction>::run({});
  Sm90Gemm<spec_of(Family::sm90, Type::i8, kExact, SplitMode::serial), Instruction>::run({});
  Sm90Gemm<spec_of(Family::sm90, Type::bf16, kPlain, SplitMode::cluster), Instruction>::run({});
  MultistageGemm<spec_of(Family::simt, Type::f32, kPlain)>::run({});
  MultistageGemm<spec_of(Family::dp4a, Type::i8, kExact, SplitMode::serial)>::run({});
  MultistageGemm<spec_of(Family::wmma, Type::f16, kPlain, SplitMode::cluster)>::run({});
  MultistageGemm<spec_of(Family::sm70, Type::f16, kPlain, SplitMode::batched)>::run({});
  MultistageGemm<spec_of(Family::sm75, Type::i4, kEveryBroadcast)>::run({});
  MultistageGemm<spec_of(Family::sm80, Type::e4m3, kQuantizing)>::run({});
  MultistageGemm<spec_of(Family::sm80, Type::f64, kDouble)>::run({});
  reduce<ReduceSpec{kEveryBroadcast}>({});
  cast<CastSpec{Type::bf16}>({});
  repack<RepackSpec{2, true}>({});
  quantize<QuantizeSpec{Type::bf16, Type::i8, QuantizePass::row, true}>({});
  quantize<QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::tensor_apply, false}>({});
  quantize<QuantizeSpec{Type::f16, Type::e4m3, QuantizePass::block, true}>({});
  quantize<QuantizeSpec{Type::f16, Type::e5m2, QuantizePass::tile, true}>({});
}
