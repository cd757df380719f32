"""grouped_gemm, bit for bit, on groups of every size and on each tile."""

import pytest
import torch

import torch_gemm
from tests.support import (
    BF16,
    F16,
    F32,
    I32,
    assert_clean,
    assert_same,
    each,
    has_tile,
    kernels_of,
    meta,
    needs_gpu,
    powers_of_two,
    reference,
    tf32,
    whole,
)
from tests.support.grouped_inputs import FORMS, HOPPER_TILES, SIZES, arguments_of, call_of, ends
from torch_gemm import grouped_gemm


def check(**arguments):
    # The result may get this memory, in which a row that nobody writes shows.
    torch.full((4 << 20,), torch.nan)
    result = grouped_gemm(**arguments)
    assert result.is_contiguous()
    assert_same(result, reference.grouped_gemm(**arguments))


def gated(y):
    gate, up = y.chunk(2, -1)
    return gate.clamp(-2, 2) * up


def alternating(y):
    return y[..., ::2].clamp(-2, 2) - y[..., 1::2]


@each("gathers", [False, True])
@each("form", FORMS)
def test_every_kind_of_operand(device, form, gathers):
    check(**call_of(form, gathers=gathers), bias=whole(len(SIZES), 272, dtype=F32))


@needs_gpu
@each("hint", HOPPER_TILES)
@each("form", ["bf16", "fp8_block", "int4"])
def test_every_hopper_tile(form, hint):
    for gathers, options in ((False, {}), (True, {"epilogue": gated, "bias": whole(len(SIZES), 1, 544)})):
        arguments = call_of(form, n=544, gathers=gathers) | options
        if str(torch_gemm.explain(**arguments, plan=hint)).startswith(hint):
            check(**arguments, plan=hint)


@each("form", ["bf16", "fp8_block", "int4"])
def test_long_groups_whose_tiles_are_claimed(device, form):
    check(**call_of(form, [700, 0, 1500, 90], n=1040, k=1024, gathers=True, spare=300))


@each("form", ["bf16", "fp8_block", "int4"])
def test_each_tile_of_the_menu_serves_some_operands(form):
    with torch.device("meta"):
        arguments = call_of(form)
    fitting = [
        hint for hint in HOPPER_TILES if has_tile(torch_gemm.explain(**arguments, plan=hint, arch="sm_90"), hint)
    ]
    assert len(fitting) >= (len(HOPPER_TILES) - 1 if form == "bf16" else 6)


@needs_gpu
@each(
    "case",
    [
        *[("sm80", form) for form in ("bf16", "f16_nn", "fp8_block", "int8", "int4", "mxfp4", "int4_fp8")],
        *[("sm75", form) for form in ("f16_nn", "fp8_block", "int4_zeros")],
        *[("sm70", "f16_nn"), ("wmma", "f16_nn"), ("dp4a", "int8_block"), ("simt", "bf16"), ("simt", "nvfp4")],
    ],
)
def test_the_families_of_older_gpus(case):
    family, form = case
    check(**call_of(form), plan=f"{family}:tile=64x64")
    check(**call_of(form, gathers=True), plan=f"{family}:tile=16x64", epilogue=alternating, out_dtype=F32)


@needs_gpu
def test_tf32_rounds_gathered_rows_as_others():
    a, b, offsets = torch.randn(70, 256), torch.randn(2, 64, 256).mT, ends([30, 40])
    with tf32():
        results = [grouped_gemm(a, b, offsets, a_rows) for a_rows in (None, torch.arange(70))]
    torch.testing.assert_close(*results, rtol=0, atol=1e-3)


@each("sizes", [[0, 0, 0], [1], [0, 0, 300, 0], [1] * 1000, [0] * 1023 + [5], [0, 3] * 1100])
def test_few_rows_and_many_groups(device, sizes):
    check(**call_of("bf16", sizes, n=40, k=72))


