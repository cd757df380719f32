"""The same exact checks on every family, with each of its types, layouts, tiles and split modes."""

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    FAMILY_OPERANDS,
    I8,
    I32,
    LAYOUTS,
    MULTISTAGE_TILES,
    OUTPUTS,
    SMALL_MATRIX_TILE,
    SPLIT_MODES,
    U8,
    as_output,
    assert_clean,
    assert_same,
    check,
    check_out,
    check_tile,
    each,
    finish,
    fits,
    gemm,
    has_tile,
    linear_gates,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    start_python,
    surrounded,
    tf32,
    whole,
)

KINDS = [(family, dtypes) for family, taken in FAMILY_OPERANDS.items() for dtypes in taken]
ATOMS = [("simt", F32), ("simt", F64), ("simt", BF16), ("dp4a", I8), ("wmma", F16), ("wmma", I8), ("sm70", F16)]
ATOMS += [("sm75", F16), ("sm75", I8), ("sm80", BF16), ("sm80", F32), ("sm80", F64), ("sm80", E4M3), ("sm80", I8)]
TRANSPOSING = [("simt", F32), ("sm75", F16), ("sm80", BF16), ("sm80", F64)]
ONE_EACH = [("simt", F32), ("dp4a", I8), ("wmma", F16), ("sm70", F16), ("sm75", I8), ("sm80", BF16), ("sm80", F64)]


def on_every_tile(kinds, **arguments):
    cases = [(*kind, tile) for kind in kinds for tile in MULTISTAGE_TILES]
    return [case for case in cases if fits(f"{case[0]}:tile={case[2]}", dtype=case[1], **arguments)]


@pytest.fixture(autouse=True)
def allow_tf32():
    with tf32():
        yield


@needs_gpu
@each("kind", KINDS)
@each("layout", LAYOUTS)
def test_every_type_and_layout(kind, layout):
    family, dtypes = kind
    for aligned in (True, False):
        for m, n, k in [(1, 1, 1), (65, 127, 129), (208, 272, 336)]:
            check_out(*operands(m, n, k, dtypes, layout, (2,), aligned), plan=f"{family}:tile=64x64", split_k=1)


@needs_gpu
@each("case", on_every_tile(ATOMS))
def test_edges(case):
    family, dtype, tile = case
    rows, columns = map(int, tile.split("x"))
    vector = 16 // dtype.itemsize
    sizes = [(1, 1, 1), (2, columns, 4), (rows - 1, columns + 1, 8), (rows + 1, 3 * columns - 1, 33), (3 * rows, 9, 81)]
    for m, n, vectors in sizes:
        check_tile(*operands(m, n, vectors * vector, dtype), f"{family}:tile={tile}")


@needs_gpu
@each(
    "case",
    on_every_tile([("simt", F32), ("sm75", F16), ("sm80", BF16), ("sm80", F64)], layout="tn", activation="swiglu"),
)
def test_transposed_and_gated_in_every_tile(case):
    family, dtype, tile = case
    a, b = operands(264, 592, 75, dtype, "tn")
    check_tile(a, b, f"{family}:tile={tile}", **linear_gates(592), out_dtype=F32)


@needs_gpu
@each("layout", LAYOUTS)
@each("aligned", [True, False])
def test_the_tile_for_batches_of_small_matrices(layout, aligned):
    hint = f"simt:tile={SMALL_MATRIX_TILE}"
    for m, n, k in [(1, 2, 1), (33, 32, 16), (142, 22, 300)]:
        a, b = operands(m, n, k, F32, layout, (3,), aligned)
        check_tile(a, b, hint, c=whole(3, m, n), bias=whole(n), activation="relu")
        check_tile(a, b, hint, **linear_gates(n))
    for mode in SPLIT_MODES:
        check_tile(a, b, hint, split_k=3, split_k_mode=mode)


def test_such_a_batch_gets_that_tile():
    a, b = meta(1216, 142, 16, dtype=F32), meta(1216, 16, 32, dtype=F32)
    with tf32(False):
        plan = torch_gemm.explain(a, b, arch="sm_90")
    assert has_tile(plan, f"simt:tile={SMALL_MATRIX_TILE}")
    assert_clean(plan)


