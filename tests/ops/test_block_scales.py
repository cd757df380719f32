"""Scales in blocks of 128, and gemm_quant, which writes them."""

import itertools

import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    SPLIT_MODES,
    U8,
    as_output,
    assert_same,
    check,
    check_out,
    check_tile,
    each,
    gemm,
    linear_gates,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    surrounded,
    whole,
)

FAMILIES = ["sm90", "sm80", "simt"]
TILES = ["64x32", "64x48", "64x96", "64x128", "64x256", "128x64", "128x128", "128x256", "256x128"]


def blocks(size):
    return -(-size // 128)


def block_scales(m, n, k, batch=(), by_column=False, dtype=F32):
    """A different scale for each block, with NaN right after the last."""
    scale_a = powers_of_two(*batch, m, blocks(k), dtype=dtype)
    scale_b = powers_of_two(*batch, blocks(k), n if by_column else blocks(n), dtype=dtype)
    return {"scale_a": surrounded(scale_a)[0], "scale_b": surrounded(scale_b)[0], "scale_block": 128}


@each("family", FAMILIES)
@each("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (I8, I8), (U8, I8)])
@each("by_column", [False, True])
def test_ragged_blocks(device, family, dtypes, by_column):
    for m, n, k in [(1, 130, 129), (7, 576, 400), (300, 576, 400), (20, 200, 100), (64, 256, 5000)]:
        check_out(*operands(m, n, k, dtypes), **block_scales(m, n, k, by_column=by_column), plan=family, out_dtype=F32)


@each("family", FAMILIES)
@each("mode", SPLIT_MODES)
def test_split_k_and_batches(device, family, mode):
    for parts, k in [(2, 400), (3, 400), (8, 3000)]:
        a, b = operands(70, 576, k, E4M3, batch=(2,))
        check_out(a, b, **block_scales(70, 576, k, (2,)), plan=family, split_k=parts, split_k_mode=mode)


@needs_gpu
@each("tile", TILES)
@each("by_column", [False, True])
def test_every_hopper_tile_in_any_order(tile, by_column):
    m, n, k = 2500, 2368, 400
    a, b = operands(m, n, k, E4M3)
    for cluster in ("1x1", "2x1", "1x2"):
        check_tile(a, b, f"sm90:tile={tile},cluster={cluster}", **block_scales(m, n, k, by_column=by_column))


@each("family", FAMILIES)
def test_granularities_mix(device, family):
    a, b = operands(37, 200, 300, I8, batch=(2,))
    rows, columns = [None, (37, 1), (2, 37, 3)], [None, (200,), (3, 2), (2, 3, 200)]
    for shapes in itertools.product(rows, columns):
        scale_a, scale_b = (None if shape is None else powers_of_two(*shape) for shape in shapes)
        check(a, b, scale_a=scale_a, scale_b=scale_b, scale_block=128, plan=family, split_k=1)


@each("dtype", [F32, F16, BF16])
def test_scales_of_any_type_and_stride(device, dtype):
    a, b = operands(70, 300, 520, E4M3, "tn", aligned=False)
    scales = block_scales(70, 300, 520, dtype=dtype)
    for view in (lambda x: surrounded(x, transposed=True, aligned=False)[0], lambda x: x[:1].expand_as(x)):
        check(a, b, scale_a=view(scales["scale_a"]), scale_b=view(scales["scale_b"]), scale_block=128)


def test_a_batch_with_one_weight(device):
    b, scale_b = whole(200, 300, dtype=E4M3).t(), powers_of_two(3, 2)
    for m in (1, 20):
        check(whole(5, m, 300, dtype=E4M3), b, scale_a=powers_of_two(5, m, 3), scale_b=scale_b, scale_block=128)


def test_an_empty_k_leaves_the_epilogue(device):
    check(*operands(5, 200, 0, I8), **block_scales(5, 200, 0), bias=whole(200))


@each("family", FAMILIES)
@each("out", [BF16, "int4"])
def test_the_whole_epilogue(device, family, out):
    m, n, k = 130, 264, 400
    terms = {"c": whole(m, n), "bias": whole(n), "out_scale": powers_of_two(n), "alpha": 0.5, "activation": "relu"}
    check_out(*operands(m, n, k, I8), **block_scales(m, n, k), **terms, **as_output(out), plan=family)


@each("family", FAMILIES)
@each("half", [256, 288, 100])
def test_blocks_run_over_the_joined_gate_and_up(device, family, half):
    a, b = operands(150, 2 * half, 300, E4M3)
    check(a, b, **block_scales(150, 2 * half, 300), **linear_gates(2 * half, 2**13), out_dtype=F32, plan=family)


@needs_gpu
@each("family", FAMILIES)
def test_batch_invariance(family):
    a, b = torch.randn(3000, 1000).to(E4M3), torch.randn(2048, 1000).to(E4M3).t()
    scale_a = torch.rand(3000, 8)
    options = {"scale_b": torch.rand(8, 16), "scale_block": 128, "out_dtype": F32, "batch_invariant": True}
    everything = gemm(a, b, scale_a=scale_a, plan=family, **options)
    for m in (1, 64, 257):
        assert_same(gemm(a[m : 2 * m], b, scale_a=scale_a[m : 2 * m], plan=family, **options), everything[m : 2 * m])


def check_quant(a, b, **arguments):
    for actual, expected in zip(
        torch_gemm.gemm_quant(a, b, **arguments), reference.gemm_quant(a, b, **arguments), strict=True
    ):
        assert actual.is_contiguous()
        assert_same(actual, expected)


@each("kind", [(BF16, "sm90"), (I8, "sm90"), (F16, "sm80"), (F16, "wmma"), (F32, "simt"), (F64, "sm80")])
@each("out", [E4M3, I8])
def test_gemm_quant(device, kind, out):
    dtype, family = kind
    for m, n in [(1, 1), (9, 130), (300, 512)]:
        a, b = operands(m, n, 72, dtype, batch=(2,))
        check_quant(a, b, c=whole(m, n), bias=whole(n), activation="relu", out_dtype=out, plan=family)


@each("family", FAMILIES)
@each("split", [{"split_k": 1}, *({"split_k": 3, "split_k_mode": mode} for mode in SPLIT_MODES)])
@each("half", [256, 300])
def test_gemm_quant_after_a_gate_with_block_scales(device, family, split, half):
    a, b = operands(150, 2 * half, 400, E4M3)
    check_quant(a, b, **block_scales(150, 2 * half, 400), **linear_gates(2 * half, 2**13), plan=family, **split)


@each("activation", ["gelu_tanh", "swiglu"])
def test_gemm_quant_is_quantize_of_the_float32_result(device, activation):
    a, b = torch.randn(200, 300).to(BF16), torch.randn(600, 300).to(BF16).t()
    options = {"activation": activation, "alpha": 0.1, "split_k": 1}
    expected = torch_gemm.quantize(gemm(a, b, out_dtype=F32, **options), E5M2, "block")
    for actual, wanted in zip(torch_gemm.gemm_quant(a, b, out_dtype=E5M2, **options), expected, strict=True):
        assert_same(actual, wanted)


def test_gemm_quant_of_zeros_and_of_nan(device):
    bias = torch.zeros(300)
    bias[200] = torch.nan
    for k in (0, 16):
        _, scale = torch_gemm.gemm_quant(torch.zeros(2, k, dtype=BF16), torch.zeros(k, 300, dtype=BF16), bias=bias)
        assert str(scale.tolist()) == "[[1.0, nan, 1.0], [1.0, nan, 1.0]]"


@each("rows", [(), (5,), (2, 5)])
def test_gemm_quant_feeds_the_next_call(device, rows):
    q, scale = torch_gemm.gemm_quant(whole(*rows, 64), whole(64, 300))
    b = whole(300, 40, dtype=E4M3)
    expected = (q.double() * reference.spread(scale, -1, 300)) @ b.double()
    actual = gemm(q, b, scale_a=scale, scale_block=128, out_dtype=F64)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
