"""From a function to an epilogue's text: what is refused, that nothing goes stale, and what any text does."""

import io
import math
import random
import sys
import types
import weakref

import pytest
import torch
import torch.nn.functional as F

import torch_gemm
from tests.ops.test_programs import FUNCTIONS
from tests.support import BF16, E4M3, E5M2, F32, I8, assert_same, each, meta, whole
from torch_gemm import gemm
from torch_gemm.epilogues.tracing import epilogue_arguments

FACTOR = 2.0


def assert_follows(function, *args):
    a, b = whole(4, 16, dtype=F32), whole(16, 8, dtype=F32)
    assert_same(gemm(a, b, epilogue=function, epilogue_args=args), function(a @ b, *args))


class Scaled(torch.nn.Module):
    offset = 1.0

    def __init__(self):
        super().__init__()
        self.config, self.act = types.SimpleNamespace(cap=4.0), torch.nn.LeakyReLU(0.5)
        self.register_buffer("gate", whole(8, dtype=F32))

    @property
    def limit(self):
        return self.config.cap

    def forward(self, y):
        return self.act(y).clamp(max=self.limit) * self.gate + self.offset


def test_nothing_that_a_function_reads_goes_stale(device, monkeypatch):
    number, tensor, table, module = 1.0, whole(8, dtype=F32), {"numbers": [1.0]}, Scaled()

    def helper(y):
        return y * FACTOR

    def function(y, default=table):
        return module(helper(y) + number) * tensor * default["numbers"][0]

    def rebind():
        nonlocal number, tensor
        number, tensor = -3.0, whole(4, 1, dtype=F32)

    changes = [
        rebind,
        lambda: tensor.add_(1),
        lambda: monkeypatch.setitem(globals(), "FACTOR", 4.0),
        lambda: table["numbers"].insert(0, 8.0),
        lambda: setattr(module.config, "cap", 2.0),
        lambda: setattr(module.act, "negative_slope", 0.25),
        lambda: setattr(module, "act", torch.nn.ReLU()),
        lambda: setattr(module, "gate", whole(8, dtype=F32) + 3),
        lambda: monkeypatch.setattr(Scaled, "offset", 5.0),
    ]
    for change in changes:
        assert_follows(function)
        change()
    assert_follows(function)


def test_nor_does_a_module_that_it_imports_itself(monkeypatch):
    def function(y):
        from settings_of_a_user import CAP

        return y.clamp(max=CAP)

    settings = types.ModuleType("settings_of_a_user")
    monkeypatch.setitem(sys.modules, settings.__name__, settings)
    for settings.CAP in (1.0, 3.0):
        assert_follows(function)


@each(
    "make",
    [
        lambda t: lambda y: y * (1 + t),
        lambda t: lambda y: y * t.item(),
        lambda t: lambda y: y + 1 if t > 2 else y,
        lambda t: lambda y: y * math.fabs(t),
        lambda t: (lambda array: lambda y: y * float(array[()]))(t.numpy()),
        lambda t: (lambda draw: lambda y: y * draw())(iter([2.0, 2.0, 4.0, 4.0]).__next__),
    ],
)
def test_a_function_that_works_something_out_is_traced_on_each_call(make):
    t = torch.tensor(2.0)
    function = make(t)
    assert_follows(function)
    t.mul_(2)
    assert_follows(function)


def test_two_objects_never_share_a_trace():
    class Leaky(torch.nn.LeakyReLU):
        def forward(self, y):
            return super().forward(y) * 2

    for slope in (0.25, 0.5):
        assert_follows(Leaky(slope))


@each("compiles", [False, True])
def test_an_epilogue_is_traced_once_for_each_kind_of_arguments_and_keeps_what_it_read(device, compiles):
    a, b, t, settings = whole(4, 16, dtype=F32), whole(16, 8, dtype=F32), whole(8, dtype=F32), {"factor": 2.0}
    kept = torch_gemm.Epilogue(lambda y, by: y * settings["factor"] * by + t)

    def call(by):
        return gemm(a, b, epilogue=kept, epilogue_args=(by,))

    torch.compiler.reset()
    run = torch.compile(call, backend="aot_eager", fullgraph=True) if compiles else call
    for by in (1.0, 4.0, 3.0):
        assert_same(run(by), a @ b * 2 * by + t)
        settings["factor"] = 8.0
        t.add_(1)
    assert_same(run(t + 1), a @ b * 8 * (t + 1) + t)


