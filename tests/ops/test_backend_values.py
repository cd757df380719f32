"""The back end against plain Inductor, on graphs with zeros, ties, infinities, tiny constants and mixed types."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import lowering

import torch_gemm
from tests.ops.test_backend import ANYWHERE, operations, routed
from tests.support import BF16, E4M3, E5M2, F16, F32, F64, I8, assert_same, each, whole
from torch_gemm.compile import GemmPass

CONSTANTS = [0, 1, -1, 2, 0.5, 0.1, 3, 256, 1e-8, 1e-30, 3e4]
# Each takes the value so far, another tensor and a constant.
SMOOTH = {
    "add": lambda y, t, c: y + c,
    "mul": lambda y, t, c: y * c,
    "div": lambda y, t, c: y / c,
    "plus": lambda y, t, c: y + t,
    "times": lambda y, t, c: y * t,
    "over": lambda y, t, c: t / (F.gelu(y.abs()) + abs(c)),
    "relu": lambda y, t, c: y.relu(),
    "silu": lambda y, t, c: F.silu(y),
    "tanh": lambda y, t, c: y.tanh(),
    "leaky": lambda y, t, c: F.leaky_relu(y, 0.25),
    "clamp": lambda y, t, c: y.clamp(max=c),
    "widen": lambda y, t, c: y.float(),
    "narrow": lambda y, t, c: y.bfloat16(),
}
STEPS = {
    "above": lambda y, t, c: torch.where(y > c, y, t),
    "tie": lambda y, t, c: torch.where(y == t, 5, y),
    "tie with a product": lambda y, t, c: torch.where(y >= t * 0.1, 5, y),
    "infinite": lambda y, t, c: y.masked_fill(y.isinf(), 7),
    "nan": lambda y, t, c: y.nan_to_num(1, 2, 3),
    "round": lambda y, t, c: y.round(),
    "floor": lambda y, t, c: y.floor(),
    "e5m2": lambda y, t, c: y.to(E5M2).to(y.dtype),
}
GRAPHS = 24


def draw_graph(draw):
    """Its description, its function and its inputs. Sums are exact in float32, but round or overflow in 16 bits."""
    dtype, has_bias = draw.choice([BF16, BF16, F16, F16, F32]), draw.random() < 0.3
    names = [draw.choice(list(STEPS if draw.random() < 0.3 else SMOOTH)) for _ in range(draw.randint(1, 4))]
    steps = [((SMOOTH | STEPS)[name], draw.choice(CONSTANTS)) for name in names]

    def function(a, b, t):
        y = torch.addmm(t[0], a, b) if has_bias else a @ b
        for step, constant in steps:
            y = step(y, t, constant)
        return y

    a = whole(16, 32, dtype=F32) * torch.tensor([0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 33, 33, 33, 127, 4096, 8192])[:, None]
    a[1, 0] = torch.inf
    inputs = a.to(dtype), whole(32, 16, dtype=dtype), whole(16, 16, dtype=dtype, limit=4)
    return (dtype, has_bias, names, [constant for _, constant in steps]), function, inputs


def agrees(result, expected, dtype):
    """To two roundings of the narrowest type. NaN and infinities are in the same places."""
    return torch.isclose(result.double(), expected.double(), 2 * torch.finfo(dtype).eps + 1e-5, 1e-6, equal_nan=True)


def compiled(function, ours):
    torch.compiler.reset()
    options = {"post_grad_custom_pre_pass": GemmPass(devices=ANYWHERE)} if ours else {}
    return torch.compile(function, backend="tgemm" if ours else "inductor", options=options, dynamic=False)


@pytest.fixture
def constants_as_on_cuda(monkeypatch):
    """PyTorch 2.16's Inductor rounds a number that it adds to 16 bits on the CPU. The back end follows CUDA's code."""
    promote = lowering.promote_constants

    def without_rounding(*args, round_scalars_to_tensor_dtype=False, **kwargs):
        return promote(*args, **kwargs)

    monkeypatch.setattr(lowering, "promote_constants", without_rounding)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("constants_as_on_cuda")
@each("seed", range(4))
def test_random_graphs_give_inductor_s_values(device, seed, caplog):
    """Inductor drops the roundings that a graph spells out. Those may take effect, as they do in eager mode."""
    draw = random.Random(seed)
    graphs = [draw_graph(draw) for _ in range(GRAPHS)]

    def run_all(inputs):
        return [function(*each) for (_, function, _), each in zip(graphs, inputs, strict=True)]

    inputs = [each for _, _, each in graphs]
    with caplog.at_level(logging.INFO, "torch_gemm.compile"), torch._inductor.config.patch(fx_graph_cache=False):
        results = [run(inputs) for run in (compiled(run_all, True), compiled(run_all, False), run_all)]
    assert caplog.text.count("with its tail") >= GRAPHS // 3
    for (description, _, _), ours, inductor, eager in zip(graphs, *results, strict=True):
        dtype, _, names, _ = description
        narrowest = BF16 if "narrow" in names else dtype
        right = agrees(ours, inductor, narrowest) | (agrees(ours, eager, narrowest) & ("narrow" in names))
        assert (ours.dtype, bool(right.all())) == (inductor.dtype, True), description


def full(value, *shape, dtype=F32):
    return torch.full(shape or (16, 16), value, dtype=dtype)


def long_tail(a, b):
    y = a @ b
    for i in range(400):
        y = (y + i * 0.01).tanh()
    return y


def grouped(tail):
    def function(x, w, ends):
        return tail(torch._grouped_mm(x, w.mT, ends), x, torch.arange(len(x))[:, None] < ends[-1])

    return function, full(7, 64, 32, dtype=BF16), full(1, 2, 32, 32, dtype=BF16), torch.tensor([16, 32]).int()


def overflowing(tail):
    return lambda a, b: tail(a @ b), full(64, dtype=F16), full(70, dtype=F16)


def past_float32(tail):
    a = full(127, 32, 2056, dtype=I8)
    return lambda a, b: tail(torch._int_mm(a, b)), a.tril(2050), a.t()


CASES = {
    "an epsilon": lambda: (lambda a, b: a / (F.gelu(a @ b) + 1e-8), full(0), full(1)),
    "a cancelled gelu": lambda: (lambda a, b: 1 / (F.gelu(a @ b) + 1e-8), full(-0.375), full(1)),
    "unrouted rows": lambda: grouped(lambda y, x, routed: torch.where(routed, y, x)),
    "int32 to float64": lambda: past_float32(lambda y: y.double()),
    "int32 compared": lambda: past_float32(lambda y: (y > 127 * 127 * 2051 - 1).float()),
    "alpha 0": lambda: (lambda c, a: torch.addmm(c, a, a, alpha=0), full(3), full(torch.nan)),
    "e5m2": lambda: (lambda a: (a @ a).to(E5M2), full(100)),
    "e4m3": lambda: (lambda a: (a @ a).to(E4M3), full(100)),
    "an overflow that is widened": lambda: overflowing(lambda y: y.float()),
    "an overflow that is scaled": lambda: overflowing(lambda y: y / 4),
    "an overflow that is tested": lambda: overflowing(lambda y: torch.where(y == torch.inf, 1, y)),
    "a rounded sum": lambda: (lambda a, b: a @ b - 272, full(17.125, dtype=BF16), full(1, dtype=BF16).tril(14)),
    "a constant that 16 bits lack": lambda: (
        lambda a, b: torch.where((y := a @ b) > 0.1, y, 0),
        full(0.1, dtype=BF16),
        torch.eye(16, dtype=BF16),
    ),
    "800 operations": lambda: (long_tail, full(1), full(1)),
    "a vector times a batch": lambda: (
        lambda a, b, r: (torch_gemm.gemm(a, b).view(2, 130, 6) * r).flatten(0, 1),
        *(full(1, 8), full(1, 260, 8, 6), full(2, 130, 1)),
    ),
}


@each("name", CASES)
def test_a_rewrite_keeps_the_value(device, name):
    function, *inputs = CASES[name]()
    result, expected = routed(function, *inputs)(*inputs), function(*inputs)
    assert result.dtype == expected.dtype
    tolerance = 1e-5 if name == "800 operations" else 0
    torch.testing.assert_close(result.double(), expected.double(), rtol=tolerance, atol=0, equal_nan=True)


@each("case", [(lambda y, *_: y.relu() * 2, []), (lambda y, *_: y + 1, ["add"]), (lambda y, x, _: y * x, ["mul"])])
def test_a_grouped_product_takes_a_tail_that_keeps_its_rows_of_zeros(case):
    tail, left = case
    assert operations(routed(*grouped(tail))) == ["grouped_gemm", *left]


@each(
    "case",
    [
        (lambda y: torch.where(y > 0.5, y, y * 0.1), ["gemm"]),
        (lambda y: (y * 0.1).clamp(-448, 448).to(E4M3), ["gemm"]),
        (lambda y: y.relu().argmax(0), ["gemm", "argmax"]),
        (lambda y: torch.where(y * 0.1 > 0.5, y, 0), ["gemm", "mul", "gt", "where"]),
        (lambda y: (y * 0.1).floor(), ["gemm", "mul", "floor"]),
        (lambda y: y.tanh().argmax(-1), ["gemm", "tanh", "argmax"]),
        (lambda y: (y + y[0]).isinf(), ["mm", "select", "add", "isinf"]),
    ],
)
def test_no_tail_computes_what_a_step_reads(case):
    tail, expected = case
    assert operations(routed(lambda a, b: tail(a @ b), whole(16, 32), whole(32, 16))) == expected


def test_float32_steps_behind_a_float64_product_overflow():
    def function(a):
        return (a @ a).float() * 1e30 * 1e-30

    assert_same(routed(function, full(1e5, dtype=F64))(full(1e5, dtype=F64)), full(torch.inf))


def test_the_log_names_a_tail_of_halves(caplog):
    with caplog.at_level(logging.INFO, "torch_gemm.compile"):
        routed(lambda a: (y := a @ a)[:, 8:] - 2 * y[:, :8], full(1))
    assert "with its tail: second, first, mul, sub" in caplog.text
