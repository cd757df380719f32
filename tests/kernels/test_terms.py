"""float32 on tensor cores, as products of bfloat16 terms."""

from itertools import product

import pytest
import torch

import torch_gemm
from benchmarks.float32_error import DATA, errors
from tests.support import (
    BF16,
    F32,
    LAYOUTS,
    SPLIT_MODES,
    assert_clean,
    assert_same,
    check_out,
    each,
    explain,
    gemm,
    has_tile,
    linear_gates,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    surrounded,
    tf32,
    whole,
)
from tests.support.grouped_inputs import call_of

TILES = [f"sm90:{hint}" for hint in torch.ops.tgemm._menu("sm90_terms")]
GROUPED_TILES = [f"sm90:{hint}" for hint in torch.ops.tgemm._menu("sm90_terms", True)]
LARGEST = torch.finfo(F32).max


@pytest.fixture(autouse=True)
def _without_tf32():
    with tf32(False):
        yield


def tile_of(hint):
    return explain(1, 8, 8, F32, plan=hint).tile[:2]


def with_three_terms(*shape):
    """Whole numbers of 18 bits, among so many zeros that their sums with small numbers stay exact."""
    return torch.randint(-(2**18), 2**18, shape).float() * (torch.rand(shape) < 8 / max(shape))


def heavy_tailed(rows, k, deviation):
    return (deviation * torch.randn(rows, k)).exp()


@each("hint", TILES)
def test_a_hint_gets_its_tile(hint):
    assert has_tile(explain(1000, 1000, 1000, F32, plan=hint), hint)


@each("size", [(4096, 4096, 4096), (1024, 1024, 1024), (128, 4096, 4096), (65536, 4096, 258)])
@each("layout", LAYOUTS)
def test_terms_are_the_default_on_hopper(size, layout):
    assert explain(*size, F32, layout).family == "sm90"
    assert explain(*size, F32, layout, arch="sm_80").family == "simt"
    assert explain(*size, F32, layout, plan="simt").family == "simt"


@each("size", [(64, 64, 64), (4096, 4096, 48), (1, 4096, 4096), (64, 8, 2**23)])
def test_small_products_a_short_k_and_terms_past_the_workspace_keep_fmas(size):
    assert explain(*size, F32).family in ("simt", "thin")


def test_plan_text_cannot_ask_for_terms_past_the_workspace():
    with pytest.raises(RuntimeError, match="256 MiB for the bfloat16 terms"):
        explain(1, 8, 2**23, F32, plan="sm90")


@each("weight", [(64, 4096), (128, 128), (4096, 100), (4096, 4096)])
def test_under_batch_invariant_m_has_no_say_in_the_family(weight):
    assert len({explain(m, *weight, F32, batch_invariant=True).family for m in (1, 7, 64, 1000, 100000)}) == 1


@each("options", [{"plan": "simt"}, {"plan": "simt", "batch_invariant": True}, {"plan": "simt:tile=128x256"}])
def test_fmas_sum_a_deep_k_in_runs(options):
    rows, columns, _ = explain(1536, 1536, 40000, F32, **options).tile
    assert rows * columns <= 128 * 128


@needs_gpu
@each("options", [{}, {"batch_invariant": True}])
def test_fmas_are_as_accurate_as_cublas_on_a_deep_k(options):
    a, b = DATA["positive"](1536, 1536, 40000)
    assert errors(gemm(a, b, plan="simt", **options), a, b)[0] <= errors(a @ b, a, b)[0]


@needs_gpu
@each("hint", TILES)
def test_every_tile_at_its_edges(hint):
    rows, columns = tile_of(hint)
    sizes = [(1, 8, 3), (rows - 1, columns + 8, 72), (rows + 1, 2 * columns - 8, 33), (2 * rows, 70, 804)]
    for cluster, size in product(["1x1", "2x1", "1x2"], sizes):
        check_out(*operands(*size, F32), plan=f"{hint},cluster={cluster},split_k=1")


