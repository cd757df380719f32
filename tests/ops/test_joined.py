"""Several weights against one input, and RMSNorm's factor from sums of squares: what the back end asks of the op."""

import random

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    I8,
    assert_clean,
    assert_same,
    each,
    has_tile,
    kernels_of,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    relative_error,
    whole,
)
from tests.support.low_bit_inputs import FORMATS, fp12

results_of = torch.ops.tgemm._gemm_results
OF_A_WEIGHT = "b", "bias", "scale_b", "zero_b", "scale_b2"
PRODUCT_OF_HALVES = "v1;y;first 0;second 0;relu 1;mul 3 2"


def dense(layout="nt", dtype=BF16, aligned=True):
    return lambda m, n, k: dict(zip("ab", operands(m, n, k, dtype, layout, aligned=aligned), strict=True))


def scaled(dtype, block=False):
    def make(m, n, k):
        shape = (-(-k // 128), -(-n // 128)) if block else (1, n)
        return dense(dtype=dtype)(m, n, k) | {"scale_b": powers_of_two(*shape), "scale_block": 128 * block}

    return make


IN_ONE_LAUNCH = {"nt": dense(), "nn": dense("nn"), "int8": scaled(I8), "fp8_block": scaled(E4M3, block=True)}
IN_ONE_LAUNCH |= {name: lambda *size, make=make: make(*size, BF16) for name, make in (FORMATS | {"fp12": fp12}).items()}
KINDS = IN_ONE_LAUNCH | {"unaligned": dense(aligned=False), "float32": dense(dtype=F32)}


def calls_of(kind, m, widths, k=512):
    """Each with its own weight and bias, and all with one a."""
    calls = [KINDS[kind](m, n, k) | {"bias": whole(n, dtype=F32), "out_dtype": F32} for n in widths]
    for call in calls:
        call["a"] = calls[0]["a"]
        if "scale_b2" in call:
            call["scale_b2"] = powers_of_two(1)
    return calls


def joined(calls):
    return calls[0] | {"other_weights": [call[name] for call in calls[1:] for name in OF_A_WEIGHT if name in call]}


def check_each(calls, **options):
    for result, call in zip(results_of(**joined(calls), **options), calls, strict=True):
        assert result.is_contiguous()
        assert_same(result, reference.gemm(**call))


def check_gated(calls, **options):
    gate, up = (reference.gemm(**call) for call in calls)
    (result,) = results_of(**joined(calls), epilogue=PRODUCT_OF_HALVES, **options)
    assert_same(result, gate.relu() * up)


@each("kind", KINDS)
@each("m", [3, 150])
def test_each_weight_has_its_own_result(device, kind, m):
    check_each(calls_of(kind, m, [272, 48, 144]))


@each("kind", KINDS)
@each("m", [3, 150])
def test_a_gate_and_its_up_layer_lie_apart_in_either_order(device, kind, m):
    calls = calls_of(kind, m, [208, 208])
    check_gated(calls)
    check_gated(calls[::-1])


@each("kind", ["nt", "fp8_block", "gptq", "fp12"])
def test_seeded_random_shapes(device, kind):
    draw = random.Random(kind)
    for _ in range(12):
        m, k = draw.choice([draw.randint(1, 16), draw.randint(17, 300)]), 32 * draw.randint(1, 24)
        widths = [draw.randint(2, 400) for _ in range(draw.randint(2, 3))]
        check_each(calls_of(kind, m, widths, k))
        check_gated(calls_of(kind, m, widths[:1] * 2, k))


def test_two_weights_and_more_than_a_launch_takes(device):
    check_each(calls_of("nt", 20, [64, 200]))
    check_each(calls_of("nt", 20, [64, 8, 16, 24]))


def test_an_empty_weight_among_others(device):
    check_each(calls_of("nt", 5, [64, 0, 32]))


def test_a_named_activation_with_a_tensor_behind_it(device):
    calls, factor = calls_of("nt", 9, [64, 64], k=32), whole(9, 64)
    gate, up = (reference.gemm(**call) for call in calls)
    tail = {"activation": "swiglu", "epilogue": "v1;y;tensor 0;mul 0 1", "epilogue_args": [factor]}
    assert relative_error(results_of(**joined(calls), **tail)[0], torch.nn.functional.silu(gate) * up * factor) < 1e-6


@needs_gpu
@each(
    "hint",
    [
        "tile=128x128,schedule=pingpong,cluster=2x1,split_k=1",
        "tile=128x256,schedule=cooperative,cluster=1x2,split_k=1",
        "tile=16x64,slices=1,swap=1,cluster=1x1,split_k=1",
        "tile=32x64,slices=1,swap=1,split_k=3,split_k_mode=cluster",
    ],
)
def test_many_waves_clusters_and_splits(hint):
    calls = calls_of("nt", 700, [4104, 264, 1000])
    assert has_tile(torch_gemm.explain(**joined(calls), plan=f"sm90:{hint}"), hint)
    check_each(calls, plan=f"sm90:{hint}")
    check_gated(calls_of("nt", 700, [1000, 1000]), plan=f"sm90:{hint}")


@needs_gpu
@each("kind", ["nt", "gptq"])
def test_they_are_one_kernel(kind):
    three, two = joined(calls_of(kind, 4, [512, 128, 128])), joined(calls_of(kind, 4, [512, 512]))
    assert len(kernels_of(lambda: results_of(**three))) == 1
    assert len(kernels_of(lambda: results_of(**two, activation="swiglu"))) == 1


@needs_gpu
def test_joining_changes_no_bit_under_batch_invariant():
    a, weights = torch.randn(70, 1024, dtype=BF16), [torch.randn(n, 1024, dtype=BF16).t() for n in (512, 128)]
    results = results_of(a, weights[0], other_weights=weights[1:], batch_invariant=True)
    for result, b in zip(results, weights, strict=True):
        assert_same(result[:3], torch_gemm.gemm(a[:3], b, batch_invariant=True))


@each("n", [1, 129, 1003, 1008])
@each("m", [5, 300])
def test_padded_rows_start_on_whole_vectors(device, m, n):
    a, b = operands(m, n, 64)
    (result,) = results_of(a, b, pads_rows=True)
    assert result.stride() == (-(-n // 8) * 8, 1)
    assert_same(result, reference.gemm(a, b))


@each(
    "case",
    [
        ({"other_weights": [meta(16, 8)], "bias": meta(8)}, "has 1 tensors, expected for each weight"),
        ({"other_weights": [meta(32, 8)]}, "with the same K"),
        ({"other_weights": [meta(16, 8)], "c": meta(4, 8)}, "no c, zero_a"),
        ({"other_weights": [meta(16, 8)], "epilogue": "v2;y;sum 0"}, "an epilogue with one result"),
        ({"other_weights": [meta(16, 24)], "activation": "swiglu"}, "one more weight of b's shape"),
        ({"rms_epsilon": 1e-6}, "a contiguous scale_a"),
        ({"rms_epsilon": 1e-6, "scale_a": meta(4, 2, dtype=F32)}, "a contiguous scale_a"),
        ({"rms_epsilon": 1e-6, "scale_a": meta(4, 1)}, "float32 with rms_epsilon"),
    ],
)
def test_refusals(case):
    arguments, message = case
    with pytest.raises(RuntimeError, match=f"tgemm: .*{message}"):
        results_of(meta(4, 16), meta(16, 8), **arguments)


@each("plan", [None, "sm80", "sm90:split_k=2,split_k_mode=batched", "sm90:split_k=2,split_k_mode=cluster"])
@each("m", [2, 140])
def test_one_product_s_sums_of_squares_scale_the_next_one_s_rows(device, plan, m):
    (a, first), second = operands(m, 328, 256), operands(1, 72, 328)[1]
    x, squares = results_of(a, first, epilogue="v2;y;mul 0 0;store 0;block_sums 1", plan=plan)
    exact = reference.gemm(a, first, out_dtype=F32)
    assert_same(squares, torch.stack([block.square().sum(-1) for block in exact.split(128, -1)], -1))
    (result,) = results_of(x, second, scale_a=squares, rms_epsilon=100.0, out_dtype=F32, plan=plan)
    expected = x.double() @ second.double() * (exact.double().square().mean(-1, keepdim=True) + 100).rsqrt()
    assert relative_error(result, expected) < 1e-6


@pytest.mark.exhaustive
@each("kind", ["nt", "plain_int4"])
@each("m", [1, 16, 100, 4096])
def test_a_decoder_layer_s_kernels_compile_cleanly(kind, m):
    with torch.device("meta"):
        norm = {"scale_a": meta(m, 32, dtype=F32), "rms_epsilon": 1e-6, "out_dtype": BF16, "arch": "sm_90"}
        qkv, gate_up = (joined(calls_of(kind, m, widths, 4096)) for widths in ([4096, 1024, 1024], [14336] * 2))
        (out,) = calls_of(kind, m, [4096], 4096)
    text = "v2;y;to_bf16 0;tensor 0;add 2 1;tensor 1;mul 3 4;mul 3 3;store 3;store 5;block_sums 6"
    sinks = {"epilogue": text, "epilogue_args": [meta(m, 4096), meta(4096)], "out_dtype": BF16, "arch": "sm_90"}
    for call in (qkv | norm, gate_up | norm | {"activation": "swiglu"}, out | sinks):
        assert_clean(torch_gemm.explain(**call))
