"""Epilogues with several results, and reductions along a row."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_structure
from torch.utils.flop_counter import FlopCounterMode

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    F64,
    I8,
    SPLIT_MODES,
    assert_clean,
    assert_same,
    each,
    explain,
    low_bit_inputs,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    whole,
)
from torch_gemm import Epilogue, gemm
from torch_gemm.epilogues.results import REDUCTIONS

# Between them they have each Epilogue of the kernels: from fragments, swapped and staged.
PLANS = [
    "sm90:tile=128x128,schedule=cooperative",
    "sm90:tile=128x128,schedule=pingpong",
    "sm90:tile=128x256",
    "sm90:tile=64x128,swap=1",
    "sm80:tile=64x128",
    "simt",
]


def exact_ones(y):
    return y.max(-1), y.sum(-1), y.argmin(-1), y.amin(-1, keepdim=True)


def before_a_norm(y, residual, weight):
    x = y + residual
    return x.square().sum(-1), x, x * weight


def log_partition(y):
    return y.logsumexp(-1)


def check(function, a, b, args=(), tolerance=0, **arguments):
    results = gemm(a, b, epilogue=function, epilogue_args=args, **arguments)
    y = reference.gemm(a, b, **arguments | {"out_dtype": F64})
    expected = function(y, *(each.double() for each in args))
    assert tree_structure(results) == tree_structure(expected)
    real = F64 if a.dtype == F64 else F32
    for result, wanted in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        is_pointwise = wanted.dim() == y.dim() and wanted.size(-1) != 1
        dtype = arguments.get("out_dtype", a.dtype) if is_pointwise else real
        wanted = wanted.to(dtype) if wanted.is_floating_point() else wanted
        torch.testing.assert_close(result, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        assert result.is_contiguous()


@each("name", REDUCTIONS)
@each("dtype", [BF16, F64])
def test_each_reduction(device, name, dtype):
    a, b = operands(70, 300, 40, dtype)
    tolerance = 0 if name not in ("mean", "logsumexp") else 1e-6 if dtype == BF16 else 1e-14
    check(lambda y: getattr(y, name)(-1), a, b, tolerance=tolerance)
    check(lambda y: (getattr(torch, name)(y, dim=-1, keepdim=True),), a, b, tolerance=tolerance)


def test_a_row_so_long_that_a_whole_cta_merges_it(device):
    a, b = operands(3, 70001, 8)
    exact = reference.gemm(a, b, out_dtype=F32)
    results = torch_gemm.gemm(a, b, epilogue=lambda y: (y.sum(-1), y.argmin(-1), y.amax(-1), y.logsumexp(-1)))
    expected = exact.sum(-1), exact.argmin(-1), exact.amax(-1), exact.logsumexp(-1)
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=0)


@needs_gpu
@each("plan", PLANS)
@each("size", [(1, 1, 8), (150, 128, 72), (130, 392, 40), (9, 4500, 16)])
def test_every_epilogue_of_the_kernels(plan, size):
    m, n, _ = size
    a, b = operands(*size)
    check(exact_ones, a, b, plan=plan)
    check(log_partition, a, b, tolerance=1e-6, plan=plan)
    if n > 1:
        check(before_a_norm, a, b, (whole(m, n), powers_of_two(n)), plan=plan)


@each("out_dtype", [BF16, F32, I8])
@each("n", [72, 75])
def test_several_pointwise_results_have_the_output_s_type(device, out_dtype, n):
    a, b = operands(150, n, 24)
    for plan in ("sm90:tile=128x128", "sm80", "thin") if device == "cuda" else (None,):
        check(lambda y: (y, y.relu(), -y, y), a, b, out_dtype=out_dtype, plan=plan)


@needs_gpu
@each("plan", ["sm90:tile=128x128", "sm90:tile=64x128,swap=1", "sm80:tile=64x128"])
@each("mode", SPLIT_MODES)
def test_every_split_mode(plan, mode):
    a, b = operands(70, 200, 400)
    options = {"plan": plan, "split_k": 3, "split_k_mode": mode}
    check(exact_ones, a, b, **options)
    check(before_a_norm, a, b, (whole(70, 200), powers_of_two(200)), **options)


@needs_gpu
def test_a_split_last_wave():
    a, b = operands(130, 300, 256)
    check(before_a_norm, a, b, (whole(130, 300), powers_of_two(300)), plan="sm90:tile=128x256,split_k=1,tail_split=2")


def test_low_bit_weights_scales_and_integers(device):
    check(exact_ones, **low_bit_inputs.layer(20, 264, 256))
    check(exact_ones, *operands(20, 264, 64, E4M3), scale_a=powers_of_two(20, 1), bias=whole(264), activation="relu")
    check(exact_ones, *operands(20, 264, 64, I8))


@each("halve", [lambda y: y.chunk(2, -1), lambda y: (y[..., ::2], y[..., 1::2])])
def test_halved_columns(device, halve):
    check(lambda y: exact_ones(torch.sub(*halve(y))), *operands(40, 600, 24))


def test_batches_and_vectors(device):
    check(exact_ones, *operands(5, 140, 16, batch=(2, 3)))
    check(exact_ones, whole(2, 1, 2, 1, 3, 16), whole(1, 2, 1, 2, 16, 140))
    check(exact_ones, whole(3, 1, 16), whole(16, 140))
    check(exact_ones, whole(16), whole(2, 16, 140))
    check(exact_ones, whole(16), whole(16, 140))


def test_empty_sizes(device):
    check(exact_ones, whole(0, 16), whole(16, 140))
    check(exact_ones, whole(3, 0), whole(0, 140), bias=whole(140))
    check(lambda y: (y.sum(-1), y.mean(-1), y.logsumexp(-1), y), whole(3, 16), whole(16, 0))


@each("plan", [PLANS[0], "sm80"])
def test_nan_wins_ties_go_to_the_lowest_index_and_infinities_stay(device, plan):
    values = torch.zeros(7, 5000)
    values[0] = -torch.inf
    values[1, [4999, 130, 131, 4226]] = torch.nan
    values[1, 2] = torch.inf
    values[2, [4100, 3, 9, 200]] = 5
    values[3, [300, 4000]] = torch.inf
    values[4, :4990] = -torch.inf
    values[5] = torch.inf
    values[6, 1::2] = -0.0
    a, b = torch.zeros(7, 16, dtype=BF16), torch.zeros(16, 5000, dtype=BF16)
    check(lambda y: (y.max(-1), y.min(-1), y.amax(-1), y.logsumexp(-1)), a, b, tolerance=1e-6, c=values, plan=plan)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(2, 300), st.lists(st.sampled_from([*REDUCTIONS, "neg"]), min_size=1, max_size=4))
def test_any_list_of_results(m, n, names):
    def function(y):
        return tuple(y.neg() if name == "neg" else getattr(y + i, name)(-1) for i, name in enumerate(names))

    check(function, *operands(m, n, 16, F32), tolerance=1e-6)


@needs_gpu
def test_equal_sums_give_equal_bits_in_every_kernel():
    a, b, c = *operands(140, 700, 16), torch.randn(140, 700)
    options = {"c": c, "epilogue": Epilogue(lambda y: (y.sum(-1), y.logsumexp(-1))), "batch_invariant": True}
    first, *others = (torch.stack(gemm(a, b, plan=plan, **options)) for plan in PLANS)
    for other in others:
        assert_same(other, first)
    assert_same(torch.stack(gemm(a[7:8], b, **options | {"c": c[7:8]})), first[:, 7:8])


@needs_gpu
@each("size", [(4096, 50257, 64), (256, 32768, 8192), (1 << 20, 16, 16)])
def test_without_a_pointwise_result_the_workspace_is_small(size):
    m, n, k = size
    a, b = whole(m, k), whole(n, k).t()
    torch.cuda.reset_peak_memory_stats()
    results = gemm(a, b, epilogue=exact_ones)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= m * n * 2 / 10
    assert_same(results[1], (a.double() @ b.double().sum(-1)).float())


def test_the_planner_writes_no_partial_sums_without_a_pointwise_result():
    for size, word in [((16, 256, 65536), "batched"), ((1500, 3000, 8192), "tail_split")]:
        assert word in str(explain(*size, epilogue=lambda y: (y, y.sum(-1))))
        assert word not in str(explain(*size, epilogue=log_partition))


@each(
    "case",
    [
        (lambda y: y - y.amax(-1, keepdim=True), {}, "uses a reduction's result"),
        (lambda y: y.sum(-1).sqrt(), {}, "uses a reduction's result"),
        (lambda y: torch.log(y.sum(-1)), {}, "uses a reduction's result"),
        (lambda y: 2 * y.max(-1).values, {}, "uses a reduction's result"),
        (lambda y: y.sum(0), {}, "other arguments than dim=-1"),
        (lambda y: y.sum(), {}, "other arguments than dim=-1"),
        (lambda y: y.sum(-1, dtype=BF16), {}, "other arguments than dim=-1"),
        (lambda y: (y,) * 5, {}, "returns 5 results"),
        (lambda y: (), {}, "returns 0 results"),
        (lambda y: (y, None), {}, "returns a NoneType"),
        (lambda y: (y, y[..., ::2]), {}, "expected values of one width"),
        (lambda y, x: x.sum(-1), {"epilogue_args": (torch.ones(4, 1),)}, "a value that is made from y"),
        (lambda y: (y, y), {"out": torch.ones(4, 8, dtype=BF16)}, "expected no out"),
        (log_partition, {"out_scale": torch.ones(1), "out_dtype": I8}, "expected no out_scale"),
        (lambda y: (y, -y), {"out_format": "int4"}, "expected no out_scale, out_zero, out_format"),
        (log_partition, {"b": torch.ones(16, dtype=BF16)}, "b is a vector"),
        (lambda y: y.argmax(-1), {"b": whole(16, 0)}, "N is 0"),
    ],
)
def test_what_cannot_be_done_is_named(case):
    function, arguments, message = case
    with pytest.raises(RuntimeError, match=f"tgemm: .*{message}"):
        gemm(**{"a": whole(4, 16), "b": whole(16, 8)} | arguments, epilogue=function)


def test_only_gemm_has_them():
    with pytest.raises(RuntimeError, match=r"only for torch_gemm\.gemm"):
        torch_gemm.gemm_quant(whole(4, 16), whole(16, 8), epilogue=log_partition)
    for epilogue in (lambda y: (y, y), "v2;y;sum 0"):
        with pytest.raises(RuntimeError, match=r"only (for )?torch_gemm\.gemm"):
            torch_gemm.reduce(torch.ones(2, 4, 8), epilogue=epilogue)
    with pytest.raises((RuntimeError, ValueError), match="a tuple or a reduction"):
        torch_gemm.nn.Linear.from_float(torch.nn.Linear(16, 8), activation=log_partition)


def test_version_2_of_the_text_keeps_its_meaning(device):
    a, b = operands(4, 8, 16)
    y = a.float() @ b.float()
    results = torch.ops.tgemm._gemm_results(a, b, epilogue="v2;y;neg 0;store 1;min 0;argmax 0;sum 1")
    wanted = [-y.to(BF16), *y.min(-1, True), y.argmax(-1, True), -y.sum(-1, True)]
    for result, expected in zip(results, wanted, strict=True):
        assert_same(result, expected)


@each(
    "case",
    [
        ("v2;y", "has no sink"),
        ("v1;y;sum 0", "a known operation"),
        ("v2;y;quantize 0", "a known operation"),
        ("v2;y;sum 1", "an earlier statement"),
        ("v2;y;sum 0 0", "fewer operands"),
        ("v2;y;sum 0;store 0", "stores before reductions"),
        ("v2;y;store 0;neg 0", "only sinks"),
        ("v2;y" + ";sum 0" * 5, "at most 4 sinks"),
    ],
)
def test_bad_text_is_refused(case):
    text, message = case
    with pytest.raises(RuntimeError, match=message):
        torch.ops.tgemm._gemm_results(meta(4, 16), meta(16, 8), epilogue=text)


class Head(torch.nn.Module):
    def forward(self, a, b):
        best, total, y = gemm(a, b, epilogue=lambda y: (y.max(-1), y.sum(-1), y), out_dtype=F32)
        return best.values, best.indices, total + gemm(a, b, epilogue=log_partition), y


@each(
    "way", ["aot_eager", "export", *(pytest.param(way, marks=pytest.mark.exhaustive) for way in ("inductor", "aoti"))]
)
def test_compiled_and_exported(way, tmp_path):
    a, b = whole(5, 16), whole(16, 140)
    torch.compiler.reset()
    if way in ("export", "aoti"):
        program = torch.export.export(Head(), (a, b), dynamic_shapes=({0: torch.export.Dim.DYNAMIC}, None))
        path = str(tmp_path / "head.pt2")
        if way == "aoti":
            run = torch._inductor.aoti_load_package(
                torch._inductor.aoti_compile_and_package(program, package_path=path)
            )
        else:
            torch.export.save(program, path)
            run = torch.export.load(path).module()
    else:
        run = torch.compile(Head(), backend=way, fullgraph=True, dynamic=True)
    for rows in (a, whole(9, 16)):
        for result, expected in zip(run(rows, b), Head()(rows, b), strict=True):
            assert_same(result, expected)


def test_autograd_autocast_and_the_flop_counter_see_a_product():
    a, b = torch.randn(4, 16, requires_grad=True), torch.randn(16, 8)
    with torch.autocast("cpu", BF16), FlopCounterMode(display=False) as counter:
        y, total, index = gemm(a, b, epilogue=lambda y: (y, y.sum(-1), y.argmax(-1)))
    assert (y.dtype, total.dtype, index.dtype) == (BF16, F32, torch.int64)
    assert counter.get_total_flops() == 2 * 4 * 16 * 8
    with pytest.raises(RuntimeError, match="has no backward"):
        total.sum().backward()


@pytest.mark.exhaustive
@each("plan", [*PLANS, None])
@each("function", [exact_ones, log_partition, before_a_norm])
def test_each_epilogue_compiles_cleanly(plan, function):
    args = (meta(4096, 4096), meta(4096)) if function is before_a_norm else ()
    assert_clean(explain(4096, 4096, 1024, plan=plan, split_k=1, epilogue=function, epilogue_args=args))


@pytest.mark.exhaustive
@each("dtype", [BF16, E4M3, I8])
@each(
    "function",
    [
        lambda y: (y, torch.nn.functional.gelu(y)),
        lambda y: (y, y.relu(), y.sigmoid(), y.sum(-1)),
        lambda y: (y, y.exp(), y.tanh(), -y),
        lambda y: (y, y.exp(), y.logsumexp(-1), y.argmax(-1)),
    ],
)
def test_several_stores_compile_cleanly(dtype, function):
    assert_clean(explain(4096, 4096, 4096, dtype, epilogue=function, out_dtype=BF16))


@each("dtype", [BF16, E4M3])
def test_the_most_demanding_call_has_a_plan(dtype):
    def demanding(y):
        return (y.sin() * y.exp()).logsumexp(-1), y.tanh().logsumexp(-1), y.max(-1), y

    with torch.device("meta"):
        call = low_bit_inputs.gptq(64, 512, 256, dtype) | ({"scale_a": torch.ones(64, 2)} if dtype == E4M3 else {})
    assert torch_gemm.explain(**call, activation="swiglu", epilogue=demanding, arch="sm_90").tile[1] == 256
