"""The thin kernel: few rows, long dots and batches of tiny matrices. host/thin.cpp runs its source without a GPU."""

from functools import partial

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    LAYOUTS,
    OUTPUTS,
    THIN_OPERANDS,
    THIN_TILES,
    as_output,
    assert_clean,
    assert_same,
    check,
    check_out,
    each,
    explain,
    gemm,
    has_tile,
    hints_of,
    kernels_of,
    linear_gates,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    whole,
)

ONE_TILE = "thin:tile=4x4,slices=8,split_k=1"


@each("dtypes", THIN_OPERANDS)
@each("layout", LAYOUTS)
def test_every_type_and_layout(device, dtypes, layout):
    for aligned in (True, False):
        for m, n, k in [(1, 1, 1), (5, 127, 129), (9, 64, 336)]:
            check_out(*operands(m, n, k, dtypes, layout, (2,), aligned), plan=ONE_TILE)


@needs_gpu
@each("tile", THIN_TILES)
@each("layout", ["nt", "nn", "tn"])
def test_every_tile(tile, layout):
    for batch, m, n, k in [((), 1, 8, 8), ((300,), 4, 8, 8), ((2,), 17, 40, 200), ((), 5, 1048, 6008)]:
        check_out(*operands(m, n, k, BF16, layout, batch), plan=f"thin:{tile},split_k=1", out_dtype=F32)


@each("out", OUTPUTS)
@each("splits", [1, 3])
def test_the_whole_epilogue(device, out, splits):
    m, n = 6, 77
    terms = {"c": whole(m, n), "bias": whole(n), "scale_a": powers_of_two(m), "scale_b": powers_of_two(n)}
    terms |= {"out_scale": powers_of_two(n), "activation": "relu", "alpha": 0.5, "beta": 2, **as_output(out)}
    check_out(*operands(m, n, 800, I8), plan=ONE_TILE, split_k=splits, zero_a=whole(m, dtype=I32), **terms)


@each("layout", ["nt", "nn"])
def test_both_halvings(device, layout):
    a, b = operands(6, 74, 200, F32, layout)
    check_out(a, b, plan="thin", **linear_gates(74))
    check_out(a, b, plan="thin", epilogue=lambda y, x: y[..., ::2] - x * y[..., 1::2], epilogue_args=(whole(6, 37),))


@needs_gpu
def test_long_dots_long_batches_and_offsets_above_2_to_the_31():
    check(*operands(1, 1, 1 << 22), plan="thin", out_dtype=F32)
    check(*operands(4, 4, 4, batch=(70000,)), plan="thin")
    b = torch.zeros(2**31 + 2**25, dtype=F16).view(-1, 2**24)[:, :64].copy_(whole(130, 64))
    check(whole(2, 130, dtype=F16), b, plan="thin")
    check(whole(2, 64, dtype=F16), b.t(), plan="thin")


@needs_gpu
@each("dtype", [F32, BF16, I8])
def test_a_weight_with_an_odd_pitch_is_read_where_it_lies(dtype):
    a, b = whole(1, 768, dtype=dtype), whole(768, 5025, dtype=dtype)
    assert len(kernels_of(lambda: gemm(a, b, plan="thin", split_k=1))) == 1


@needs_gpu
@each("dtype", [F32, BF16, I8])
def test_a_small_product_reads_an_a_of_any_strides_where_it_lies(dtype):
    b = whole(48, 3437, dtype=dtype)
    for a in (whole(48, 10, dtype=dtype).t(), whole(10, 96, dtype=dtype)[:, ::2]):
        check(a, b, plan="thin")
        assert len(kernels_of(partial(gemm, a, b, plan="thin", split_k=1))) == 1


@needs_gpu
@each("layout", ["nt", "nn"])
def test_batch_invariance(layout):
    a, b = torch.randn(40, 1024), torch.randn(1024, 512) if layout == "nn" else torch.randn(512, 1024).t()
    everything = gemm(a, b, plan="thin", batch_invariant=True)
    for m in (1, 3, 8, 17):
        assert_same(gemm(a[m : 2 * m], b, plan="thin", batch_invariant=True), everything[m : 2 * m])


