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
  unsigned x, y;
};
extern const Dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
void __threadfence();
template <class T>
T __shfl_sync(unsigned mask, T value, int lane);
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes);
template <class T>
T __shfl_up_sync(unsigned mask, T value, int lanes);
unsigned __ballot_sync(unsigned mask, bool predicate);
bool __any_sync(unsigned mask, bool predicate);
int __popc(unsigned value);
int __clz(int value);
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
template <class T>
T rint(T x);
template <class T>
T exp(T x);
template <class T>
T expm1(T x);
template <class T>
T log(T x);
template <class T>
T log1p(T x);
template <class T>
T sqrt(T x);
template <class T>
T rsqrt(T x);
template <class T>
T erf(T x);
template <class T>
T sinpi(T x);
template <class T>
T cospi(T x);
template <class T>
T pow(T x, T y);
float fabs(float x);
double exp2(double x);
double erfc(double x);
bool isfinite(double x);
bool isinf(double x);
bool isnan(double x);
template <class T>
int64_t llrint(T x);
void* memcpy(void* to, const void* from, uint64_t bytes);

#include "kernels/multistage/kernel.cuh"
#include "kernels/passes/cast.cuh"
#include "kernels/passes/merge.cuh"
#include "kernels/passes/pairs.cuh"
#include "kernels/passes/quantize.cuh"
#include "kernels/passes/reduce.cuh"
#include "kernels/passes/repack.cuh"
#include "kernels/passes/split.cuh"
#include "kernels/sm90/terms/kernel.cuh"
#include "kernels/thin/kernel.cuh"

using namespace tgemm;

struct Instruction {
  template <class Accums, class A>
  static void start(Accums& accumulators, const A& a, uint64_t b, bool accumulate);
};

// In place of the one that the JIT prints.
template <EpilogueSpec kSpec>
struct tgemm::Program {
  template <int kCount>
  struct Broadcasts {
    static constexpr int kWords = kCount;
    Broadcast<kSpec> values[kCount];
    static Broadcasts load(const EpilogueParams& params, const Coord& coord);
  };
  using Row = Broadcasts<kSpec.needs.row_words>;
  using Column = Broadcasts<kSpec.needs.column_words>;

  static constexpr int kTileInputs = 1;
  template <class Visit>
  static void for_each_tile_input(Visit visit) {
    visit(EpilogueInput<kC, Type::bf16, kSpec.halving(), 0>{}, 0);
  }

  static constexpr SinkKind kSinks[kMaxSinks] = {kSpec.quantize ? SinkKind::quantize : SinkKind::store,
                                                 SinkKind::logsumexp, SinkKind::min, SinkKind::amax};
  template <class Element>
  static Outputs<kSpec> outputs(const EpilogueParams& params, const Row& row, const Column& column,
                                const Element& element);
  static int32_t out_zero(const Row& row);
};

constexpr EpilogueSpec kPlain{.accumulator = Type::f32, .out = Type::bf16};
constexpr EpilogueSpec kExact{.accumulator = Type::i32, .out = Type::i32, .c = Type::i8, .exact = true};
constexpr EpilogueSpec kEveryBroadcast{.accumulator = Type::i32,
                                       .out = Type::i4,
                                       .c = Type::f16,
                                       .bias = Type::bf16,
                                       .scale_a = Type::f32,
                                       .scale_b = Type::f32,
                                       .scale_b2 = Type::f32,
                                       .out_scale = Type::f32,
                                       .activation = Activation::gelu,
                                       .gated = true,
                                       .alpha = true,
                                       .zero_a = true,
                                       .out_scale_by_column = true,
                                       .out_zero = true};

constexpr EpilogueSpec kQuantizing{
    .accumulator = Type::f32, .out = Type::e4m3, .out_scale = Type::f32, .quantize = true};
constexpr EpilogueSpec kReducing{.accumulator = Type::f32, .out = Type::bf16, .reductions = 3};
constexpr EpilogueSpec kDouble{.accumulator = Type::f64, .out = Type::f64};

