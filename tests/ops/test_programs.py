"""A caller's own epilogue: what it computes, wherever the kernels finish a tile."""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    SPLIT_MODES,
    assert_clean,
    assert_same,
    check_out,
    each,
    explain,
    kernels_of,
    low_bit_inputs,
    meta,
    needs_gpu,
    operands,
    powers_of_two,
    reference,
    surrounded,
    whole,
)
from torch_gemm import gemm


def through(function, y, *args):
    """The function of the `[M, N]` values `y`, which `reduce` hands on as they are."""
    return torch_gemm.reduce(y[None], epilogue=function, epilogue_args=args)


def assert_agrees(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def in_place(y):
    z = y * 2
    z += 1
    z.clamp_(min=-3)
    return F.relu(z, inplace=True) - z


# In groups, as each is a kernel to compile.
FUNCTIONS = {
    "arithmetic": [
        lambda y: (2 - y) / 3 + 1 / y - (-y) * abs(y),
        lambda y: torch.add(y, y.sub(1, alpha=3), alpha=2),
        in_place,
    ],
    "powers": [
        lambda y: y**2,
        lambda y: y.pow(-3),
        lambda y: y**0.5,
        lambda y: y**-0.5,
        lambda y: y**1.5,
        lambda y: 2**y,
        lambda y: y**0,
    ],
    "special": [
        torch.exp,
        torch.log,
        torch.sqrt,
        torch.rsqrt,
        torch.tanh,
        torch.sigmoid,
        torch.erf,
        torch.expm1,
        torch.log1p,
    ],
    "angles": [torch.sin, torch.cos, torch.round, partial(torch.round, decimals=1), torch.reciprocal],
    "choices": [
        lambda y: torch.where((y > 0) & ~(y >= 2) | (y == -1), y, -7.0),
        lambda y: y.where(y != 0, 3) * (y <= 1),
        lambda y: y.masked_fill(y < 0, 4),
        lambda y: torch.minimum(y, y * y).maximum(torch.zeros_like(y)),
        lambda y: y.clamp(-1, 2),
    ],
    "relus": [F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, partial(F.celu, alpha=2), F.rrelu, torch.nn.PReLU],
    "smooth": [F.silu, partial(F.gelu, approximate="tanh"), F.softplus, F.mish, F.logsigmoid, F.softsign, F.tanhshrink],
    "hard": [
        F.hardtanh,
        F.hardsigmoid,
        F.hardswish,
        F.hardshrink,
        F.softshrink,
        partial(F.threshold, threshold=1, value=5),
    ],
}


@each("dtype", [F32, F64])
@each("group", FUNCTIONS)
def test_every_operation_agrees_with_float64(device, group, dtype):
    y = torch.cat([torch.linspace(-20, 20, 401), torch.tensor([0, 1, -1, 2, 0.5, 1e-20, 80, torch.nan])]).to(dtype)
    y = y[None] + (0.013 if group == "angles" else 0)
    functions = [f().to(dtype) if isinstance(f, type) else f for f in FUNCTIONS[group]]

    def chosen(y, row):
        result = y
        for index, function in enumerate(functions):
            result = torch.where(row == index, function(y), result)
        return result

    rows = torch.arange(len(functions))[:, None]
    wide = y.double().cpu()
    with torch.no_grad():
        # On CUDA, PyTorch's hardsigmoid has a float32 constant.
        expected = torch.cat(
            [copy.deepcopy(f).to("cpu", F64)(wide) if isinstance(f, torch.nn.Module) else f(wide) for f in functions]
        )
        result = through(chosen, y.expand(len(functions), -1), rows)
    assert_agrees(result, expected.to(device, dtype), 1e-5 if dtype == F32 else 1e-12)


def test_large_angles_keep_their_accuracy(device):
    y = torch.tensor([[1e4, -3.3e6, 7e11, 1e20, torch.inf]])
    assert_agrees(through(lambda y: y.sin() + 2 * y.cos(), y), y.double().sin() + 2 * y.double().cos())


@each("dtype", [BF16, F16, E4M3, E5M2])
def test_a_cast_in_the_middle_rounds(device, dtype):
    y = torch.randn(4, 64) * 20
    assert_same(through(lambda y: y.to(dtype).float() - y, y), y.to(dtype).float() - y)


def test_arithmetic_on_16_bits_rounds_each_step_as_pytorch_does(device):
    def function(y, t):
        return (y.bfloat16() * 3 + t.bfloat16()).float() + y.half() * y.bfloat16()

    y, t = torch.randn(2, 4, 64)
    assert_same(through(function, y, t), function(y, t))


UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    torch.abs,
    F.silu,
    F.gelu,
    F.relu,
    F.softplus,
    lambda x: (-x.abs()).exp(),
]
BINARY = [torch.add, torch.sub, torch.minimum, torch.maximum, lambda a, b: a * b.tanh(), lambda a, b: a / (b * b + 1)]


