"""Every tile that takes low-bit weights, or swapped operands."""

import itertools

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    FP8_PAIRS,
    I8,
    SMALL_MATRIX_TILE,
    assert_clean,
    assert_same,
    check_out,
    each,
    gemm,
    needs_gpu,
    operands,
    poisoned,
    powers_of_two,
    surrounded,
    whole,
)
from tests.support.low_bit_inputs import (
    FORMATS,
    count,
    fp12,
    gates,
    gptq,
    in_poison,
    mxfp4,
    n_major,
    pinned,
    plain_int4,
    weight,
)

ops = torch.ops.tgemm


SWAPPED = [f"sm90:{hint}" for hint in ops._menu("sm90_swapped")]
MULTISTAGE = [f"sm80:{hint}" for hint in ops._menu("multistage") if SMALL_MATRIX_TILE not in hint]
TILE_CASES = [(hint, "int4") for hint in MULTISTAGE]
# With 128 accumulators a thread has no registers for narrow copies, so these serve only rows of whole vectors.
ALIGNED_ONLY = ["sm80:tile=128x256,slices=1", "sm80:tile=64x192,slices=2"]
TILE_CASES += itertools.product(SWAPPED, ["int4", BF16, I8, E4M3])


def gets_its_tile(arguments):
    hinted, planned = (str(plan).split(":")[1] for plan in (arguments["plan"], plan_of(arguments)))
    return set(hinted.split(",")) <= set(planned.split(","))


def plan_of(arguments):
    return torch_gemm.explain(**arguments, arch="sm_90")


def for_tile(hint, kind, m, n, k):
    """The arguments of a call that runs the tile of `hint`."""
    k += -k % 32 if hint in ALIGNED_ONLY else 0
    arguments = plain_int4(m, n, k, BF16) if kind == "int4" else dict(zip("ab", operands(m, n, k, kind), strict=True))
    arguments |= {"plan": hint, "split_k": 1}
    # A large tile has no registers for fp8's second accumulator. These sums are exact in the narrow one too.
    arguments["fast_accum"] = kind == E4M3 and not gets_its_tile(arguments)
    assert gets_its_tile(arguments), plan_of(arguments)
    return arguments


@each("case", TILE_CASES)
def test_a_hint_gets_its_tile(case):
    rows, columns, _ = plan_of(for_tile(*case, 1, 8, 2)).tile
    assert f"tile={rows}x{columns}," in case[0]


@each("rows", [136, 144, 160])
def test_promoted_integers_compile_at_every_height(rows):
    """They take two instructions, each a multiple of 16 tokens wide."""
    a, b = operands(rows, 104, 640, I8)
    scales = {"scale_a": powers_of_two(rows, 5), "scale_b": powers_of_two(5, 104), "scale_block": 128}
    plan = plan_of({"a": a, "b": b, "plan": f"sm90:tile={rows}x128,slices=1,swap=1", **scales})
    assert plan.tile[0] % 32 == 0
    assert plan.compile().cubin


@needs_gpu
@each("case", TILE_CASES)
def test_every_tile_at_its_edges(case):
    rows, columns, depth = plan_of(for_tile(*case, 1, 8, 2)).tile
    sizes = [(1, 8, 2), (2, columns, depth), (rows - 1, columns + 1, depth + 2), (rows + 1, 3 * columns - 8, 5 * depth)]
    sizes += [(3 * rows, 2 * columns, 25 * depth - 2), (5 * rows - 3, 60 * columns + 8, 3 * depth)]
    for size in sizes:
        check_out(**for_tile(*case, *size))


OTHER_WEIGHTS = {"fp12": (fp12, BF16), "mxfp4_fp8": (mxfp4, E4M3), "gptq_fp8": (gptq, E4M3), "int4": (plain_int4, BF16)}


@needs_gpu
@each("hint", SWAPPED)
@each("weight", OTHER_WEIGHTS)
def test_every_height_of_every_tile(hint, weight):
    """Or of a tile near it, where this one lacks the registers. The last has several stages and a ragged tile."""
    (build, dtype), (tallest, columns, _) = OTHER_WEIGHTS[weight], plan_of(for_tile(hint, "int4", 1, 8, 2)).tile
    for rows in [tallest - step for step in range(0, 81, 8) if step == 0 or tallest - step > 32]:
        plan = hint.replace(f"tile={tallest}x", f"tile={rows}x")
        for m, n, k in [(rows, 8, 130), (2 * rows + 3, columns + 16, 1290)]:
            check_out(**build(m, n, k, dtype), plan=plan, split_k=1)


@needs_gpu
@each("tile", ["56x128", "88x128", "104x192", "144x128", "208x128"])
@each("weight", ["fp12", "mxfp4_fp8", "int4"])
def test_a_lower_tile_with_its_k_split(tile, weight):
    build, dtype = OTHER_WEIGHTS[weight]
    arguments = build(int(tile.partition("x")[0]) + 9, 200, 1290, dtype)
    check_out(**arguments, plan=f"sm90:tile={tile},split_k=3,split_k_mode=cluster", out_dtype=F32)
    check_out(**arguments, plan=f"sm90:tile={tile},split_k=1,tail_split=2")


@needs_gpu
@each("hint", MULTISTAGE)
def test_12_bits_in_every_multistage_tile(hint):
    check_out(**fp12(131, 264, 1290, BF16), plan=hint, split_k=1)


