"""The ops under PyTorch's machinery: opcheck, torch.compile, export, autograd and autocast."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import torch_gemm
from tests.support import BF16, E4M3, F16, F32, I8, I32, assert_same, check, each, gemm, powers_of_two, whole

ops = torch.ops.tgemm


@pytest.fixture(autouse=True)
def _forget_compiled_functions():
    torch._dynamo.reset()


def backend_for(device):
    """Inductor's C++ compiles are slow on a small CPU, and add nothing around an opaque op."""
    return "inductor" if device == "cuda" else "aot_eager"


SAMPLES = {
    "plain": lambda: (ops.gemm, (whole(3, 9, 32), whole(32, 16)), {}),
    "vector": lambda: (ops.gemm, (whole(32), whole(32, 16), whole(16), whole(16)), {"alpha": 2, "beta": 0.5}),
    "fused": lambda: (
        ops.gemm,
        (whole(9, 32, dtype=I8), whole(32, 18, dtype=I8)),
        {"scale_a": powers_of_two(9), "zero_a": whole(1, dtype=I32), "activation": "swiglu", "out_format": "int4"},
    ),
    "out": lambda: (ops.gemm_out, (whole(16, 9).t(), whole(9, 32), whole(32, 16)), {"split_k": 2}),
    "reduce": lambda: (ops.reduce, (whole(3, 9, 16, dtype=F32),), {"bias": whole(16), "out_dtype": BF16}),
    "quantize": lambda: (ops.quantize, (whole(9, 32), I8), {}),
}


@each("sample", SAMPLES)
def test_opcheck(device, sample):
    op, arguments, options = SAMPLES[sample]()
    assert set(torch.library.opcheck(op.default, arguments, options).values()) == {"SUCCESS"}


def test_one_graph_serves_every_m(device):
    weight, bias, scale = whole(48, 64, dtype=I8), whole(48), powers_of_two(48)

    def layer(x):
        q, row_scale = torch_gemm.quantize(x, I8)
        return torch_gemm.gemm(q, weight.t(), bias=bias, scale_a=row_scale, scale_b=scale, activation="swiglu")

    counter = CompileCounterWithBackend(backend_for(device))
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (5, 2, 48, 64, 129, 2000):
        x = whole(m, 64)
        assert_same(compiled(x), layer(x))
    assert counter.frame_count == 1


def test_each_alpha_takes_effect(device):
    a, b = whole(8, 16), whole(16, 8)
    compiled = torch.compile(lambda alpha: gemm(a, b, alpha=alpha), backend=backend_for(device), fullgraph=True)
    for alpha in (2.0, 0.5, 4.0, 1.0, 3, 5):
        assert_same(compiled(alpha), check(a, b, alpha=alpha))


COMPUTED_FLOATS = {
    "alpha": lambda a, x: gemm(a, torch.ones_like(a), alpha=x),
    "beta": lambda a, x: torch_gemm.gemm(a * 0, a, a * 16, beta=x),
    "numbers": lambda a, x: gemm(a, torch.ones_like(a), epilogue="v1;y;number 0;mul 0 1", epilogue_numbers=[x]),
    "text": lambda a, x: torch_gemm.reduce(a[None] * 16, epilogue="v1;y;number 0;mul 0 1", epilogue_args=(x,)),
    "quantised": lambda a, x: torch_gemm.gemm_quant(a, torch.ones_like(a), alpha=x)[1] * 448,
    "out": lambda a, x: torch_gemm.gemm(a, torch.ones_like(a), alpha=x, out=torch.empty_like(a)),
}


@pytest.mark.exhaustive
@each("form", COMPUTED_FLOATS)
@each("dynamic", [None, True])
def test_inductor_s_code_follows_a_computed_float_also_from_its_cache(device, form, dynamic):
    for order in ((1.0, 2.0, 3.0, 4.0), (4.0, 3.0, 1.0)):
        torch.compiler.reset()
        compiled = torch.compile(lambda a, s: COMPUTED_FLOATS[form](a * s, s + 1), dynamic=dynamic, fullgraph=True)
        results = [compiled(torch.ones(16, 16), s)[0, 0].item() for s in order]
        assert results == pytest.approx([16 * s * (s + 1) for s in order])


def test_a_shared_quantisation_shows_in_no_result(device):
    def function(x):
        first, second = torch_gemm.quantize(x, I8), torch_gemm.quantize(x, I8)
        first[0].neg_()
        x.mul_(2)
        return *first, *second, *torch_gemm.quantize(x, I8), *torch_gemm.quantize(x, I8)

    x = whole(4, 16)
    results = torch.compile(function, backend=backend_for(device), fullgraph=True)(x.clone())
    for result, expected in zip(results, function(x), strict=True):
        assert_same(result, expected)
    assert len({result.data_ptr() for result in results}) == len(results)