def random_program(seed, m, n):
    """Each step is smooth and bounded in slope, so float32's error stays small."""
    draw = random.Random(seed)
    halve = draw.choice([None, None, lambda y: y.chunk(2, -1), lambda y: (y[..., 1::2], y[..., ::2])])
    width = n // 2 if halve else n
    shapes = [draw.choice([(), (m, 1), (width,), (m, width)]) for _ in range(draw.randint(0, 7))]
    dtypes = [draw.choice([F32, BF16, F16]) for _ in shapes]
    steps = [(draw.choice(UNARY + BINARY), draw.random(), draw.random()) for _ in range(draw.randint(3, 30))]

    def function(y, wide, *others):
        values = [*others, *(halve(y * wide) if halve else [y * wide])]
        for step, first, second in steps:
            a, b = values[int(first * len(values))], values[-1]
            values.append(step(a, b) * (second + 0.25) if step in BINARY else step(b) + a * (second - 0.5))
        return values[-1]

    return function, [
        partial(torch.randn, shape, dtype=dtype) for shape, dtype in zip([(n,), *shapes], [F32, *dtypes], strict=True)
    ]


@each("seed", range(24))
def test_random_programs_agree_with_float64(device, seed):
    m, n = random.Random(seed).choice([(3, 70), (150, 256), (700, 1040)])
    function, makers = random_program(seed, m, n)
    a, b = operands(m, n, 72)
    arguments = {"alpha": 0.125, "epilogue": function, "epilogue_args": [make() for make in makers], "out_dtype": F32}
    assert_agrees(gemm(a, b, **arguments), reference.gemm(a, b, **arguments), 2e-4)


@pytest.mark.exhaustive
@each("seed", range(24))
def test_random_programs_get_a_tile_on_which_they_do_not_spill(seed):
    with torch.device("meta"):
        function, makers = random_program(seed, 4096, 4096)
        assert_clean(explain(4096, 4096, 4096, epilogue=function, epilogue_args=[make() for make in makers]))


@pytest.mark.exhaustive
@each("function", [torch.sin, torch.cos, torch.log1p, F.mish, lambda y: y**1.7])
def test_the_longest_single_operations_do_not_spill(function):
    assert_clean(explain(4096, 4096, 4096, epilogue=function))


def test_a_long_program_steps_down_a_tile_and_is_modelled_as_slower():
    def crowded(y):
        terms = [(y * (i + 2)).tanh() for i in range(40)]
        total = y
        for first, second in zip(terms, reversed(terms), strict=True):
            total = total * first + second
        return total

    hint = "sm90:tile=192x192"
    assert explain(4096, 4096, 4096, plan=hint, epilogue=lambda y: y * y).tile[:2] == (192, 192)
    assert explain(4096, 4096, 4096, plan=hint, epilogue=crowded).tile[:2] != (192, 192)
    texts = [torch_gemm.epilogues.tracing.epilogue_arguments(f, (), BF16) for f in (lambda y: y * y, crowded)]
    a, b = meta(4096, 512), meta(4096, 512).t()
    short, long = (min(torch.ops.tgemm._candidates(a, b, arch="sm_90", **text)[2]) for text in texts)
    assert long > 2 * short