@needs_gpu
@each("hint", SWAPPED)
def test_gate_and_up_meet_in_every_swapped_tile(hint):
    """With fp8 inputs in every other tile that takes them, and otherwise with zero points."""
    rows, columns, _ = plan_of(for_tile(hint, "int4", 1, 8, 2)).tile
    m, n, k = 2 * rows + 1, 3 * columns + 16, 1160
    options = gates(n) | {"out_dtype": F32, "plan": hint, "split_k": 1}
    arguments = plain_int4(m, n, k, E4M3) | options
    if SWAPPED.index(hint) % 2 == 0 or not gets_its_tile(arguments):
        arguments = gptq(m, n, k, BF16) | options
    assert gets_its_tile(arguments), plan_of(arguments)
    check_out(**arguments)


@needs_gpu
@each("hint", [hint for hint, kind in TILE_CASES if kind == "int4"])
@each("gated", [False, True])
def test_n_major_groups_in_every_tile(hint, gated):
    rows, columns, _ = plan_of(for_tile(hint, "int4", 1, 8, 2)).tile
    for m, n, k in [(1, 32, 130), (2 * rows + 1, 70 * columns + 32, 1160)]:
        arguments = n_major(gptq(m, n, k, BF16)) | (gates(n) if gated else {})
        check_out(**arguments, plan=hint, split_k=1, out_dtype=F32)


@needs_gpu
@each("tile", ["64x128", "128x192", "192x128", "256x128"])
@each("case", [("swiglu", BF16), ("gelu", F16)])
def test_outputs_that_leave_by_tma_have_the_bits_of_staged_ones(tile, case):
    activation, dtype = case
    rows, columns = map(int, tile.split("x"))
    # The last has two whole waves, and then split tiles, which are staged in the same memory.
    for m, n, k in [(1, 16, 2), (rows + 33, columns + 48, 400), (21 * rows - 3, 15 * columns - 16, 520)]:
        arguments = plain_int4(m, n, k, dtype) | {"scale_a": powers_of_two(m, 1) / 64, "scale_b2": powers_of_two(n)}
        arguments |= {"bias": whole(n), "activation": activation, "plan": f"sm90:tile={tile},split_k=1,tail_split=2"}
        expected = gemm(**arguments, out_dtype=F32).to(dtype)
        out, buffer = surrounded(poisoned(*expected.shape, dtype=dtype))
        torch_gemm.gemm(**arguments, out=out)
        assert_same(buffer, surrounded(expected)[1])


@each("dtypes", FP8_PAIRS)
def test_fp8_operands_on_turing_s_tensor_cores(device, dtypes):
    for m, n, k in [(1, 8, 1), (37, 200, 401)]:
        check_out(*operands(m, n, k, dtypes), scale_a=powers_of_two(m, 1), **pinned("sm75"))


@each("by_column", [False, True])
def test_fp8_operands_with_block_scales_on_turing_s_tensor_cores(device, by_column):
    for m, n, k in [(1, 130, 129), (70, 576, 400)]:
        scale_a = in_poison(powers_of_two(m, count(k, 128)))
        scale_b = in_poison(powers_of_two(count(k, 128), n if by_column else count(n, 128)))
        check_out(*operands(m, n, k, E4M3), scale_a=scale_a, scale_b=scale_b, scale_block=128, **pinned("sm75"))


# Without a GPU


def on_meta(build, dtype, **options):
    with torch.device("meta"):
        return build(4096, 4096, 4096, dtype) | options


@pytest.mark.exhaustive
@each("hint", SWAPPED)
@each("case", [(plain_int4, BF16), (gptq, F16), (mxfp4, BF16), (plain_int4, E4M3), (fp12, BF16), (mxfp4, E4M3)])
def test_every_swapped_tile_compiles_cleanly(hint, case):
    """Or else a tile near it, where this one lacks the registers."""
    assert_clean(plan_of(on_meta(*case, plan=hint, split_k=1, activation="swiglu")))


@pytest.mark.exhaustive
@each("case", [*((hint, 90) for hint in SWAPPED), ("sm80:tile=16x64", 86), ("sm75:tile=128x128", 75)])
def test_n_major_groups_compile_cleanly(case):
    hint, architecture = case
    with torch.device("meta"):
        arguments = n_major(gptq(4096, 4096, 4096, F16))
    assert_clean(torch_gemm.explain(**arguments, plan=hint, split_k=1, arch=f"sm_{architecture}"))


@pytest.mark.exhaustive
@each("architecture", [75, 80, 86, 89, 100, 120])
@each(
    "case", [("gptq", F16, "16x64"), ("nvfp4", F16, "128x128"), ("plain_int8", F16, "64x128"), ("gptq", E4M3, "64x64")]
)
def test_other_gpus_kernels_compile_cleanly(architecture, case):
    format, dtype, tile = case
    plan = f"{'sm75' if architecture == 75 else 'sm80'}:tile={tile}"
    assert_clean(torch_gemm.explain(**on_meta(FORMATS[format], dtype, plan=plan, split_k=1), arch=f"sm_{architecture}"))


@each("weight_shape", [(4096, 4096), (28672, 4096), (4096, 14336), (896, 4864), (256, 7168)])
def test_one_weight_takes_at_most_24_kernels(weight_shape):
    with torch.device("meta"):
        arguments = weight("int4", *weight_shape)
        rows = [*range(1, 64, 3), *range(64, 1024, 16), *range(1024, 16385, 256)]
        plans = [plan_of(arguments | {"a": torch.empty(m, weight_shape[1], dtype=BF16)}) for m in rows]
    # A tile runs in the kernel of the menu's next taller one.
    heights = {64: (8, 16, 32, 64), 128: (32, 64, 96, 128, 160, 256), 192: (128,)}
    kernels = {
        (min(m for m in heights[plan.tile[1]] if m >= plan.tile[0]), plan.tile[1], plan.split_k_mode) for plan in plans
    }
    reduce_kernel = any(plan.split_k_mode == "batched" or "tail_split" in str(plan) for plan in plans)
    assert 3 < len(kernels) + reduce_kernel <= 24