@needs_gpu
@each("layout", LAYOUTS)
@each("aligned", [True, False])
def test_every_term_of_either_operand_in_every_layout(layout, aligned):
    for first, second in ((with_three_terms, whole), (whole, with_three_terms)):
        a, b = (
            surrounded(values.float(), letter == "t", aligned)[0]
            for values, letter in zip((first(2, 70, 203), second(2, 203, 90)), layout, strict=True)
        )
        check_out(a, b, plan="sm90")
    middle = torch.randint(-500, 500, (2, 40, 50)).float()
    check_out(middle, middle[0].t(), plan="sm90")


@needs_gpu
@each("mode", SPLIT_MODES)
@each("hint", [TILES[0], "sm90:tile=128x64"])
def test_every_split_mode(hint, mode):
    m, n = 2 * tile_of(hint)[0] - 5, 136
    terms = {"c": whole(m, n, dtype=F32), "scale_a": powers_of_two(m, 1)}
    check_out(*operands(m, n, 420, F32), **terms, plan=hint, split_k=3, split_k_mode=mode)


@needs_gpu
@each("layout", ["nt", "nn"])
def test_epilogues(layout):
    a, b = operands(150, 272, 100, F32, layout)
    check_out(a, b, plan="sm90:tile=128x128", bias=whole(272), activation="relu", out_dtype=BF16)
    check_out(a, b, plan="sm90:tile=64x128", **linear_gates(272))
    check_out(a, b, plan="sm90", epilogue=lambda y: y[..., ::2].relu() - y[..., 1::2])
    for gates in ({}, linear_gates(272)):
        ours, by_fmas = (torch.ops.tgemm.gemm_quant(a, b, plan=plan, **gates) for plan in ("sm90", "simt"))
        for actual, expected in zip(ours, by_fmas, strict=True):
            assert_same(actual, expected)


@needs_gpu
@each("hint", GROUPED_TILES)
@each("gathers", [False, True])
def test_groups(hint, gathers):
    call = call_of("f32", [0, 1, 17, 0, 65, 140], n=136, k=100, gathers=gathers)
    call["scale_a"] = powers_of_two(len(call["a"]), 1)
    assert_same(torch_gemm.grouped_gemm(**call, plan=hint), reference.grouped_gemm(**call))


@needs_gpu
@each("scale", [1, 2.0**-45, 2.0**-100, 2.0**-140, 2.0**120])
@each("draw", [torch.randn, torch.rand, lambda *shape: heavy_tailed(*shape, 3) / 2**16])
def test_a_permutation_moves_every_bit(scale, draw):
    values, order = draw(96, 96) * scale, torch.randperm(96)
    assert_same(gemm(values, torch.eye(96)[:, order], plan="sm90"), values[:, order])
    assert_same(gemm(torch.eye(96)[order], values, plan="sm90"), values[order])


@needs_gpu
def test_whole_numbers_are_exact_up_to_24_bits():
    a = torch.zeros(1, 64)
    a[0, [0, 40, 41, 42]] = torch.tensor([1.0, 4095, 1, 1])
    assert gemm(a, a.t(), plan="sm90").item() == 4095**2 + 3


@needs_gpu
def test_whole_numbers_of_24_bits_are_exact():
    a = torch.zeros(1, 64)
    a[0, [32, 50, 51]] = torch.tensor([1.0, 2**23 - 1, 2**23 - 1])
    assert gemm(a, torch.ones(64, 1), plan="sm90").item() == 2**24 - 1
    assert gemm(torch.ones(1, 64), a.t(), plan="sm90").item() == 2**24 - 1


@needs_gpu
@each("k", [64, 384, 4096])
@each("data", DATA)
def test_the_error_is_no_larger_than_that_of_fmas(data, k):
    a, b = DATA[data](128, 128, k)
    ours, of_fmas = (errors(gemm(a, b, plan=f"{family}:tile=128x128,split_k=1"), a, b) for family in ("sm90", "simt"))
    assert ours[0] <= of_fmas[0]
    assert ours[1] <= of_fmas[1]