constexpr GemmSpec spec_of(Family family, Type operand, EpilogueSpec epilogue, SplitMode split_mode = SplitMode::none) {
  epilogue.needs = {.row_words = 1, .column_words = 2, .tile_inputs = 1, .tile_bytes = 2};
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

constexpr GemmSpec low_bit_spec(Family family, Type inputs, OperandSpec weight) {
  GemmSpec spec = spec_of(family, inputs, kPlain);
  weight.mma_type = inputs;
  spec.b = weight;
  spec.tile.k = kScaleBlock;
  spec.swapped = spec.tma_store = family == Family::sm90;
  if (spec.swapped) spec.tile = {.m = 128, .n = 128, .k = kScaleBlock, .warps_n = 8};
  return spec;
}

constexpr OperandSpec kWithZeros{.type = Type::u4, .scale = Type::f16, .zero = Type::u8, .zero_major = Major::mn};
constexpr OperandSpec kMxfp4{.type = Type::e2m1, .scale = Type::e8m0, .group = 32};

constexpr GemmSpec grouped(GemmSpec spec, bool combines) {
  spec.grouped = true;
  spec.combines = combines;
  spec.a.gathered = !combines;
  spec.row_step = spec.swapped ? 32 : 0;
  return spec;
}

constexpr GemmSpec of_several_heights(Type operand) {
  GemmSpec spec = spec_of(Family::sm90, operand, kPlain);
  spec.tile = {.m = 128, .n = 192, .k = spec.tile.k, .warps_n = 12};
  spec.fewest_rows = 112;
  spec.row_step = 8;
  spec.swapped = spec.tma_store = true;
  return spec;
}

constexpr GemmSpec of_terms() {
  GemmSpec spec = spec_of(Family::sm90, Type::f32, kPlain);
  spec.tile = {.m = 128, .n = 128, .k = kTermRun, .warps_n = 8};
  spec.a.mma_type = spec.b.mma_type = Type::bf16;
  spec.a.terms = kTerms;
  spec.swapped = spec.promote = true;
  return spec;
}

constexpr GemmSpec joined() {
  GemmSpec spec = spec_of(Family::sm90, Type::bf16, kPlain);
  spec.products = kMostJoined;
  return spec;
}

constexpr GemmSpec with_up_apart() {
  GemmSpec spec = low_bit_spec(Family::sm90, Type::bf16, kMxfp4);
  spec.epilogue.gated = spec.epilogue.apart = true;
  return spec;
}

constexpr GemmSpec thin(Type operand, EpilogueSpec epilogue, Major of_b, SplitMode split_mode = SplitMode::none) {
  GemmSpec spec = spec_of(Family::thin, operand, epilogue, split_mode);
  spec.tile = {.m = 4, .n = static_cast<int16_t>(kQuad * epilogue.halves()), .k = 4, .slices = 32};
  spec.b.major = of_b;
  return spec;
}

void instantiate() {
  ThinGemm<thin(Type::i8, kEveryBroadcast, Major::k)>::run({});
  ThinGemm<thin(Type::f32, kPlain, Major::mn, SplitMode::batched)>::run({});
  Sm90Gemm<grouped(spec_of(Family::sm90, Type::e4m3, kQuantizing), false), Instruction>::run(Sm90Params{});
  Sm90Gemm<grouped(low_bit_spec(Family::sm90, Type::bf16, kMxfp4), true), Instruction>::run(Sm90Params{});
  MultistageGemm<grouped(spec_of(Family::sm80, Type::bf16, kPlain), false)>::run({});
  order_pairs<OrderSpec{false}>({});
  combine_pairs<CombineSpec{Type::bf16, 8}>({});
  Sm90Gemm<of_terms(), Instruction>::run(Sm90Params{});
  Sm90Gemm<joined(), Instruction>::run(JoinedParams{});
  Sm90Gemm<with_up_apart(), Instruction>::run(Sm90Params{});
  split<SplitSpec{false}>({});
  Sm90Gemm<of_several_heights(Type::bf16), Instruction>::run(Sm90Params{});
  Sm90Gemm<low_bit_spec(Family::sm90, Type::bf16, kMxfp4), Instruction>::run(Sm90Params{});
  Sm90Gemm<low_bit_spec(Family::sm90, Type::e4m3, kWithZeros), Instruction>::run(Sm90Params{});
  MultistageGemm<low_bit_spec(Family::sm80, Type::bf16, kWithZeros)>::run({});
  Sm90Gemm<spec_of(Family::sm90, Type::e4m3, kQuantizing), Instruction>::run(Sm90Params{});
  Sm90Gemm<spec_of(Family::sm90, Type::i8, kEveryBroadcast), Instruction>::run(Sm90Params{});
  Sm90Gemm<spec_of(Family::sm90, Type::i8, kExact, SplitMode::serial), Instruction>::run(Sm90Params{});
  Sm90Gemm<spec_of(Family::sm90, Type::bf16, kPlain, SplitMode::cluster), Instruction>::run(Sm90Params{});
  MultistageGemm<spec_of(Family::simt, Type::f32, kPlain)>::run({});
  MultistageGemm<spec_of(Family::dp4a, Type::i8, kExact, SplitMode::serial)>::run({});
  MultistageGemm<spec_of(Family::wmma, Type::f16, kPlain, SplitMode::cluster)>::run({});
  MultistageGemm<spec_of(Family::sm70, Type::f16, kPlain, SplitMode::batched)>::run({});
  MultistageGemm<spec_of(Family::sm75, Type::i4, kEveryBroadcast)>::run({});
  MultistageGemm<spec_of(Family::sm80, Type::e4m3, kQuantizing)>::run({});
  MultistageGemm<spec_of(Family::sm80, Type::f64, kDouble)>::run({});
  reduce<ReduceSpec{kEveryBroadcast}>({});
  reduce<ReduceSpec{kReducing}>({});
  Sm90Gemm<spec_of(Family::sm90, Type::bf16, kReducing), Instruction>::run(Sm90Params{});
  RowMerger<MergeSpec{Type::f32, SinkKind::min, kMergeThreads / kWarpThreads}>::run({});
  RowMerger<MergeSpec{Type::f64, SinkKind::logsumexp}>::run({});
  cast<CastSpec{Type::bf16}>({});
  repack<RepackSpec{2, true}>({});
  quantize<QuantizeSpec{Type::bf16, Type::i8, QuantizePass::row, true}>({});
  quantize<QuantizeSpec{Type::bf16, Type::i8, QuantizePass::short_row, true, 64}>({});
  quantize<QuantizeSpec{Type::f32, Type::e4m3, QuantizePass::in_parts, false}>({});
  quantize<QuantizeSpec{Type::f16, Type::e4m3, QuantizePass::block, true}>({});
  quantize<QuantizeSpec{Type::f16, Type::e5m2, QuantizePass::tile, true}>({});
}