@each("shape", [(1, 8), (17, 51), (300, 1), (64, 0)])
@each("gathers", [False, True])
def test_odd_sizes(device, shape, gathers):
    n, k = shape
    rows = {"a_rows": torch.randint(90, (180,))[::2]} if gathers else {}
    a, b = whole(k, 90).t(), whole(3, k, n)
    check(a=a, b=b, offsets=ends([20, 0, 65]), bias=whole(3, n), activation="relu", **rows)


def test_no_rows_no_groups_and_nothing_to_gather(device):
    a, b = whole(5, 32), whole(2, 32, 16)
    assert grouped_gemm(a[:0], b, ends([0, 0])).shape == (0, 16)
    assert_same(grouped_gemm(a, b[:0], ends([])), torch.zeros(5, 16, dtype=BF16))
    bias = whole(2, 16)
    assert_same(grouped_gemm(a[:0], b, ends([1, 1]), torch.zeros(2, dtype=I32), bias), bias)


@each("offsets", [[-5, 10, 3, 40], [2**31 - 1, 5, 6, 7], [30, -(2**31), 20, 1000]])
def test_each_end_is_clamped(device, offsets):
    check(a=whole(50, 64), b=whole(4, 64, 32), offsets=torch.tensor(offsets, dtype=I32).repeat_interleave(2)[::2])


def test_a_row_outside_a_is_zeros(device):
    a_rows = torch.tensor([0, -1, 2**32, 2**32 + 1, -(2**32), 3, 4])
    arguments = arguments_of("fp8_row", 1, 4, 32, 64)
    arguments["scale_a"][1:3] = torch.nan
    check(**arguments, offsets=ends([7]), a_rows=a_rows, bias=whole(1, 32))


@each("form", ["bf16", "fp8_block"])
@each("sizes", [[3, 2, 5], [70, 3, 130]])
def test_a_neighbour_of_nan_stays_out(device, form, sizes):
    arguments = call_of(form, sizes)
    arguments["b"][1] = arguments["a"][sizes[0] : sum(sizes[:2])] = torch.nan
    result = grouped_gemm(**arguments)
    assert result.isnan().any(1).nonzero().flatten().tolist() == list(range(sizes[0], sum(sizes[:2])))
    check(**arguments)


@each("activation", reference.GATES)
def test_gated_activations(device, activation):
    a, b, bias = torch.randn(150, 96, dtype=F16), torch.randn(3, 96, 80, dtype=F16) / 8, torch.randn(3, 80)
    arguments = {"a": a, "b": b, "offsets": ends([50, 1, 99]), "bias": bias, "activation": activation, "out_dtype": F32}
    torch.testing.assert_close(grouped_gemm(**arguments), reference.grouped_gemm(**arguments), rtol=1e-4, atol=1e-4)


def test_an_epilogue_s_tensors_go_by_the_result_s_rows(device):
    arguments = call_of("bf16", [40, 0, 100], gathers=True, spare=0)
    residual, gate = whole(140, 272), powers_of_two(140, 1)
    result = grouped_gemm(
        **arguments, epilogue=lambda y, x, g: x + g * y, epilogue_args=(residual, gate), out_dtype=F32
    )
    assert_same(result, residual + gate * reference.grouped_gemm(**arguments, out_dtype=F32))


@needs_gpu
def test_one_graph_follows_a_routing_that_the_kernel_before_writes():
    arguments = call_of("bf16", [100] * 8, gathers=True, spare=0)
    sizes, rows = torch.zeros(8, dtype=I32), arguments["a_rows"].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Our own kernels let the next one start early.
        offsets = torch_gemm.reduce(sizes.cumsum(0, dtype=I32)[None, None])[0]
        result = grouped_gemm(**arguments | {"offsets": offsets, "a_rows": rows})
    for _ in range(20):
        sizes.random_(0, 150)
        rows.random_(0, 50)
        graph.replay()
        assert_same(result, reference.grouped_gemm(**arguments | {"offsets": ends(sizes.tolist()), "a_rows": rows}))


@needs_gpu
@each("form", ["bf16", "fp8_block", "int4"])
def test_gathering_takes_no_kernel_of_its_own(form):
    arguments = call_of(form, [5, 0, 9], k=512, gathers=True)
    assert len(kernels_of(lambda: grouped_gemm(**arguments))) == 1