@needs_gpu
@each("kind", ONE_EACH)
@each("layout", ["nt", "tn"])
@each("alignment", [4, 8])
def test_narrow_copies(kind, layout, alignment):
    family, dtype = kind
    extra = max(1, alignment // dtype.itemsize)
    check(*operands(144 + extra, 160 + extra, 400 + extra, dtype, layout), plan=f"{family}:tile=128x128", split_k=1)


@needs_gpu
@each("kind", ATOMS)
@each("mode", SPLIT_MODES)
@each("tile", ["128x128", "16x32"])
def test_split_k(kind, mode, tile):
    family, dtype = kind
    a, b = operands(150, 139, 1104, dtype, batch=(2,))
    for parts in (2, 3, 8):
        check_out(a, b, bias=whole(139, dtype=I32), plan=f"{family}:tile={tile}", split_k=parts, split_k_mode=mode)


@needs_gpu
@each("kind", ONE_EACH)
@each("out", OUTPUTS)
def test_the_whole_epilogue(kind, out):
    family, dtype = kind
    m, n = 130, 77
    terms = {"c": whole(m, n), "bias": whole(n), "scale_a": powers_of_two(m), "scale_b": powers_of_two(n)}
    terms |= {"out_scale": powers_of_two(n), "activation": "relu", "alpha": 0.5, "beta": 2, **as_output(out)}
    terms |= {} if dtype.is_floating_point else {"zero_a": whole(m, dtype=I32)}
    check_out(*operands(m, n, 80, dtype), transposed=out == BF16, plan=f"{family}:tile=64x64", split_k=1, **terms)


@needs_gpu
@each("kind", [kind for kind in KINDS if kind[1] in [(I8, U8), (U8, I8), (U8, U8)]])
def test_bytes_of_any_value(kind):
    family, dtypes = kind
    a, b = (torch.randint(0, 256, (64, 4096), dtype=U8).view(dtype) for dtype in dtypes)
    check(a, b.t(), plan=f"{family}:tile=64x64", split_k=1)


@needs_gpu
@each("kind", [kind for kind in ATOMS if kind[1].is_floating_point])
def test_batch_invariance(kind):
    family, dtype = kind
    a, b = torch.randn(3000, 1024).to(dtype), torch.randn(2048, 1024).to(dtype).t()
    options = {"out_dtype": F64, "batch_invariant": True, "plan": family}
    everything = gemm(a, b, **options)
    for m in (1, 40, 257):
        assert_same(gemm(a[m : 2 * m], b, **options), everything[m : 2 * m])


@needs_gpu
@each("kind", [("simt", F32), ("simt", F64), ("sm80", F64), ("sm80", F32), ("sm90", F32), ("sm70", F16), ("sm80", F16)])
def test_the_error_is_no_worse_than_matmul_s(kind):
    family, dtype = kind
    a, b = torch.randn(512, 2048, dtype=dtype), torch.randn(2048, 512, dtype=dtype)
    with tf32(family != "simt"):
        ours, theirs = gemm(a, b, plan=family), a @ b
    exact = a.double() @ b.double()
    bound = 1e-14 * exact.norm() if dtype == F64 else 1.5 * (theirs - exact).norm()
    assert (ours - exact).norm() <= bound


@needs_gpu
def test_float32_keeps_all_its_bits_unless_tf32_is_allowed():
    a, b = torch.full((64, 64), 1 + 2**-20), torch.eye(64)
    assert gemm(a, b)[0, 0] == 1
    with tf32(False):
        assert_same(gemm(a, b), a)


@needs_gpu
@each("family", ["simt", "sm80"])
def test_fp8_sums_keep_small_terms(family):
    a = torch.ones(16, 8192)
    a[:, 0] = 256
    assert (gemm(a.to(E4M3), a.to(E4M3).t(), out_dtype=F32, plan=family, split_k=1) - 73727).abs().max() <= 128


@needs_gpu
@each("kind", [("simt", F32), ("sm80", F16)])
def test_offsets_above_2_to_the_31_and_a_long_batch(kind):
    family, dtype = kind
    a = torch.zeros(2**31 + 2**25, dtype=dtype).view(-1, 2**24)[:, :64].copy_(whole(130, 64))
    check(a, surrounded(whole(64, 40, dtype=dtype))[0], plan=family)
    check(*operands(3, 8, 8, dtype, batch=(70000,)), plan=family)


def check_an_older_gpu():
    """Its planner, its staging and its software conversions."""
    families = []
    for dtype in (F64, F32, F16, BF16, E4M3, I8):
        families.append(torch_gemm.explain(*operands(300, 264, 400, dtype)).family)
        check_out(*operands(300, 264, 400, dtype))
        check_out(*operands(9, 130, 3000, dtype, "tn"))
    every_half = torch.arange(-(2**15), 2**15).short().view(F16).float()[None]
    values = torch.cat([every_half, every_half * (1 + 2**-20), torch.randn_like(every_half) * 1e-3, every_half * 1e35])
    for out in (F16, BF16, E4M3, torch.float8_e5m2, I8, U8):
        assert_same(torch_gemm.reduce(values[None], out_dtype=out), reference.convert(values.double(), out))
    every_byte = torch.arange(256).byte().view(E4M3)[None]
    assert_same(torch_gemm.reduce(torch.zeros(1, 1, 256), c=every_byte), every_byte.float())
    x = torch.randn(5, 400)
    for actual, expected in zip(torch_gemm.quantize(x, E4M3), reference.quantize(x, E4M3, "row"), strict=True):
        assert_same(actual, expected)
    scales = {"scale_a": powers_of_two(70, 4), "scale_b": powers_of_two(4, 2), "scale_block": 128}
    check(*operands(70, 200, 400, I8), **scales)
    return " ".join(families)


@needs_gpu
@each("case", [("sm_75", "simt simt sm75 simt sm75 sm75"), ("sm_86", "sm80 simt sm80 sm80 sm80 sm80")])
def test_code_for_an_older_gpu_runs_here(case):
    code = "import torch, tests.kernels.test_families as t; torch.set_default_device('cuda')"
    code += "; print(t.check_an_older_gpu())"
    assert finish(start_python(code, TGEMM_EMULATE=case[0]))[0].strip() == case[1]
