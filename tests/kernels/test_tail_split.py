"""The split last wave: whole tiles and split ones in one launch."""

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    CLUSTERS,
    E4M3,
    F32,
    F64,
    I8,
    I32,
    TILES,
    as_output,
    assert_same,
    check,
    check_out,
    each,
    explain,
    gemm,
    linear_gates,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    tile_hint,
    whole,
)

PLANS = ["sm90:tile=128x128,schedule=cooperative", "sm90:tile=128x128,schedule=pingpong", "sm80:tile=64x128"]


def with_tail(plan, splits=3):
    return {"plan": f"{plan},split_k=1,tail_split={splits}"}


def test_a_few_leftover_tiles_of_a_deep_product_are_split():
    plan = explain(4344, 1152, 16960, layout="nn")
    assert "tail_split" in str(plan)
    assert (plan.split_k, plan.split_k_mode) == (1, None)
    assert explain(4344, 1152, 16960, layout="nn", plan=str(plan)) == plan


@each("arguments", [{"batch_invariant": True}, {"split_k": 1}, {"split_k": 2}])
@each("plan", [None, "sm90:tail_split=4"])
def test_arguments_that_fix_the_order_of_the_sum_turn_it_off(arguments, plan):
    assert "tail_split" not in str(explain(4344, 1152, 16960, layout="nn", plan=plan, **arguments))


@pytest.mark.parametrize(("m", "k", "splits"), [(128 * 133, 4096, 5), (128 * 133, 130, 3), (128 * 132, 4096, None)])
def test_the_hint_holds_at_any_size(m, k, splits):
    plan = str(explain(m, 128, k, plan=PLANS[0] + ",cluster=1x1,tail_split=5"))
    assert plan.endswith(f",tail_split={splits}" if splits else ",split_k=1")


@needs_gpu
@each("tile", TILES)
def test_every_tile(tile):
    rows, columns, _ = tile
    # No whole wave, then one and two, the last with more splits than SMs.
    for down, across, splits in [(2, 3, 4), (13, 11, 3), (21, 15, 5)]:
        a, b = operands(down * rows - 3, across * columns - 8, 440)
        for cluster in CLUSTERS[:4]:
            options = with_tail(tile_hint(tile, cluster), splits)
            assert str(torch_gemm.explain(a, b, **options)) == options["plan"]
            check_out(a, b, **options)


@needs_gpu
@each("plan", PLANS)
@each("out", [F32, I8, "int4"])
def test_the_whole_epilogue_on_a_batch(plan, out):
    m, n = 770, 901
    terms = {"c": whole(m, n), "bias": whole(n), "scale_a": powers_of_two(3, m, 1), "scale_b": powers_of_two(3, 1, n)}
    terms |= {"zero_a": whole(m, dtype=I32), "out_scale": powers_of_two(n), "activation": "relu", "beta": 2}
    check_out(*operands(m, n, 400, I8, batch=(3,)), **terms, **as_output(out), **with_tail(plan))


@needs_gpu
@each("plan", PLANS)
def test_gated_and_accumulating_in_place(plan):
    check_out(*operands(1500, 1546, 200), **linear_gates(1546), out_dtype=F32, **with_tail(plan))
    a, b, c = *operands(1500, 1544, 200), whole(1500, 1544, dtype=F32)
    expected = reference.gemm(a, b, c=c, out_dtype=F32)
    assert_same(torch_gemm.gemm(a, b, c, out=c, **with_tail(plan)), expected)


@needs_gpu
@each("plan", ["sm90:tile=128x256,cluster=1x2", "sm80:tile=64x128"])
def test_block_scales_into_gemm_quant(plan):
    a, b = operands(2000, 2100, 700, E4M3)
    scales = {"scale_a": powers_of_two(2000, 6), "scale_b": powers_of_two(6, 17), "scale_block": 128}
    actual = torch_gemm.gemm_quant(a, b, **scales, **with_tail(plan))
    for own, expected in zip(actual, reference.gemm_quant(a, b, **scales), strict=True):
        assert_same(own, expected)


@needs_gpu
def test_float64_with_slices():
    check(*operands(200, 333, 500, F64), **with_tail("sm80:tile=16x32"))


@needs_gpu
def test_it_is_two_kernels_with_no_memset_and_repeats_its_bits():
    a, b = torch.randn(1500, 3000).to(BF16), torch.randn(1544, 3000).to(BF16).t()
    options = with_tail(PLANS[0], 7) | {"out_dtype": F32}
    first = gemm(a, b, **options)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        again = gemm(a, b, **options)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert [name.split("_")[1] for name in names] == ["sm90", "reduce"]
    assert_same(again, first)
