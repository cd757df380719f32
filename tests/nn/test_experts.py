"""nn.Experts, against float64 and bit for bit."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import torch_gemm
from tests.support import (
    BF16,
    F16,
    F32,
    F64,
    I32,
    assert_same,
    each,
    kernels_of,
    needs_gpu,
    powers_of_two,
    reference,
    relative_error,
    whole,
)
from torch_gemm.formats import PRECISIONS
from torch_gemm.nn import Experts, Linear
from torch_gemm.nn.functional import products_in_steps

EVERY_PRECISION = [None, *PRECISIONS]
HIDDEN, INNER = 256, 128


def clamped_swiglu(y):
    gate, up = y[..., ::2].clamp(max=7), y[..., 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def exact_gate(y):
    gate, up = y.chunk(2, -1)
    return gate.clamp(-1, 1) * up.clamp(-1, 1)


def weights_of(experts=8, hidden=HIDDEN, inner=INNER, dtype=BF16):
    gate_up, down = (
        torch.randn(experts, 2 * inner, hidden) / hidden**0.5,
        torch.randn(experts, hidden, inner) / inner**0.5,
    )
    return gate_up.to(dtype), down.to(dtype)


def inputs_of(tokens, experts=8, top_k=2, hidden=HIDDEN, dtype=BF16):
    top = torch.randn(tokens, experts).topk(top_k)
    return torch.randn(tokens, hidden, dtype=dtype), top.indices, top.values.softmax(-1)


def tolerance_of(layer):
    return 6e-2 if layer.format.granularity else 8e-3


def assert_near(layer, inputs, **options):
    result = layer(*inputs)
    assert result.dtype == inputs[0].dtype
    assert relative_error(result, reference.experts(*inputs, *layer.dequantized(), **options)) < tolerance_of(layer)


@each("precision", EVERY_PRECISION)
def test_every_precision(device, precision):
    gate_up, down = weights_of()
    layer = Experts.from_float(gate_up, down, precision)
    for ours, original in zip(layer.dequantized(), (gate_up, down), strict=True):
        assert relative_error(ours, original) < 0.15
    for tokens in (1, 3, 300):
        assert_near(layer, inputs_of(tokens))


@each("precision", [None, "fp8_block", "mxfp4_weight"])
def test_gpt_oss_s_biases_columns_and_activation(device, precision):
    options = {"gate_up_bias": torch.randn(8, 640), "down_bias": torch.randn(8, 320), "activation": clamped_swiglu}
    layer = Experts.from_float(*weights_of(hidden=320, inner=320), precision, **options)
    for tokens in (1, 200):
        assert_near(layer, inputs_of(tokens, top_k=4, hidden=320), **options)


@each("dtype", [BF16, F16, F32, F64])
@each("case", [(1, 8, 4), (1, 64, 20), (4, 64, 2), (9, 8, 3), (2500, 1000, 2), (700, 1, 1)])
def test_small_whole_numbers_are_exact(device, dtype, case):
    tokens, experts, top_k = case
    gate_up, down = whole(experts, 32, 24, dtype=dtype), whole(experts, 24, 16, dtype=dtype)
    # Ids repeat, and some lie outside the experts. Those have weights that would show.
    ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=I32 if dtype == F16 else torch.int64)
    weights = torch.where((ids >= 0) & (ids < experts), powers_of_two(tokens, top_k, dtype=dtype), torch.nan)
    x, options = (
        whole(tokens, 24, dtype=dtype),
        {"activation": exact_gate, "down_bias": whole(experts, 24, dtype=dtype)},
    )
    result = Experts.from_float(gate_up, down, **options)(x, ids, weights)
    assert_same(result, reference.experts(x, ids, weights, gate_up, down, **options).to(dtype))


@each("tokens", [1, 50])
def test_a_token_without_experts_is_zero_and_an_unused_expert_of_nan_stays_out(device, tokens):
    gate_up, down = weights_of()
    gate_up[0] = down[0] = torch.nan
    layer = Experts.from_float(gate_up, down)
    x, _, weights = inputs_of(tokens)
    for outside in (-1, 8, 2**32 + 1):
        assert not layer(x, torch.full((tokens, 2), outside), weights).any()
    assert_near(layer, (x, torch.tensor([[7, -1]]).expand(tokens, 2), weights))


def test_no_tokens_and_no_choices(device):
    layer = Experts.from_float(*weights_of(), "fp8")
    x, ids, weights = inputs_of(3)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)
    assert_same(layer(x, ids[:, :0], weights[:, :0]), torch.zeros_like(x))


def test_any_strides_give_the_same_bits(device):
    layer = Experts.from_float(*weights_of())
    inputs = inputs_of(20)
    assert_same(layer(*(each.t().contiguous().t() for each in inputs)), layer(*inputs))


@each("precision", [None, "fp8", "fp8_block", "int4_weight"])
def test_batch_invariant_tokens_have_the_same_bits_alone(device, precision):
    layer = Experts.from_float(*weights_of(16, 512, 256), precision, batch_invariant=True)
    inputs = inputs_of(1500 if device == "cuda" else 12, 16, 4, 512)
    together = layer(*inputs)
    for tokens in (1, 2, 9, 200):
        alone = layer(*(each[:tokens] for each in inputs))
        assert alone.equal(together[:tokens]) or (device == "cpu" and relative_error(alone, together[:tokens]) < 1e-2)


@each("precision", [None, "int8", "int4_fp8", "nvfp4_weight"])
def test_the_steps_one_by_one_give_the_single_call_s_bits(device, precision):
    layer = Experts.from_float(*weights_of(), precision, batch_invariant=True)
    inputs = inputs_of(40)
    assert_same(products_in_steps()(layer)(*inputs), layer(*inputs))


def test_a_long_input_goes_in_slices(device):
    layer = Experts.from_float(whole(4, 16, 8), whole(4, 8, 8), activation=exact_gate)
    inputs = whole(70_001, 8), torch.randint(4, (70_001, 4)), powers_of_two(70_001, 4)
    expected = reference.experts(*inputs, *layer.dequantized(), exact_gate).to(BF16)
    assert_same(layer(*inputs), expected)
    assert_same(products_in_steps()(layer)(*inputs), expected)


@needs_gpu
@each("sizes", [(4096, 256), (512, 2047), (1001, 1000)])
def test_the_workspace_stays_under_a_gibibyte(sizes):
    layer = Experts.from_float(*weights_of(8, *sizes))
    inputs = inputs_of(40_000, 8, 8, sizes[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = layer(*inputs)
    assert torch.cuda.max_memory_allocated() - before - result.nbytes < 1 << 30
    assert relative_error(result[-9:], reference.experts(*(x[-9:] for x in inputs), *layer.dequantized())) < 8e-3


@needs_gpu
@each("precision", EVERY_PRECISION)
def test_one_token_takes_at_most_three_launches(precision):
    layer, inputs = Experts.from_float(*weights_of(), precision), inputs_of(1, top_k=4)
    assert len(kernels_of(lambda: layer(*inputs))) == (3 if layer.format.granularity else 2)


@needs_gpu
@each("tokens", [1, 4, 700])
def test_a_graph_follows_the_routing_and_repeats_its_bits(tokens):
    layer, inputs = Experts.from_float(*weights_of(64)), inputs_of(tokens, 64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(*inputs)
    for _ in range(30):
        inputs[1].random_(-1, 65)
        graph.replay()
        assert_same(result, layer(*inputs))


@each("precision", [None, "fp8_block", "int4_weight"])
@each("activation", ["swiglu", clamped_swiglu])
def test_one_compiled_graph_serves_every_number_of_tokens(device, precision, activation):
    torch.compiler.reset()
    layer, graphs = Experts.from_float(*weights_of(), precision, activation=activation), []
    compiled = torch.compile(
        layer, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    for tokens in (5, 3, 70):
        inputs = inputs_of(tokens)
        assert_same(compiled(*inputs), layer(*inputs))
    assert len(graphs) == 1


@each("precision", [None, "fp8", "int4_weight"])
def test_an_exported_program_runs_after_it_is_saved(device, precision):
    layer = Experts.from_float(*weights_of(), precision, activation=clamped_swiglu)
    tokens, file = {0: torch.export.Dim("tokens")}, io.BytesIO()
    torch.export.save(torch.export.export(layer, inputs_of(5), dynamic_shapes=[tokens] * 3), file)
    inputs = inputs_of(33)
    assert_same(torch.export.load(file).module()(*inputs), layer(*inputs))


@each("precision", EVERY_PRECISION)
def test_state_dicts_copies_and_casts(device, precision):
    layer, other = (
        Experts.from_float(*weights_of(), precision, down_bias=torch.randn(8, HIDDEN, dtype=BF16)) for _ in range(2)
    )
    inputs, file = inputs_of(7), io.BytesIO()
    assert all(tensor.is_contiguous() for tensor in layer.state_dict().values())
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    file.seek(0)
    for same in (
        other,
        copy.deepcopy(layer),
        torch.load(file, weights_only=False),
        copy.deepcopy(layer).float().bfloat16(),
    ):
        assert next(same.parameters()).dtype == BF16
        assert_same(same(*inputs), layer(*inputs))


def test_a_state_dict_brings_its_own_groups():
    layer, other = (Experts.from_float(*weights_of(), "int4_weight", group_size=size) for size in (32, 128))
    other.load_state_dict(layer.state_dict())
    inputs = inputs_of(7)
    assert_same(other(*inputs), layer(*inputs))


@each(
    "pair", [(None, "fp8"), ("fp8", None), ("fp8", "fp8_block"), ("fp8", "fp8_weight"), ("int4_weight", "mxfp4_weight")]
)
def test_a_state_dict_of_another_precision_is_refused_with_nothing_written(pair):
    given, layer = (Experts.from_float(*weights_of(), precision) for precision in pair)
    before = layer.dequantized()
    with pytest.raises(RuntimeError, match="tgemm: gate_up_proj"):
        layer.load_state_dict(given.state_dict(), strict=False)
    assert all(map(torch.equal, before, layer.dequantized()))


def gptq(n, k, shuffled):
    groups = torch.arange(k, dtype=I32) // 32
    return {
        "qweight": torch.randint(-(2**31), 2**31, (k // 8, n), dtype=I32),
        "qzeros": torch.randint(-(2**31), 2**31, (k // 32, n // 8), dtype=I32)
        if shuffled
        else torch.full((k // 32, n // 8), 0x77777777, dtype=I32),
        "scales": (torch.rand(k // 32, n) / 50).half(),
        "g_idx": groups[torch.randperm(k)] if shuffled else groups,
    }


def test_published_experts_that_differ_in_order_and_zero_points_keep_their_values(device):
    parts = [[gptq(n, k, shuffled) for shuffled in (False, True, True)] for n, k in ((128, 96), (96, 64))]
    stacks = [{name: torch.stack([each[name] for each in part]) for name in part[0]} for part in parts]
    layer = Experts.from_quantized(*stacks, checkpoint_format="gptq")
    for ours, part in zip(layer.dequantized(), parts, strict=True):
        assert_same(
            ours, torch.stack([Linear.from_quantized(**x, checkpoint_format="gptq").dequantized() for x in part])
        )
    for tokens in (1, 40):
        assert_near(layer, inputs_of(tokens, 3, hidden=96))


def test_from_quantized_takes_floats():
    gate_up, down = weights_of()
    layer, inputs = Experts.from_quantized({"weight": gate_up}, {"weight": down}), inputs_of(4)
    assert_same(layer(*inputs), Experts.from_float(gate_up, down)(*inputs))


@each("precision", [None, "fp8", "int4_weight"])
def test_autocast_and_float32(device, precision):
    layer, inputs = Experts.from_float(*weights_of(dtype=F32), precision), inputs_of(6, dtype=F32)
    assert_near(layer, inputs)
    with torch.autocast(device, BF16):
        result = layer(*inputs)
    assert result.dtype == BF16
    assert relative_error(result, layer(*inputs)) < tolerance_of(layer)


def test_a_backward_raises(device):
    layer = Experts.from_float(*map(torch.nn.Parameter, weights_of()))
    with pytest.raises(RuntimeError, match="has no backward"):
        layer(*inputs_of(3)).sum().backward()


@each(
    "case",
    [
        (lambda x, ids, weights: (x[:, :-8], ids, weights), "with the same K"),
        (lambda x, ids, weights: (x[1:], ids, weights), r"expected \[tokens, H\] and \[tokens, top_k\]"),
        (lambda x, ids, weights: (x, ids.float(), weights), "expert_ids is float32"),
        (lambda x, ids, weights: (x, ids, weights[:, :1]), "expert_weights has shape"),
        (lambda x, ids, weights: (x, ids, ids), "expert_weights is int64"),
    ],
)
def test_bad_inputs_are_refused(device, case):
    change, message = case
    with pytest.raises(RuntimeError, match=message):
        Experts.from_float(*weights_of())(*change(*inputs_of(4)))


def test_bad_layers_are_refused():
    gate_up, down = weights_of()
    with pytest.raises(ValueError, match=r"expected gate_up to be \[8, 128, 256\] for 'relu'"):
        Experts.from_float(gate_up, down, activation="relu")
    with pytest.raises(ValueError, match="bias has shape"):
        Experts.from_float(gate_up, down, down_bias=torch.zeros(HIDDEN))
    with pytest.raises(RuntimeError, match="calls softmax"):
        Experts.from_float(gate_up, down, activation=lambda y: F.softmax(y, -1))
    with pytest.raises(RuntimeError, match="there are 4097 experts, expected 1 to 4096"):
        Experts.from_float(*weights_of(4097, 2, 1))(*inputs_of(2, hidden=2))


@needs_gpu
@each("precision", [None, "fp8_block"])
def test_after_warmup_no_number_of_tokens_needs_a_kernel(precision):
    layer = Experts.from_float(*weights_of(32, 384, 256, F16), precision, activation="geglu")
    torch_gemm.warmup(layer, 600)
    before = torch_gemm.cache_info()
    for tokens in (*range(1, 20), 47, 130, 333, 600):
        for top_k in (2, 6):
            layer(*inputs_of(tokens, 32, top_k, 384, F16))
    assert torch_gemm.cache_info() == before