@needs_gpu
@each("form", ["bf16", "fp8_block", "int4"])
def test_batch_invariant_rows_have_the_same_bits_in_any_group(form):
    arguments = arguments_of(form, 4, 6000, 512, 1024) | {"batch_invariant": True, "out_dtype": F32}
    arguments["a"] = torch.randn(6000, 1024).to(arguments["a"].dtype)
    whole_call = grouped_gemm(**arguments, offsets=ends([0, 6000, 0, 0]))
    for rows in (1, 30, 200, 1000):
        assert_same(
            grouped_gemm(**arguments, offsets=ends([0, rows, 0, 0]), a_rows=torch.arange(rows)), whole_call[:rows]
        )


def test_one_compiled_graph_serves_every_routing_and_size(device):
    graphs = []
    compiled = torch.compile(
        grouped_gemm, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    b = whole(3, 32, 16)
    for sizes in ([5, 0, 9], [0, 40, 1], [100, 7, 0]):
        arguments = {"a": whole(sum(sizes), 32), "b": b, "offsets": ends(sizes)}
        assert_same(compiled(**arguments), reference.grouped_gemm(**arguments))
    assert len(graphs) == 1


def test_opcheck(device):
    arguments = call_of("int4", [3, 9], gathers=True)
    tensors = [arguments.pop(name) for name in ("a", "b", "offsets", "a_rows")]
    torch.library.opcheck(torch.ops.tgemm.grouped_gemm.default, tensors, arguments)


@each("where", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@each(
    "case",
    [
        (lambda: {"a": whole(2, 6, 32)}, r"expected \[T, K\] and \[G, K, N\]"),
        (lambda: {"b": whole(32, 16)}, r"expected \[T, K\] and \[G, K, N\]"),
        (lambda: {"b": whole(3, 31, 16)}, "with the same K"),
        (lambda: {"offsets": torch.zeros(3, dtype=torch.int64)}, "offsets is int64, expected int32"),
        (lambda: {"offsets": torch.zeros(4, dtype=I32)}, r"offsets has shape \[4\], expected \[3\]"),
        (lambda: {"a_rows": torch.zeros(4)}, "a_rows is float32, expected int32 or int64"),
        (lambda: {"a_rows": torch.zeros(4, 1, dtype=I32)}, "a_rows has shape .* expected a vector"),
        (lambda: {"bias": torch.zeros(16)}, r"bias has shape \[16\], expected \[3, ...\]"),
        (lambda: {"scale_a": torch.ones(4), "a_rows": torch.zeros(4, dtype=I32)}, r"scale_a has shape \[4\]"),
        (lambda: {"plan": "dp4a"}, "plan names the family dp4a"),
    ],
)
def test_refusals(where, case):
    change, message = case
    with torch.device(where), pytest.raises(RuntimeError, match=message):
        grouped_gemm(**{"a": whole(6, 32), "b": whole(3, 32, 16), "offsets": torch.zeros(3, dtype=I32)} | change())


def assert_compiles(form, gathers, **options):
    with torch.device("meta"):
        arguments = call_of(form, [64] * 8, n=1024, k=1024, gathers=gathers)
    assert_clean(torch_gemm.explain(**arguments, **{"arch": "sm_90"} | options))


def test_a_gathering_kernel_compiles_cleanly():
    assert_compiles("bf16", True, activation="swiglu", bias=meta(8, 1024))


@pytest.mark.exhaustive
@each("hint", HOPPER_TILES)
@each("form", ["bf16", "fp8_block", "int4"])
def test_every_hopper_tile_compiles_cleanly(form, hint):
    assert_compiles(form, True, plan=hint, activation="swiglu", block_quantized=form == "fp8_block")


@pytest.mark.exhaustive
@each("arch", ["sm_75", "sm_80", "sm_89", "sm_120"])
@each("form", ["f16_nn", "fp8_block", "int4_zeros"])
def test_older_and_newer_gpus_compile_cleanly(form, arch):
    assert_compiles(form, True, arch=arch, epilogue=alternating)
