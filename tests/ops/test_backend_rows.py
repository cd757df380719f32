"""The back end's rewrites beyond a pointwise tail: reductions, folded norms, and products of one input."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

import torch_gemm
from benchmarks.harness.cases import Shape
from benchmarks.workloads.layers import decoder_inputs, decoder_layer, floats_of, rms_norm
from tests.ops.test_backend import ANYWHERE, assert_right, operations, rand, routed
from tests.support import BF16, F16, F32, assert_same, each, kernels_of, needs_gpu, relative_error, whole
from torch_gemm.compile import GemmPass

ONE, CAST = "_gemm_results", "convert_element_type"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def computed(graph):
    return [name for name in operations(graph) if name != "squeeze"]


# Each with what runs beside the one call.
REDUCTIONS = {
    "logsumexp": (lambda y, _: y.float().logsumexp(-1), []),
    "logsumexp in 16 bits": (lambda y, _: y.logsumexp(-1, keepdim=True), [CAST]),
    "a soft cap's logsumexp": (lambda y, _: (30 * (y / 30).tanh()).float().logsumexp(2), []),
    "nearest": (lambda y, norms: tuple((norms - 2 * y).min(-1)), []),
    "most similar": (lambda y, norms: (y * norms).argmax(-1, keepdim=True), []),
    "max": (lambda y, _: tuple(y.max(-1)), [CAST]),
    "argmin and amax": (lambda y, _: (y.argmin(-1), y.float().amax(-1)), []),
    "a norm": (lambda y, _: y.float().square().sum(-1), []),
    "mean": (lambda y, _: y.relu().mean(-1, keepdim=True, dtype=F32), []),
    "logits too": (lambda y, _: (y, y.argmax(-1)), []),
    "a token's log-probability": (
        lambda y, _: (wide := y.float()).logsumexp(-1) - wide[..., 3],
        [CAST, "select", "sub"],
    ),
}


def behind_a_layer(tail):
    return lambda x, weight, norms: tail(F.linear(x, weight), norms)


def assert_agrees(results, expected):
    for result, like in zip(*(x if isinstance(x, tuple) else (x,) for x in (results, expected)), strict=True):
        assert result.stride() == like.stride()
        torch.testing.assert_close(result, like, rtol=1e-2 if like.is_floating_point() else 0, atol=1e-2)


@each("name", REDUCTIONS)
@each("mode", ["fake", "symbolic"])
def test_a_reduction_becomes_a_sink(device, name, mode):
    """Whole numbers have many ties."""
    (tail, others), weights = REDUCTIONS[name], (whole(300, 64), whole(300, dtype=F32))
    graph = routed(behind_a_layer(tail), whole(3, 7, 64), *weights, mode=mode)
    assert computed(graph) == [ONE, *others]
    x = whole(4, 9, 64) if mode == "symbolic" else whole(3, 7, 64)
    assert_agrees(graph(x, *weights), behind_a_layer(tail)(x, *weights))


@each("name", ["logsumexp", "max"])
def test_nan_and_infinities_reduce_as_in_pytorch(device, name):
    def function(x, weight, mask):
        results = getattr(mask - x @ weight, name)(-1)
        return tuple(results) if name == "max" else results

    x, weight, mask = whole(4, 64), whole(200, 64).t(), torch.zeros(4, 200)
    mask[0], mask[1, 150], mask[2, 7], mask[2, 170] = -torch.inf, torch.inf, torch.inf, torch.nan
    graph = routed(function, x, weight, mask)
    assert computed(graph) == [ONE]
    torch.testing.assert_close(graph(x, weight, mask), function(x, weight, mask), equal_nan=True)


@each(
    "tail",
    [
        lambda y, _: y.softmax(-1),
        lambda y, _: y.log_softmax(-1),
        lambda y, _: y - y.mean(-1, keepdim=True),
        lambda y, _: y.sum(1),
        lambda y, _: y.sum((1, 2)),
        lambda y, _: y.argmax(),
        lambda y, _: (y > 0).sum(-1),
        lambda y, _: y.sum(-1, dtype=torch.float64),
        lambda y, norms: (y * 0.1 + norms).argmax(-1),
        lambda y, _: (y.float() - (most := y.float().amax(-1, True))).exp().sum(-1).log() + most[..., 0],
    ],
)
def test_other_reductions_stay_with_inductor(tail):
    inputs = whole(3, 7, 64), whole(300, 64), whole(300, dtype=F32)
    graph = routed(behind_a_layer(tail), *inputs)
    assert ONE not in operations(graph)
    assert_agrees(graph(*inputs), behind_a_layer(tail)(*inputs))


@pytest.mark.exhaustive
@each("returns_logits", [False, True])
def test_odd_rows_are_padded_if_only_inductor_reads_them(device, returns_logits):
    def function(x, head):
        logits = F.linear(x, head)
        return logits.float().log_softmax(-1), logits if returns_logits else logits.softmax(-1)

    inputs = rand(2, 130, 64), rand(257, 64) / 8
    assert (ONE in operations(routed(function, *inputs))) != returns_logits
    compiled = torch.compile(function, options={"post_grad_custom_pre_pass": GemmPass(devices=ANYWHERE)})
    assert_right(compiled(*inputs), function, *inputs)


def test_a_reduction_that_would_forbid_the_split_of_a_deep_k_stays_with_inductor():
    with torch.device("cpu"):
        inputs = torch.empty(16, 1 << 20, dtype=BF16), torch.empty(64, 1 << 20, dtype=BF16)
    assert operations(routed(lambda x, weight: F.linear(x, weight).amax(-1), *inputs)) == ["gemm", "amax"]


@each("rows", [(1,), (2, 20)])
def test_a_decoder_layer_is_four_calls_and_no_less_accurate(device, rows):
    attended, x, *weights = decoder_inputs(Shape(1, torch.Size(rows).numel(), 384, 256))
    inputs = attended.view(*rows, -1), x.view(*rows, -1), *weights
    graph = routed(decoder_layer, *inputs)
    assert operations(graph) == [ONE] * 4
    assert_right(graph(*inputs), decoder_layer, *inputs)
    exact = floats_of(decoder_layer(*(each.double() for each in inputs)))
    ours, eager = (relative_error(floats_of(run(*inputs)), exact) for run in (graph, decoder_layer))
    assert ours <= eager


def gemma_norm(x, weight):
    wide = x.to(torch.promote_types(x.dtype, F32))
    return (wide * (wide.pow(2).mean(-1, True) + 1e-6).rsqrt() * (1 + weight.to(wide.dtype))).to(x.dtype)


NORMS = {
    "llama": rms_norm,
    "gemma": gemma_norm,
    "torch": lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 0.5),
    "no weight": lambda x, _: F.rms_norm(x, x.shape[-1:], eps=1e-5),
}


def around(norm):
    def function(x, first, weight, second, bias):
        return F.linear(norm(x + F.linear(x, first), weight), second, bias).relu()

    return function


def inputs_of_a_norm(dtype):
    return tuple(rand(*shape, dtype=dtype) for shape in [(2, 150, 136), (136, 136), (136,), (40, 136), (40,)])


@each("name", NORMS)
@each("dtype", [BF16, F32])
def test_a_norm_is_folded_into_the_products_on_either_side(device, name, dtype):
    function, inputs = around(NORMS[name]), inputs_of_a_norm(dtype)
    decomposed = make_fx(function, select_decomp_table())(*inputs)
    graph = routed(torch.func.functionalize(decomposed), *inputs)
    assert operations(graph) == [ONE, ONE]
    assert_right(graph(*inputs), function, *inputs, tolerance=8e-3 if dtype == BF16 else 1e-6)


@each(
    "case",
    [
        (rms_norm, F16),
        (lambda x, weight: F.layer_norm(x, x.shape[-1:], weight), BF16),
        (lambda x, weight: rms_norm(x, weight) + weight, BF16),
        (lambda x, weight: rms_norm(x, weight).relu(), BF16),
        (lambda x, weight: weight * x * (x.square().mean(1, True) + 1e-6).rsqrt(), F32),
        (lambda x, weight: x.relu() * (x.square().mean(-1, True) + 1e-6).rsqrt(), F32),
        (lambda x, weight: x * (x.square().mean(-1, True) + weight[0].abs()).rsqrt(), F32),
        (lambda x, weight: rms_norm(x.unflatten(-1, (17, 8)), weight[:8]).flatten(-2), BF16),
    ],
)
def test_what_could_overflow_or_only_resembles_a_norm_is_not_folded(case):
    function, inputs = around(case[0]), inputs_of_a_norm(case[1])
    graph = routed(function, *inputs)
    assert "rsqrt" in operations(graph)
    assert ONE not in operations(graph)
    assert_right(graph(*inputs), function, *inputs, tolerance=2e-2)


def test_products_of_one_input_are_joined_in_threes_unless_they_differ(device):
    def function(x, *weights):
        return *(F.linear(x, weight) for weight in weights), F.linear(x, weights[0], weights[1][:, 0])

    inputs = rand(2, 9, 64), *(rand(n, 64) for n in (128, 128, 32, 64))
    graph = routed(function, *inputs)
    assert operations(graph) == [ONE, "gemm", "select", "gemm"]
    assert_right(graph(*inputs), function, *inputs)


def test_a_weight_that_is_made_from_an_earlier_result_is_not_joined():
    def function(x, weight):
        return F.linear(x, F.linear(x, weight).sum(0).expand(64, 64).contiguous())

    inputs = whole(8, 64), whole(64, 64)
    graph = routed(function, *inputs)
    assert ONE not in operations(graph)
    assert_same(graph(*inputs), function(*inputs))


def llama(precision):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval().requires_grad_(False)
    return model if precision == "plain" else torch_gemm.convert(model, precision)


@pytest.mark.exhaustive
@each("precision", ["plain", None, "fp8", "int4_weight"])
@torch.no_grad()
def test_llama_has_four_calls_a_layer_and_one_for_its_head(device, precision):
    model, ids, calls = llama(precision), torch.randint(256, (2, 5)), []

    def count(graph):
        GemmPass(devices=ANYWHERE)(graph)
        calls.extend(node for node in graph.nodes if getattr(node.target, "namespace", "") == "tgemm")
        assert sum(node.target is torch.ops.aten.rsqrt.default for node in graph.nodes) == 1  # the embedding's

    compiled = torch.compile(model, options={"post_grad_custom_pre_pass": count}, dynamic=False)
    assert relative_error(compiled(ids, use_cache=False).logits, model(ids, use_cache=False).logits) < 2e-2
    # Some releases of transformers write the rotary angles as a product with a K of 1.
    assert len([call for call in calls if call.args[0].meta["val"].size(-1) > 1]) == 2 * 4 + 1


@pytest.mark.exhaustive
@torch.no_grad()
def test_a_decoder_layer_with_a_symbolic_number_of_rows_through_inductor(device):
    attended, x, *weights = decoder_inputs(Shape(1, 40, 384, 256))
    attended, x, calls = attended.view(2, 20, -1), x.view(2, 20, -1), []

    def count(graph):
        GemmPass(devices=ANYWHERE)(graph)
        calls.extend(node for node in graph.nodes if getattr(node.target, "namespace", "") == "tgemm")

    compiled = torch.compile(decoder_layer, options={"post_grad_custom_pre_pass": count})
    for tensor in (attended, x):
        torch._dynamo.mark_dynamic(tensor, (0, 1))
    for inputs in ((attended, x), (rand(3, 7, 256), rand(3, 7, 256))):
        assert_right(compiled(*inputs, *weights), decoder_layer, *inputs, *weights)
    assert len(calls) == 4


@needs_gpu
@torch.no_grad()
def test_through_inductor_a_decoder_layer_is_four_kernels():
    inputs = decoder_inputs(Shape(1, 8, 3072, 1024))
    compiled = torch.compile(decoder_layer, backend="tgemm", dynamic=False)
    assert_right(compiled(*inputs), decoder_layer, *inputs)
    assert len(kernels_of(lambda: compiled(*inputs))) == 4
