"""A layer with 8-bit inputs takes few rows in their 16 bits, with no launch to quantise them."""

import copy

import torch

from tests.support import F16, F32, assert_same, each, kernels_of, needs_gpu, relative_error
from tests.support.small_models import GatedMlp, ops_in, rows
from torch_gemm import calibrate, convert
from torch_gemm.formats.inputs import FEW_ROWS
from torch_gemm.nn import Linear

each_with_8_bit_inputs = each("precision", ["fp8", "int8", "fp8_block", "int4_fp8", "mxfp4_fp8"])


def layer_in(precision, dtype=torch.bfloat16, **options):
    return Linear(384, 200, dtype=dtype, precision=precision, **options).requires_grad_(False)


@each_with_8_bit_inputs
@each("dtype", [torch.bfloat16, F16])
def test_few_rows_are_one_product_and_the_more_accurate(device, precision, dtype):
    layer, many = layer_in(precision, dtype), rows(FEW_ROWS + 1, width=384, dtype=dtype)
    few = many[:FEW_ROWS].view(4, -1, 384)
    assert (ops_in(layer, few), ops_in(layer, many)) == (["gemm"], ["quantize", "gemm"])
    exact = many[:FEW_ROWS].double() @ layer.dequantized().double().t() + layer.bias
    error = relative_error(layer(few).flatten(0, 1), exact)
    assert error < min(4e-3, relative_error(layer(many)[:FEW_ROWS], exact))


@each_with_8_bit_inputs
def test_under_batch_invariant_few_rows_are_quantised_like_many(device, precision):
    layer, x = layer_in(precision, batch_invariant=True), rows(100, width=384)
    assert_same(layer(x[:3]), layer(x)[:3])


def test_float32_rows_are_quantised_as_a_cast_would_be_a_launch_too():
    assert ops_in(layer_in("int8", F32), rows(2, width=384, dtype=F32)) == ["quantize", "gemm"]


@each("case", [("fp8", False), ("fp8", True), ("int8", True), ("fp8_block", False)])
@torch.no_grad()
def test_an_mlp_is_two_products_and_keeps_a_nan_to_its_row(device, case):
    (precision, calibrated), original, x = case, GatedMlp(), rows(4)
    model = convert(copy.deepcopy(original), precision)
    if calibrated:
        calibrate(model, [rows(200)])
    assert ops_in(model, x) == ["gemm", "gemm"]
    expected = model(x)
    assert relative_error(expected, original(x)) < 0.06
    x[2, 5], expected[2] = torch.nan, torch.nan
    assert_same(model(x), expected)


@torch.no_grad()
def test_a_symbolic_number_of_rows_is_one_graph_that_quantises():
    graphs = []
    compiled = torch.compile(layer_in("fp8"), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for count in (5, 100):
        x = rows(count, width=384)
        torch._dynamo.mark_dynamic(x, 0)
        compiled(x)
    assert ["quantize" in graph.code for graph in graphs] == [True]


@needs_gpu
@each_with_8_bit_inputs
def test_one_token_is_one_kernel(precision):
    layer, x = Linear(1024, 1024, dtype=torch.bfloat16, precision=precision), rows(1, width=1024)
    assert len(kernels_of(lambda: layer(x))) == 1
