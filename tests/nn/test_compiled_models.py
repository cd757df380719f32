"""Converted models under torch.compile, export, AOTInductor, FlopCounterMode and the profiler."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.export import Dim, export
from torch.utils.flop_counter import FlopCounterMode

import torch_gemm
from tests.support import BF16, E4M3, F16, F32, I8, U8, assert_same, each, gemm, meta, needs_gpu, whole
from tests.support.small_models import (
    CONFIGS,
    GatedMlp,
    assert_near,
    each_8_bits,
    each_precision,
    fused_activations,
    logits,
    rows,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert
from torch_gemm.nn import Linear

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()


def small_llama(precision):
    model = convert(transformer(num_hidden_layers=1), precision)
    return calibrate(model, [tokens()]) if precision == "int8" else model


@pytest.mark.exhaustive
@each_precision
@pytest.mark.usefixtures("always_quantizing")
def test_a_transformer_is_one_graph_at_every_length(device, precision):
    model = small_llama(precision)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for ids, stance in ((tokens(2, 9), "default"), (tokens(3, 40), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_near(logits(compiled, ids), logits(model, ids))


@pytest.mark.exhaustive
@each("kind", CONFIGS)
@each("precision", [None, "int8"])
def test_every_architecture_is_one_graph_and_exports(kind, precision):
    model, ids = convert(transformer(kind), precision), tokens()
    if precision and fused_activations(model):
        calibrate(model, [ids])
    expected = logits(model, ids)
    assert_same(logits(torch.compile(model, backend="eager", fullgraph=True), ids), expected)
    assert_same(logits(export(model, (ids,)).module(), ids), expected)


class Projections(torch.nn.Module):
    def __init__(self, *precisions):
        super().__init__()
        self.layers = torch.nn.ModuleList(Linear(256, 64, dtype=BF16, precision=name) for name in precisions)

    def forward(self, x):
        return [layer(x) for layer in self.layers]


@torch.no_grad()
def quantisations_under_inductor(function, x):
    results, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), x)
    for actual, expected in zip(results, function(x), strict=True):
        assert_same(actual, expected)
    return code.count("= torch.ops.tgemm.quantize.default(")


@each_8_bits
@pytest.mark.usefixtures("always_quantizing")
def test_layers_with_one_input_quantise_it_once(device, precision):
    assert quantisations_under_inductor(Projections(precision, precision, precision), rows(5)) == 1


@pytest.mark.usefixtures("always_quantizing")
def test_a_quantisation_that_differs_is_not_shared():
    model = Projections("fp8", "int8", "fp8_block")
    assert quantisations_under_inductor(lambda x: [*model(x), *torch_gemm.quantize(x, I8)], rows(5)) == 3


@needs_gpu
@each_precision
def test_reduce_overhead_replays_a_graph(precision):
    if torch.cuda.get_allocator_backend() == "pluggable":
        pytest.skip("graph capture needs an allocator with pools")
    model = convert(GatedMlp(), precision)
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    torch._dynamo.utils.counters.clear()
    with torch.no_grad():
        for x in rows(4, 16):
            assert_same(compiled(x), model(x))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@each_precision
@pytest.mark.exhaustive
def test_export_with_a_dynamic_batch_and_length(device, precision):
    model, ids = small_llama(precision), tokens(3, 40)
    program = export(model, (tokens(),), dynamic_shapes=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert_same(logits(program.module(), ids), logits(model, ids))


class EveryDtypeArgument(torch.nn.Module):
    def __init__(self):
        super().__init__()
        precisions = "int8", "fp8_block", None, "nvfp4_weight", "int4_fp8"
        self.mlps = torch.nn.ModuleList(convert(GatedMlp(hidden=328), precision) for precision in precisions)
        calibrate(self.mlps[0], [rows(8)])

    def forward(self, x):
        products = [gemm(x, x.t(), out_dtype=dtype) for dtype in (F32, F16, U8)]
        reduced = torch_gemm.reduce(products[0][None], activation="relu", out_dtype=BF16)
        blocks = torch_gemm.gemm_quant(x, x.t(), out_dtype=I8)
        return *(mlp(x) for mlp in self.mlps), *products, reduced, *blocks, *torch_gemm.quantize(x, E4M3)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("always_quantizing")
def test_aot_inductor_gets_each_dtype_right(tmp_path):
    model, x = EveryDtypeArgument(), whole(19, 256)
    with torch.no_grad():
        program = export(model, (rows(8),), dynamic_shapes=({0: Dim("rows", min=2, max=128)},))
        path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    for actual, expected in zip(torch._inductor.aoti_load_package(path)(x), model(x), strict=True):
        assert_same(actual, expected)


@each("precision", [None, *torch_gemm.formats.PRECISIONS])
def test_a_layer_is_exported_by_itself(precision):
    layer, x = Linear(256, 32, dtype=BF16, precision=precision), rows(3)
    assert_same(export(layer, (x,)).module()(x), layer(x))


def test_a_calibrated_layer_is_exported_by_itself():
    model = convert(torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 32)), "int8")
    calibrate(model, [x := rows(3)])
    assert_same(export(model[2], (x,)).module()(x), model[2](x))


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


@each_precision
def test_a_converted_model_has_the_originals_flops(precision):
    model, ids = transformer(), tokens()
    expected = flops(logits, model, ids)
    assert flops(logits, convert(model, precision), ids) == expected > 0


@each("shapes", [((5, 8), (8, 6)), ((3, 1, 5, 8), (2, 8, 6)), ((1, 8), (8, 6)), ((0, 8), (8, 6))])
def test_the_flops_are_those_of_matmul(shapes):
    a, b = (meta(*shape) for shape in shapes)
    assert flops(gemm, a, b) == flops(torch_gemm.gemm, a, b, out=a @ b) == flops(torch.matmul, a, b)


def test_the_flops_of_vectors_and_packed_operands():
    assert flops(gemm, meta(8), meta(8)) == 2 * 8
    assert flops(gemm, meta(5, 32, dtype=U8), meta(32, 6, dtype=U8), a_format="int4", b_format="int4") == 2 * 5 * 6 * 64
    assert flops(gemm, meta(2, 5, 32, dtype=I8), meta(2, 96, 32, dtype=I8), interleave=32) == 2 * 5 * 96 * 64


@needs_gpu
def test_the_profiler_names_each_kernels_work():
    model, x = convert(GatedMlp(), "fp8"), rows(48)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(x)
        torch.cuda.synchronize()
    names = [event.key for event in profile.key_averages() if event.key.startswith("tgemm_")]
    for words in (("quantize", "bf16", "e4m3"), ("e4m3", "gated_silu", "to_bf16")):
        assert any(all(word in name for word in words) for name in names), names
