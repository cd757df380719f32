"""torch.compile(backend="tgemm"): what goes to our ops, and that every value stays right."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.activations import ACT2FN

import torch_gemm
from tests.support import (
    BF16,
    E4M3,
    F32,
    F64,
    I8,
    assert_same,
    each,
    finish,
    kernels_of,
    needs_gpu,
    relative_error,
    start_python,
    whole,
)
from torch_gemm.compile import GemmPass
from torch_gemm.formats.base import Weight
from torch_gemm.nn import functional

ANYWHERE = "cpu", "cuda"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def rand(*shape, dtype=BF16):
    return torch.randn(*shape).to(dtype)


def routed(function, *inputs, mode="fake"):
    """The graph that Inductor would get, after our pass. Running it needs no Triton or C++ compiler."""
    graph = make_fx(function, select_decomp_table(), tracing_mode=mode)(*inputs)
    graph.graph.eliminate_dead_code()
    GemmPass(devices=ANYWHERE)(graph.graph)
    graph.graph.lint()
    graph.recompile()
    return graph


def operations(graph):
    """But for views."""
    names = [str(node.target).split(".")[1] for node in graph.graph.nodes if hasattr(node.target, "_schema")]
    return [
        name
        for name in names
        if name not in ("view", "reshape", "permute", "sym_size", "unsqueeze", "expand", "full", "scalar_tensor")
    ]


def assert_right(results, function, *inputs, tolerance=8e-3):
    own = function(*inputs)
    exact = function(*(x.double() if x.is_floating_point() else x for x in inputs))
    for result, like, expected in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (results, own, exact)), strict=True
    ):
        assert (result.dtype, result.shape, result.stride()) == (like.dtype, like.shape, like.stride())
        assert relative_error(result, expected) < tolerance


def new_gelu(y):
    return 0.5 * y * (1.0 + torch.tanh(0.7978845608028654 * (y + 0.044715 * torch.pow(y, 3.0))))


def clamped_swiglu(y):
    gate, up = y[..., ::2].clamp(max=7), y[..., 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


B, S, K, N = 2, 128, 64, 96
TAILS = {
    "squared_relu": (lambda y: F.relu(y).square(), []),
    "gelu": (F.gelu, []),
    "new_gelu": (new_gelu, []),
    "soft_cap": (lambda y: 30 * torch.tanh(y / 30), []),
    "mish": (F.mish, []),
    "leaky": (lambda y: F.leaky_relu(y, 0.1), []),
    "swiglu": (swiglu, []),
    "sliced_halves": (lambda y: y[..., : N // 2] * y[..., N // 2 :], []),
    "clamped_swiglu": (clamped_swiglu, []),
    "residual": (lambda y, gate, x: x + gate * y, [(N,), (B, S, N)]),
    "gate_of_each_image": (lambda y, gate, x: x + gate.unsqueeze(1) * y, [(B, N), (B, S, N)]),
    "positions": (lambda y, table: y + table, [(S, N)]),
    "by_row": (lambda y, scale: (y.float() * scale.float()).to(y.dtype), [(B, S, 1)]),
    "view_between": (lambda y, x: (y.relu().view(-1, N) + x).tanh(), [(B * S, N)]),
    "to_float32": (lambda y: y.to(torch.promote_types(y.dtype, F32)) * 2, []),
}


def layer_with(tail):
    return lambda x, weight, bias, *rest: tail(F.linear(x, weight, bias), *rest)


def inputs_for(shapes):
    return rand(B, S, K), rand(N, K) / 8, rand(N), *(rand(*shape) for shape in shapes)


@each("name", TAILS)
def test_a_tail_becomes_part_of_the_one_call(device, name):
    tail, shapes = TAILS[name]
    function, inputs = layer_with(tail), inputs_for(shapes)
    graph = routed(function, *inputs)
    assert operations(graph) == ["gemm"]
    assert_right(graph(*inputs), function, *inputs)


@each("name", ["residual", "gate_of_each_image", "gelu"])
def test_symbolic_sizes_stay_symbolic(name):
    tail, shapes = TAILS[name]
    function = layer_with(tail)
    graphs = []

    def compiler(graph, _):
        GemmPass(devices=ANYWHERE)(graph.graph)
        graph.recompile()
        graphs.append(graph)
        return graph

    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table()))
    for batch, length in ((2, 130), (3, 200), (5, 140), (4, 9)):
        sizes = {B: batch, S: length}
        inputs = (
            rand(batch, length, K),
            rand(N, K),
            rand(N),
            *(rand(*(sizes.get(x, x) for x in shape)) for shape in shapes),
        )
        assert_right(compiled(*inputs), function, *inputs)
    assert [operations(graph) for graph in graphs] == [["gemm"]] * 2


@each(
    "case",
    [
        *((ACT2FN[name], "gelu") for name in ("gelu", "gelu_python")),
        *((ACT2FN[name], "gelu_tanh") for name in ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh")),
        (F.silu, "silu"),
        (lambda y: y * y.sigmoid(), "silu"),
    ],
)
@each("dtype", [BF16, F32])
def test_an_activation_is_recognised_in_its_parts(case, dtype):
    tail, name = case
    graph = routed(layer_with(tail), *(x.to(dtype) for x in inputs_for([]))).graph
    (call,) = graph.find_nodes(op="call_function", target=torch.ops.tgemm.gemm.default)
    assert call.kwargs.get("activation") == name if dtype == F32 else call.kwargs["epilogue"].endswith(f"{name} 1")


@each("tail", [lambda y: y * (1.001 * y).sigmoid(), lambda y: F.silu(y.clamp(max=1e4)), lambda y: F.gelu(y) + 1e-4])
def test_what_only_resembles_an_activation_is_not_one(tail):
    inputs = [each.float() for each in inputs_for([])]
    inputs[2][0] = 1e5
    graph = routed(layer_with(tail), *inputs)
    torch.testing.assert_close(graph(*inputs), layer_with(tail)(*inputs), rtol=1e-5, atol=1e-5)


@each(
    "case",
    [
        (lambda y: (y, y.relu()), ["gemm", "relu"]),
        (lambda y: (y.relu(), y.exp()), ["gemm", "relu", "exp"]),
        (lambda y: ((z := y * 2), z.tanh() + z), ["gemm", "tanh", "add"]),
        (lambda y: (z := y.relu()) - z.mean(-1, keepdim=True), ["gemm", "mean", "sub"]),
        (lambda y: y + y.flip(0), ["gemm", "rev", "add"]),
        (lambda y: y[..., :32].relu(), ["gemm", "slice", "relu"]),
        (lambda y: swiglu(swiglu(y))[..., ::2] + 1, None),
        (lambda y: y.transpose(0, 1).relu(), ["gemm", "relu"]),
        (lambda y: y.unsqueeze(0) * torch.ones(3, 1, 1, 1, dtype=y.dtype).cumsum(0), None),
        (lambda y: y.double().sin().to(y.dtype), None),
    ],
)
def test_a_value_that_is_needed_elsewhere_or_is_no_tail_stays_right(case):
    tail, expected = case
    function, inputs = layer_with(tail), inputs_for([])
    graph = routed(function, *inputs)
    assert expected is None or operations(graph) == expected
    assert operations(graph).count("gemm") == 1
    assert_right(graph(*inputs), function, *inputs, tolerance=2e-2)


@each(
    "tail",
    [
        lambda y: y.to(BF16).float() - y,
        lambda y: (y / 4).clamp(-448, 448).to(E4M3).float(),
        lambda y: (y.bfloat16() / 64).float(),
    ],
)
def test_a_tail_that_rounds_in_the_middle_takes_effect(device, tail):
    def function(a, b):
        return tail(a @ b)

    a, b = whole(40, 64, dtype=F32, limit=9), whole(64, 32, dtype=F32, limit=9)
    graph = routed(function, a, b)
    assert operations(graph) == ["gemm"]
    assert_same(graph(a, b), function(a, b))


def test_gate_and_up_are_one_call_that_copies_no_weight(device):
    def function(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    inputs = rand(B, S, K), rand(N, K), rand(N, K)
    graph = routed(function, *inputs)
    assert operations(graph) == ["_gemm_results"]
    assert_right(graph(*inputs), function, *inputs)


def scaled_mm(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=BF16).relu()


PRODUCTS = {
    "addmm": (
        lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3),
        lambda: (whole(32, 48), whole(32, 64), whole(64, 48)),
    ),
    "bmm": (lambda a, b: (a @ b).relu(), lambda: (whole(3, 32, 64), whole(3, 64, 48))),
    "baddbmm": (torch.baddbmm, lambda: (whole(3, 1, 48), whole(3, 32, 64), whole(3, 64, 48))),
    "float64": (lambda a, b: (a @ b) / 4, lambda: (whole(32, 64, dtype=F64), whole(64, 48, dtype=F64))),
    "int_mm": (torch._int_mm, lambda: (whole(32, 64, dtype=I8), whole(48, 64, dtype=I8).t())),
    "int_mm_scaled": (
        lambda a, b, s: (torch._int_mm(a, b) * s).to(BF16),
        lambda: (whole(32, 64, dtype=I8), whole(48, 64, dtype=I8).t(), whole(48, dtype=F32)),
    ),
    "scaled_mm": (
        scaled_mm,
        lambda: (whole(32, 64, dtype=E4M3), whole(48, 64, dtype=E4M3).t(), torch.tensor(0.5), torch.tensor(4.0)),
    ),
    "grouped_mm": (
        lambda a, b, ends: torch._grouped_mm(a, b, ends) * 2,
        lambda: (whole(48, 64), whole(3, 32, 64).mT, torch.tensor([16, 16, 48], dtype=torch.int32)),
    ),
}


@each("name", PRODUCTS)
def test_every_kind_of_product(device, name):
    function, make = PRODUCTS[name]
    inputs = make()
    graph = routed(function, *inputs)
    assert operations(graph) == ["grouped_gemm" if name == "grouped_mm" else "gemm"]
    assert_same(graph(*inputs), function(*inputs))


@each("precision", [None, "fp8", "int4_weight"])
def test_a_tail_behind_a_converted_layer(device, precision):
    layer = torch_gemm.nn.Linear.from_float(torch.nn.Linear(128, 128, dtype=BF16), precision).requires_grad_(False)

    format, stored = layer.stored()

    def function(tensors, bias, x):
        return x + functional.linear(x, format, Weight(*tensors, group_size=stored.group_size), bias).tanh()

    inputs = list(stored.by_name().values()), layer.bias, rand(B, S, 128)
    graph = routed(function, *inputs)
    assert operations(graph) == ["quantize"] * (precision == "fp8") + ["gemm"]
    assert relative_error(graph(*inputs), function(*inputs)) < 5e-3


def test_our_grouped_product_keeps_its_rows_of_zeros():
    inputs = whole(20, 32), whole(2, 32, 16), torch.tensor([5, 9], dtype=torch.int32)
    assert (routed(lambda *inputs: torch_gemm.grouped_gemm(*inputs) + 1, *inputs)(*inputs)[9:] == 1).all()


@each(
    "case",
    [
        (((40, 768), (768, 50257), BF16), "its weight would be copied on each call"),
        (((0, 8), (8, 8), F32), "it is empty"),
        (((8, 8), (8, 8), torch.complex64), "its operands are torch.complex64"),
    ],
)
def test_the_log_says_what_stays_with_inductor_and_why(case, caplog):
    (a, b, dtype), reason = case
    with caplog.at_level(logging.INFO, "torch_gemm.compile"):
        graph = routed(torch.matmul, torch.empty(a, dtype=dtype), torch.empty(b, dtype=dtype))
    assert "gemm" not in operations(graph)
    assert reason in caplog.text


@each("case", [((1, 768), (768, 50257), BF16), ((4, 4096), (4096, 4096), F32), ((100000, 4, 4), (100000, 4, 4), BF16)])
def test_thin_products_are_routed(case):
    a, b, dtype = case
    assert "gemm" in operations(routed(torch.matmul, torch.empty(a, dtype=dtype), torch.empty(b, dtype=dtype)))


class Counting(CustomGraphPass):
    calls = 0

    def __call__(self, graph):
        self.calls += 1

    def uuid(self):
        return None


def on(device):
    return {} if device == "cuda" else {"options": {"post_grad_custom_pre_pass": GemmPass(devices=ANYWHERE)}}


def calls_of_our_op(run):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return sum(event.name == "tgemm::gemm" for event in profile.events())


@pytest.mark.exhaustive
def test_a_training_step_gives_the_right_gradients(device):
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 32), torch.nn.Tanh())
    compiled, x = torch.compile(model, backend="tgemm", **on(device)), torch.randn(4, 20, 64, requires_grad=True)

    def gradients(function):
        return torch.autograd.grad(function(x).square().sum(), [x, *model.parameters()])

    torch.testing.assert_close(gradients(compiled), gradients(model), rtol=1e-4, atol=1e-4)
    assert calls_of_our_op(lambda: gradients(compiled)) == 6
    loss = compiled(x).square().sum()
    with torch.autocast(device):
        (under_autocast,) = torch.autograd.grad(loss, x)
    torch.testing.assert_close(under_autocast, gradients(model)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
def test_a_pass_that_is_already_set_still_runs_and_options_reach_inductor():
    earlier, a = Counting(), rand(8, 8)
    with torch._inductor.config.patch(post_grad_custom_pre_pass=earlier):
        torch.compile(lambda a: a @ a, backend="tgemm")(a)
    torch.compile(lambda a: a @ a.t(), backend="tgemm", options={"post-grad-custom-pre-pass": earlier})(a)
    torch.compile(lambda a: a @ a @ a, backend="tgemm", options={"post_grad_custom_pre_pass": [earlier] * 2})(a)
    assert earlier.calls == 4
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(lambda a: a.t() @ a, backend="tgemm", options={"no_such_option": 1})(a)


def test_the_pass_s_uuid_covers_what_it_chains():
    class Named(Counting):
        def uuid(self):
            return "named"

    uuids = [GemmPass().uuid(), GemmPass(Named()).uuid(), GemmPass(devices=ANYWHERE).uuid()]
    assert all(uuids)
    assert len(set(uuids)) == 3
    assert GemmPass(Counting()).uuid() is GemmPass(lambda graph: None).uuid() is None


@pytest.mark.exhaustive
def test_the_back_end_is_found_whichever_is_imported_first():
    found = "; torch._dynamo.lookup_backend('tgemm')"
    for process in [
        start_python(f"import {order}{found}") for order in ("torch_gemm, torch._dynamo", "torch._dynamo, torch_gemm")
    ]:
        finish(process)


@needs_gpu
@each("name", ["squared_relu", "residual", "clamped_swiglu"])
def test_through_inductor_a_layer_and_its_tail_are_one_kernel(name):
    tail, shapes = TAILS[name]
    function, inputs = layer_with(tail), inputs_for(shapes)
    compiled = torch.compile(function, backend="tgemm")
    assert_right(compiled(*inputs), function, *inputs)
    assert [kernel[:10] for kernel in kernels_of(lambda: compiled(*inputs))] == ["tgemm_sm90"]


@needs_gpu
def test_reduce_overhead_captures_the_calls():
    function = layer_with(F.gelu)
    compiled = torch.compile(function, backend="tgemm", mode="reduce-overhead")
    for _ in range(4):
        inputs = inputs_for([])
        assert_right(compiled(*inputs), function, *inputs)
    assert calls_of_our_op(lambda: compiled(*inputs)) == 0