@needs_gpu
@each("hint", TILES)
@each("deviations", [(3, 3), (3, 0.5), (0.5, 3)])
@each("negative", [0, 0.1, 1])
def test_small_products_of_one_sign_are_not_cut_off(hint, deviations, negative):
    a, b = heavy_tailed(150, 256, deviations[0]), heavy_tailed(200, 256, deviations[1]).t()
    b = torch.where(torch.rand_like(b) < negative, -b, b)
    ours, of_fmas = (errors(gemm(a, b, plan=plan, split_k=1), a, b) for plan in (hint, "simt:tile=128x128"))
    assert ours[0] <= of_fmas[0]
    assert ours[1] <= of_fmas[1]


@needs_gpu
@each("hint", TILES)
def test_wide_rows_of_one_sign_are_found_among_others(hint):
    a, b = torch.rand(150, 256), torch.rand(200, 256)
    a[::3], b[::5] = heavy_tailed(50, 256, 3), heavy_tailed(40, 256, 3)
    ours, of_fmas = (gemm(a, b.t(), plan=plan, split_k=1) for plan in (hint, "simt:tile=128x128"))
    for rows, columns in product(range(3), range(5)):
        part, own = (slice(rows, None, 3), slice(columns, None, 5)), (a[rows::3], b[columns::5].t())
        assert errors(ours[part], *own)[0] <= errors(of_fmas[part], *own)[0]


@needs_gpu
@each("scales", [(2.0**-135, 2.0**100), (2.0**100, 2.0**-135), (2.0**-70, 2.0**-70), (2.0**125, 2.0**-10)])
def test_values_of_any_range_are_as_accurate(scales):
    a, b = (operand * scale for operand, scale in zip(DATA["normal"](64, 128, 256), scales, strict=True))
    ours, of_fmas = (errors(gemm(a, b, plan=family), a, b) for family in ("sm90", "simt"))
    assert ours[0] <= of_fmas[0]
    assert ours[1] <= of_fmas[1]


@needs_gpu
@each("hint", TILES)
@each("layout", ["nt", "nn"])
def test_infinities_and_nan_are_where_fmas_put_them(hint, layout):
    a, b = operands(150, 200, 132, F32, layout)
    for operand in (a, b.t()):
        for row, value in enumerate([torch.inf, -torch.inf, torch.nan, LARGEST, 2.0**-149]):
            operand[29 * row + 3, 30 * row + 1] = value
    a[3, 100] = -torch.inf
    ours, of_fmas = gemm(a, b, plan=hint), gemm(a, b, plan="simt")
    assert ours.isinf().any()
    assert_same(ours, of_fmas)


@needs_gpu
def test_a_row_s_bits_depend_on_no_other_row():
    a, b = torch.randn(200, 200), torch.randn(136, 200).t()
    a[::7], b[:, ::3] = heavy_tailed(29, 200, 3), torch.rand(200, 46)
    a[5, 7], a[130, 100], b[40, 9] = torch.nan, 1e-30, 1e20
    everything = gemm(a, b, plan="sm90", batch_invariant=True)
    for rows in (slice(0, 1), slice(6, 40), slice(100, 131), slice(131, 200)):
        assert_same(gemm(a[rows], b, plan="sm90", batch_invariant=True), everything[rows])


@needs_gpu
def test_the_terms_of_many_rows_keep_to_the_workspace_s_limit():
    a, b = whole(40000, 4096, dtype=F32), whole(4096, 64, dtype=F32)
    torch.cuda.reset_peak_memory_stats()
    result = gemm(a, b, plan="sm90")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 256 << 20
    assert_same(result, reference.gemm(a, b))


@pytest.mark.exhaustive
@each("hint", TILES)
def test_every_tile_compiles_cleanly(hint):
    tail = {"bias": meta(4096, dtype=F32), "c": meta(4096, 4096, dtype=F32), "activation": "gelu"}
    assert_clean(explain(4096, 4096, 4096, F32, "nn", plan=hint, split_k=1, **tail))
    assert_clean(explain(4096, 4096, 4096, F32, plan=hint, split_k=2, split_k_mode="cluster"))


@pytest.mark.exhaustive
@each("hint", GROUPED_TILES)
def test_every_grouped_tile_compiles_cleanly(hint):
    with torch.device("meta"):
        assert_clean(torch_gemm.explain(**call_of("f32", gathers=True), activation="swiglu", plan=hint, arch="sm_90"))