def test_an_epilogue_keeps_none_of_its_arguments():
    kept, x = torch_gemm.Epilogue(torch.add), whole(4, 8)
    assert epilogue_arguments(kept, (x,), BF16)["epilogue_args"][0] is x
    last = weakref.ref(x)
    del x
    assert last() is None


@each(
    "function",
    [
        lambda y: y.to(E5M2).float(),
        lambda y: y.to(E4M3).float(),
        lambda y: torch.where(y.bfloat16() > 0.1, y, 0),
        lambda y: torch.where(y.half() == 65519, 1, y),
    ],
)
def test_a_narrow_value_overflows_and_compares_as_in_pytorch(device, function):
    y = torch.tensor([0.1, 448, 464, 465, 61439, 61440, 65504, torch.inf, torch.nan])
    y = torch.cat([y, -y])[None, None]
    assert_same(torch_gemm.reduce(y, epilogue=function), function(y[0]))


def test_a_closure_s_tensor_that_is_also_an_argument_once_stays_the_closure_s():
    t, other = whole(8, dtype=F32), whole(8, dtype=F32) + 9

    def function(y, u):
        return y * t + u

    assert_follows(function, t)
    assert_follows(function, other)


def test_another_number_gives_the_same_text():
    texts = {epilogue_arguments(lambda y, n=n: (y * n).clamp(max=n) / n, (), BF16)["epilogue"] for n in (2.0, 0.3, 7)}
    assert len(texts) == 1


def test_more_numbers_than_the_op_takes_become_constants():
    def polynomial(y):
        total = y
        for power in range(30):
            total = (total + power).clamp(-math.inf, 100)
        return total

    assert_follows(polynomial)


def too_long(y):
    for _ in range(257):
        y = -y
    return y


@each(
    "case",
    [
        (lambda y: y.cumsum(-1), "calls cumsum"),
        (lambda y: y - y.max(), "calls max, a reduction"),
        (lambda y: torch.max(y, 1), "calls max, a reduction"),
        (lambda y: F.softmax(y, -1), "calls softmax"),
        (lambda y: F.layer_norm(y, (8,)), "calls layer_norm"),
        (lambda y: y @ y, "calls matmul"),
        (lambda y: torch.cat([y, y]), "calls cat"),
        (lambda y: y if y > 0 else -y, "branches on a value"),
        (lambda y: max(y, 0), "branches on a value"),
        (lambda y: y * math.exp(y), "turns a value into a Python number"),
        (lambda y: y / y.shape[-1], "reads shape"),
        (lambda y: y[0], "indexes in another way"),
        (lambda y: y.chunk(4, -1)[0], "chunks in another way"),
        (lambda y: y.chunk(2)[0], "chunks in another way"),
        (lambda y: y.to(torch.int8), "casts to torch.int8"),
        (lambda y: y.chunk(2, -1)[0].mul_(2), "in place"),
        (lambda y: 1.0, "returns a float"),
        (lambda y: y.chunk(2, -1)[0].chunk(2, -1)[0], "halves the columns twice"),
        (lambda y: y.chunk(2, -1)[0] * y[..., ::2], "in two ways"),
        (lambda y: y.chunk(2, -1)[0] * y, "joins a half of the columns with all of y"),
        (lambda y: sum((y * torch.ones(8) for _ in range(9)), y), "more than 8 tensors"),
        (too_long, "more than 256 operations"),
        (
            lambda y: y + torch.ones(3),
            r"tensor 0 of the epilogue has shape \[3\], expected one that broadcasts to \[4, 8\]",
        ),
        (lambda y: y + torch.ones(2, 4, 8), "expected one that broadcasts"),
        (lambda y: y[..., ::2] + torch.ones(8), r"broadcasts to \[4, 4\]"),
    ],
)
def test_what_no_epilogue_can_do_is_named(case):
    function, message = case
    with pytest.raises(RuntimeError, match=message):
        gemm(whole(4, 16), whole(16, 8), epilogue=function)