@each("case", [(meta(769, 50257), "bf16/mn"), (meta(50257, 769).t(), "bf16/k")])
def test_the_planner_sees_a_weight_of_odd_sizes_as_it_lies(case):
    b, layout = case
    assert torch.ops.tgemm._candidates(meta(3, 769), b, plan="thin", arch="sm_90")[0].split()[3] == layout


def test_threads_share_k_only_where_tiles_are_too_few():
    tiny = torch_gemm.explain(meta(100000, 4, 4), meta(100000, 4, 4), "sm_90", plan="thin")
    assert str(tiny) == "thin:tile=4x4,slices=1,split_k=1"
    dot = explain(1, 1, 1 << 24, plan="thin")
    assert has_tile(dot, "tile=1x4,slices=128")
    assert dot.split_k >= 64


@each("options", [{"plan": "thin:tile=4x4,slices=8"}, {"plan": "thin:tile=1x4", "split_k": 3}, {"plan": "thin"}])
def test_no_candidate_splits_in_a_mode_that_the_kernel_lacks(options):
    _, plans, _ = torch.ops.tgemm._candidates(meta(6, 8000), meta(8000, 77), arch="sm_90", **options)
    assert {hints_of(plan).get("split_k_mode", "batched") for plan in plans} == {"batched"}


@each("options", [{}, {"activation": "swiglu"}, {"split_k": 5}, {"batch_invariant": True}])
@each("dtype", [F64, BF16])
def test_a_plan_s_text_gives_the_plan(dtype, options):
    for m, n, k in [(1, 2, 1 << 20), (4, 4096, 4096), (16, 6400, 1600), (300, 64, 64)]:
        plan = explain(m, n, k, dtype, plan="thin", **options)
        assert explain(m, n, k, dtype, plan=str(plan), **options) == plan
        assert "batch_invariant" not in options or has_tile(plan, "slices=32")


@each(
    "case",
    [
        ({"block_quantized": True}, "gemm_quant"),
        ({"split_k": 2, "split_k_mode": "serial"}, "'batched' alone"),
        ({"scale_a": meta(8, 2), "scale_block": 128}, "no block scales"),
        ({"a": meta(8, 256)}, "low-bit weight"),
        ({"b": meta(2, 256, 64, dtype=E4M3), "offsets": meta(2, dtype=I32)}, "no groups"),
    ],
)
def test_what_it_cannot_run_is_refused(case):
    change, words = case
    arguments = {"a": meta(8, 256, dtype=E4M3), "b": meta(256, 64, dtype=E4M3)} | change
    with pytest.raises(RuntimeError, match=f"plan names the family thin, .*{words}"):
        torch_gemm.explain(**arguments, plan="thin", arch="sm_90")


@pytest.mark.exhaustive
@each("tile", THIN_TILES)
@each("case", [(F32, "nn", 4096), (BF16, "nn", 4097), (F64, "nt", 4096), (I8, "nt", 4097)])
def test_every_tile_compiles_cleanly(tile, case):
    dtype, layout, size = case
    terms = {"c": meta(16, 2 * size), "bias": meta(2 * size), "out_dtype": BF16}
    for activation in ("gelu", "swiglu"):
        assert_clean(explain(16, 2 * size, size, dtype, layout, plan=f"thin:{tile}", activation=activation, **terms))


@pytest.mark.exhaustive
@each("tile", THIN_TILES)
@each("case", [(F32, "tn"), (BF16, "tn"), (F64, "tt"), (I8, "tt")])
def test_every_tile_compiles_cleanly_for_a_strided_a(tile, case):
    assert_clean(explain(10, 514, 48, *case, plan=f"thin:{tile}", bias=meta(514), activation="gelu", out_dtype=BF16))