def test_out_under_compile(device):
    def accumulate(c, a, b):
        torch_gemm.gemm(a, b, c, out=c)

    a, b, c = whole(8, 16), whole(16, 24), whole(8, 24)
    expected = gemm(a, b, c)
    torch.compile(accumulate, backend=backend_for(device), fullgraph=True)(c, a, b)
    assert_same(c, expected)


def test_export_with_a_dynamic_batch(device):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return gemm(x, weight.t(), activation="relu", out_dtype=F32, plan="sm90:tile=128x128")

    weight = whole(24, 16)
    program = torch.export.export(Layer(), (whole(5, 16), weight), dynamic_shapes=({0: torch.export.Dim("m")}, None))
    x = whole(70, 16)
    assert_same(program.module()(x, weight), Layer()(x, weight))


TRAINABLE = {
    "gemm": lambda weight: gemm(weight.new_ones(8, 16), weight),
    "gemm_out": lambda weight: torch_gemm.gemm(weight.new_ones(8, 16), weight, out=weight.new_ones(8, 24)),
    "gemm_quant": lambda weight: torch_gemm.gemm_quant(weight.new_ones(8, 16), weight)[1],
    "reduce": lambda weight: torch_gemm.reduce(weight.new_ones(2, 16, 24, dtype=F32), weight),
    "quantize": lambda weight: torch_gemm.quantize(weight, I8)[1],
}


@each("op", TRAINABLE)
@each("compiled", [False, True])
def test_a_trainable_weight_runs_forward_and_raises_backward(device, op, compiled):
    call = torch.compile(TRAINABLE[op], backend=backend_for(device), fullgraph=True) if compiled else TRAINABLE[op]
    weight = torch.nn.Parameter(whole(16, 24))
    result = call(weight)
    assert_same(result.detach(), TRAINABLE[op](weight.detach()))
    with pytest.raises(RuntimeError, match=f"tgemm::{op} is for inference"):
        result.sum().backward()


def by_dual_tensors(function, weight):
    with torch.no_grad(), forward_ad.dual_level():
        return function(forward_ad.make_dual(weight, weight))


DERIVATIVES = {
    "jvp": lambda function, weight: torch.func.jvp(function, (weight,), (weight,)),
    "jacfwd": lambda function, weight: torch.func.jacfwd(function)(weight),
    "linearize": lambda function, weight: torch.func.linearize(function, weight),
    "dual": by_dual_tensors,
    "grad": lambda function, weight: torch.func.grad(lambda x: function(x).sum())(weight),
    "jacrev": lambda function, weight: torch.func.jacrev(function)(weight),
    "double_backward": lambda function, weight: torch.autograd.functional.jvp(function, weight, weight),
}


@each("op", TRAINABLE)
@each("way", DERIVATIVES)
def test_every_way_to_differentiate_raises(op, way):
    with pytest.raises(RuntimeError, match=f"tgemm::{op} is for inference"):
        DERIVATIVES[way](TRAINABLE[op], whole(16, 24))


def test_inference_mode(device):
    with torch.inference_mode():
        a, b, out = whole(8, 16), whole(16, 24), whole(8, 24)
        assert_same(torch_gemm.gemm(a, b, out=out), check(a, b))


@each("dtype", [BF16, F16])
def test_autocast_casts_float_operands_and_nothing_else(device, dtype):
    a, b, bias = torch.randn(8, 16), torch.randn(16, 24).to(F16), torch.randn(24)
    with torch.autocast(device, dtype):
        of_floats, of_bytes = gemm(a, b, bias=bias), gemm(a.to(E4M3), b.to(E4M3), out_dtype=F32)
    assert_same(of_floats, gemm(a.to(dtype), b.to(dtype), bias=bias))
    assert_same(of_bytes, gemm(a.to(E4M3), b.to(E4M3), out_dtype=F32))
    with torch.autocast(device, dtype):
        assert gemm(a, a.t(), autocast=False).dtype == F32


@pytest.mark.exhaustive
def test_an_aot_inductor_package_keeps_its_types_under_autocast(device, tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return gemm(x, x.t()).cumsum(0)

    x = whole(8, 64, dtype=F32, limit=99)
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(Layer(), (x,)), package_path=f"{tmp_path}/m.pt2"
    )
    with torch.autocast(device, BF16):
        result = torch._inductor.aoti_load_package(path)(x)
    assert_same(result, Layer()(x))