def test_calls_that_cannot_take_the_epilogue_are_refused():
    a, b = whole(4, 16), whole(16, 8)
    with pytest.raises(RuntimeError, match="after the gated activation 'swiglu'"):
        gemm(a, b, activation="swiglu", epilogue=F.glu)
    with pytest.raises(RuntimeError, match="N is 7, expected an even N"):
        gemm(a, b[:, :7], epilogue=F.glu)
    with pytest.raises(RuntimeError, match="out_dtype is None"):
        gemm(a.to(I8), b.to(I8), epilogue=torch.tanh)
    with pytest.raises(RuntimeError, match="expected an epilogue too"):
        gemm(a, b, epilogue_args=(b,))
    with pytest.raises(RuntimeError, match="has no backward"):
        gemm(a, b, epilogue=torch.add, epilogue_args=(torch.ones(8, requires_grad=True),)).sum().backward()


# Exported programs hold such text, so it must keep this meaning.
STORED = "v1;y;tensor 0;add 0 1;even 2;odd 2;number 0;minimum 3 5;constant -0.5;mul 4 7;lt 6 8;where 9 6 8;to_bf16 10"


def test_version_1_of_the_text_keeps_its_meaning(device):
    a, b, t = whole(4, 16), whole(16, 8), whole(8)
    y = a.float() @ b.float() + t
    expected = torch.minimum(y[:, ::2].clamp(max=3), y[:, 1::2] * -0.5)
    assert_same(torch.ops.tgemm.gemm(a, b, epilogue_args=[t], epilogue=STORED, epilogue_numbers=[3]), expected.to(BF16))


@each(
    "case",
    [
        ("", "expected 'v1;'"),
        ("v3;y", "A later version needs a later torch_gemm"),
        ("v1;y;", "a known operation"),
        ("v1;y;fma 0 0 0", "a known operation"),
        ("v1;y;add 0 1", "an earlier statement"),
        ("v1;y;neg 0 0", "fewer operands"),
        ("v1;tensor 8", "a tensor, below 8"),
        ("v1;constant 1); asm(", "a number"),
        ("v1;y;number 0", "expected the 0 and 1 that the epilogue names"),
        pytest.param(("v1;y" + ";neg 0" * 257, "at most 256 operations"), id="many"),
        pytest.param(("v1" + ";y" * 10**6, "expected at most 32768"), id="long"),
    ],
)
def test_bad_text_is_refused(case):
    text, message = case
    with pytest.raises(RuntimeError, match=message):
        torch.ops.tgemm.gemm(meta(4, 16), meta(16, 8), epilogue=text)


def test_mutated_text_is_refused_or_runs():
    draw, a, b, t = random.Random(0), whole(4, 16), whole(16, 8), whole(1)
    words = [
        *STORED.replace(";", " ").split(),
        ";",
        " ",
        "-1",
        "1e999",
        "nan",
        "0x1",
        "\0",
        "é",
        "}",
        "9" * 30,
        "load",
        "first",
    ]
    accepted = []
    for _ in range(4000):
        parts = [statement.split() for statement in STORED.split(";")]
        for _ in range(draw.randint(1, 2)):
            statement = draw.choice(parts)
            at = draw.randrange(len(statement) + 1)
            statement[at : at + (draw.random() < 0.8)] = [draw.choice(words)] * (draw.random() < 0.9)
        text = ";".join(map(" ".join, parts))
        try:
            result = gemm(a, b, epilogue=text, epilogue_args=(t, 3.0))
        except RuntimeError as error:
            assert str(error).startswith("tgemm: "), error  # noqa: PT017
        else:
            assert result.shape in ((4, 4), (4, 8))
            accepted.append(text)
    assert 100 < len(accepted) < 3000
    odd_constants = sorted({text for text in accepted if "constant -0.5" not in text})[:3]
    for text in ["v1;constant nan;constant -inf;tensor 0;number 0;add 0 1", *odd_constants]:
        options = {"epilogue": text, "epilogue_args": [t], "epilogue_numbers": [3], "plan": "sm90:tile=64x32"}
        assert torch_gemm.explain(a, b, "sm_90", **options).compile().cubin


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", whole(16, 16))
        self.register_buffer("gate", whole(16))
        self.cap = 8.0

    def forward(self, x):
        def tail(y, residual):
            y = torch.where(y > 0, F.relu(y) ** 2, -y.abs()).clamp(max=self.cap)
            return residual + self.gate * (1 - y) / 2

        return gemm(x, self.weight, epilogue=tail, epilogue_args=(x,), out_dtype=F32)