def with_every_kind(y, number, scalar, row, column, tile, mask):
    return torch.where(mask, y * row + column * number, tile - scalar)


def in_chunks(y, wide, tile, narrow):
    gate, up = (y + wide + tile).chunk(2, -1)
    return gate.clamp(-4, 4) * up + narrow


def alternating(y, wide, tile, narrow):
    y = y + wide + tile
    return y[..., ::2].clamp(-4, 4) * y[..., 1::2] + narrow


def programs(m, n):
    every_kind = (
        3,
        whole(dtype=F16),
        powers_of_two(m, 1),
        whole(2 * n, dtype=I8)[::2],
        surrounded(whole(m, n))[0],
        whole(n, m).t() > 0,
    )
    halved = whole(n), whole(m, n, dtype=F32), whole(m, n // 2, dtype=I32)
    cases = [(with_every_kind, every_kind), (in_chunks, halved), (alternating, halved)]
    return [{"epilogue": function, "epilogue_args": args, "out_dtype": F32} for function, args in cases]


@each("layout", ["nt", "nn"])
@each("shape", [(1, 2), (5, 18), (200, 272)])
def test_every_kind_of_argument_and_both_halvings(device, shape, layout):
    m, n = shape
    for program in programs(m, n):
        check_out(*operands(m, n, 80, layout=layout), bias=whole(n), c=whole(m, n), **program)


@needs_gpu
@each(
    "case",
    [
        *[("simt", F64), ("dp4a", I8), ("wmma", F16), ("sm70", F16)],
        *[("sm75", F16), ("sm80", BF16), ("sm90:tile=128x256", E4M3), ("sm90:tile=128x128,schedule=pingpong", BF16)],
        *[("sm90:tile=128x128,swap=1", BF16), ("sm90:tile=128x128,cluster=2x1,tail_split=2", I8)],
    ],
)
def test_every_family(case):
    plan, dtype = case
    for program in programs(150, 528):
        check_out(*operands(150, 528, 320, dtype), plan=plan, **program)


@needs_gpu
@each("mode", SPLIT_MODES)
@each("family", ["sm90", "sm80"])
def test_every_split_mode(family, mode):
    for program in programs(70, 200):
        check_out(*operands(70, 200, 512), plan=family, split_k=3, split_k_mode=mode, **program)


@each("rows", [5, 300])
@each("weight", [("int4", 128), ("fp4", 32), (E4M3, 0)])
def test_low_bit_weights(device, weight, rows):
    kind, group = weight
    arguments = {"a": whole(rows, 256, limit=1), **low_bit_inputs.weight(kind, 288, 256, group)}
    for program in programs(rows, 288)[::2]:
        check_out(**arguments, **program)
    check_out(**arguments, epilogue=lambda y: y[..., ::2] - y[..., 1::2])


@each("n", [272, 512])
def test_block_scales_follow_alternating_columns(device, n):
    scales = {"scale_a": powers_of_two(140, 3), "scale_b": powers_of_two(3, -(-n // 128)), "scale_block": 128}
    check_out(*operands(140, n, 300, E4M3), **scales, **programs(140, n)[2])


@each("index", range(3))
def test_gemm_quant_quantises_the_program_s_result(device, index):
    a, b = operands(70, 600, 64)
    program = programs(70, 600)[index] | {"out_dtype": E4M3}
    for ours, expected in zip(
        torch_gemm.gemm_quant(a, b, **program), reference.gemm_quant(a, b, **program), strict=True
    ):
        assert_same(ours, expected)


def test_it_runs_after_the_activation_and_before_out_scale(device):
    a, b = operands(20, 48, 32)
    program = {"epilogue": lambda y, t: y - t, "epilogue_args": (whole(48),)}
    check_out(
        a,
        b,
        activation="relu",
        out_scale=powers_of_two(48),
        out_zero=torch.tensor(3, dtype=I32),
        out_dtype=I8,
        **program,
    )
    gates = {"activation": "swiglu", "bias": torch.cat([torch.full((24,), 512.0), torch.zeros(24)])}
    check_out(a, b, **gates, epilogue=lambda y, t: y - t, epilogue_args=(whole(20, 24),), out_dtype=F32)


def test_batches_and_vectors(device):
    def function(y, gate, x):
        return x + gate * y

    b = whole(32, 24)
    for a, gate, x in [
        (whole(3, 7, 32), whole(3, 1, 24), whole(3, 7, 24)),
        (whole(5, 1, 32), whole(24), whole(5, 1, 24)),
        (whole(2, 3, 4, 32), whole(3, 1, 1), whole(2, 1, 4, 24)),
        (whole(32), whole(24), whole(1)),
    ]:
        assert_same(
            gemm(a, b, epilogue=function, epilogue_args=(gate, x)), function(a.float() @ b.float(), gate, x).to(BF16)
        )
    a, x = whole(3, 7, 32), whole(3, 7)
    assert_same(gemm(a, b[:, 0], epilogue=torch.add, epilogue_args=(x,)), (a @ b[:, 0]) + x)


def test_a_result_that_is_an_argument_or_y_itself(device):
    a, b = operands(6, 16, 16)
    assert_same(gemm(a, b, epilogue=lambda y: y), gemm(a, b))
    assert_same(gemm(a, b, epilogue=lambda y, t: t, epilogue_args=(b[0],)), b[0].expand(6, 16))
    assert_same(gemm(a, b, epilogue=lambda y: y[..., 1::2]), gemm(a, b)[:, 1::2])


def test_no_k_leaves_the_program_its_bias(device):
    check_out(whole(5, 0), whole(0, 12), bias=whole(12), **programs(5, 12)[2])


def test_out_may_not_overlap_an_argument(device):
    a, b = operands(16, 16, 16)
    out = whole(16, 16)
    with pytest.raises(RuntimeError, match="out overlaps a tensor of the epilogue"):
        gemm(a, b, out=out, epilogue=torch.add, epilogue_args=(out.t(),))


@needs_gpu
def test_a_program_is_one_kernel_and_new_values_and_sizes_compile_nothing():
    def call(m, factor):
        a, b = operands(m, 256, 128)
        x = whole(m, 256)
        return lambda: gemm(
            a,
            b,
            epilogue=lambda y, x, s: x + s * y.relu() * factor,
            epilogue_args=(x, factor),
            plan="sm90:tile=64x64",
            split_k=1,
        )

    assert len(kernels_of(call(100, 2.0))) == 1
    before = torch_gemm.cache_info()
    call(333, 0.37)()
    assert torch_gemm.cache_info() == before


@needs_gpu
def test_a_graph_reads_its_tensors_anew():
    a, b = operands(40, 64, 64)
    x, graph = whole(40, 64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = gemm(a, b, epilogue=lambda y: y - x)
    x.add_(1)
    graph.replay()
    assert_same(result, (a.float() @ b.float() - x).to(BF16))


@each("precision", [None, "fp8", "int4_weight"])
@each("function", [lambda y: y.relu().square(), F.glu, lambda y: y[..., ::2] * y[..., 1::2]])
def test_a_layer_takes_a_function_as_its_activation(device, precision, function):
    floats, x = torch.nn.Linear(128, 64, dtype=BF16), torch.randn(5, 128, dtype=BF16)
    plain, layer = (torch_gemm.nn.Linear.from_float(floats, precision, activation=each) for each in (None, function))
    assert layer.out_features == function(plain(x)).size(1)
    torch.testing.assert_close(layer(x), function(plain(x)), rtol=2e-2, atol=1e-2)