@each("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_compiled_code_follows_a_number_that_changes(device, backend):
    torch.compiler.reset()
    block = Block()
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    for rows, block.cap in ((4, 8.0), (4, 3.0), (9, 5.0), (20, 8.0)):
        x = whole(rows, 16)
        assert_same(compiled(x), block(x))


GRAPH_BREAKS = [F.hardsigmoid, F.hardswish, FUNCTIONS["choices"][0], lambda y: (0 < y) * y, lambda y: (1 >= y) * y]  # noqa: SIM300


@pytest.mark.exhaustive
@each("function", GRAPH_BREAKS)
def test_what_dynamo_cannot_follow_runs_outside_the_graph(function):
    def call(x):
        return torch_gemm.gemm(x, x, epilogue=function)

    x = whole(8, 8)
    torch.compiler.reset()
    assert_same(torch.compile(call, backend="eager")(x), call(x))


@pytest.mark.exhaustive
@each("group", [*FUNCTIONS, "closures"])
def test_torch_compile_writes_the_same_text(group):
    t, mask = whole(8), whole(8) > 0
    closures = [
        lambda y: t * y - t / y + (t < y) * (mask & (y > t)),
        lambda y: t.where(mask, y).maximum(y),
        F.glu,
        torch.nn.GELU(),
    ]
    functions = [f() if isinstance(f, type) else f for f in FUNCTIONS.get(group, closures) if f not in GRAPH_BREAKS]

    def texts(x):
        return x + 1, [epilogue_arguments(function, (), BF16)["epilogue"] for function in functions]

    torch.compiler.reset()
    assert torch.compile(texts, backend="eager", fullgraph=True)(t)[1] == texts(t)[1]


@each("strict", [False, True])
def test_an_exported_program_holds_the_text_and_runs_without_the_function(strict):
    block, file = Block(), io.BytesIO()
    program = torch.export.export(block, (whole(4, 16),), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    assert [node.kwargs["epilogue"][:5] for node in program.graph.nodes if "tgemm" in str(node.target)] == ["v1;y;"]
    torch.export.save(program, file)
    x = whole(7, 16)
    assert_same(torch.export.load(file).module()(x), block(x))


@each("strict", [False, True])
def test_an_export_leaves_no_fake_tensor_in_an_epilogue(strict):
    class Gated(Block):
        def forward(self, x):
            return gemm(x, self.weight, epilogue=self.kept)

    block, x = Gated(), whole(4, 16)
    block.kept = torch_gemm.Epilogue(lambda y: y * (block.gate + 1))
    program = torch.export.export(block, (x,), strict=strict).module()
    assert_same(block(x), program(x))


@pytest.mark.exhaustive
def test_aot_inductor_runs_a_program_and_a_layer_of_experts(tmp_path):
    class Model(Block):
        def __init__(self):
            super().__init__()
            self.experts = torch_gemm.nn.Experts.from_float(whole(3, 32, 16), whole(3, 16, 16), "fp8", activation=F.glu)

        def forward(self, x, ids):
            return super().forward(x), self.experts(x, ids, x[:, :2])

    model, inputs = Model(), (whole(4, 16), torch.randint(3, (4, 2)))
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, inputs), package_path=str(tmp_path / "model.pt2")
    )
    for ours, expected in zip(torch._inductor.aoti_load_package(package)(*inputs), model(*inputs), strict=True):
        assert_same(ours, expected)
