"""A quantised weight reads as its values, and no write to it is lost."""

import copy
import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import BF16, F16, F32, assert_same, each
from tests.support.small_models import GatedMlp, assert_near, ops_in, rows
from torch_gemm import calibrate, convert
from torch_gemm.formats import PRECISIONS
from torch_gemm.nn import Experts, Linear


def layer_of(precision="int4_weight"):
    return Linear(256, 96, dtype=BF16, precision=precision)


@each("precision", PRECISIONS)
def test_it_looks_like_the_float_weight(device, precision):
    layer = layer_of(precision)
    weight, values = layer.weight, layer.dequantized().to(BF16)
    assert ops_in(lambda: (weight.shape, weight.dtype, weight.device, weight.t(), weight[3])) == []
    assert (weight.shape, weight.dtype, weight.device.type) == ((96, 256), BF16, device)
    assert isinstance(weight, nn.Parameter)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    for read in (torch.clone, torch.abs, lambda w: w.float(), lambda w: torch.cat([w, w]), lambda w: w[[5, 1]]):
        assert type(read(weight)) is torch.Tensor
        assert_same(read(weight), read(values))
    assert weight.tolist() == values.tolist()
    assert all(type(tensor) is torch.Tensor for tensor in layer.state_dict().values())


def test_a_calibrated_weight_reads_in_the_original_s_units():
    model = GatedMlp()
    expected = model.down_proj.weight.detach()
    assert_near(calibrate(convert(model, "int8"), [rows(64)]).down_proj.weight.clone(), expected, "int8")


def test_experts_read_as_their_values(device):
    layer = Experts.from_float(rows(3, 64), rows(3, 256, width=32), "int4_weight")
    for weight, values in zip((layer.gate_up_proj, layer.down_proj), layer.dequantized(), strict=True):
        assert_same(weight[1].clone(), values[1].to(BF16))
        with pytest.raises(RuntimeError, match="tgemm: a quantised weight is read-only"):
            weight[1].zero_()


VIEWS = [
    lambda w: w.transpose(0, -1),
    lambda w: w[1:],
    lambda w: w[..., ::2],
    lambda w: w[None],
    lambda w: w.data,
    lambda w: w.detach(),
    lambda w: w.chunk(2)[-1],
    lambda w: w.expand(2, *w.shape),
    lambda w: w.unflatten(-1, (1, -1)),
]


@each("seed", range(20))
@each("inference", [False, True])
def test_any_view_of_a_view_has_the_values_and_is_read_only(seed, inference):
    layer = layer_of()
    weight, values = layer.weight, layer.dequantized().to(BF16)
    with torch.inference_mode(inference):
        for view in random.Random(seed).choices(VIEWS, k=4):
            weight, values = view(weight), view(values)
        assert_same(weight.clone(), values)
        with pytest.raises(RuntimeError, match="tgemm: a quantised weight is read-only"):
            weight.add_(1)


WRITES = {
    "an element": lambda layer: layer.weight.__setitem__((0, 0), 1),
    "copy_": lambda layer: layer.weight.copy_(rows(96)),
    "data": lambda layer: setattr(layer.weight, "data", rows(96)),
    "out": lambda layer: torch.add(rows(96), 1, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_(list(layer.parameters()), 2),
    "init": lambda layer: layer.reset_parameters(),
    "a vector": lambda layer: nn.utils.vector_to_parameters(torch.zeros(96 * 257, dtype=BF16), layer.parameters()),
    "a scale": lambda layer: setattr(layer, "weight_scale", layer.weight_scale * 2),
}


@each("write", WRITES)
@torch.no_grad()
def test_a_write_raises_and_changes_nothing(write):
    layer, x = layer_of(), rows(4)
    expected = layer(x)
    with pytest.raises(RuntimeError, match="tgemm: "):
        WRITES[write](layer)
    assert_same(layer(x), expected)


@torch.no_grad()
def test_a_whole_weight_replaces_it():
    layer, other, x = layer_of(), layer_of(), rows(4)
    layer.bias = other.bias
    layer.weight.copy_(other.weight)
    assert_same(layer(x), other(x))
    layer.weight = nn.Parameter(rows(96))
    assert layer.precision is None
    assert_near(layer(x), F.linear(x, layer.weight, layer.bias))


@each("precision", ["int8", "fp8_block", "int4_weight", "nvfp4_weight"])
@each("inference", [False, True])
def test_a_parent_s_own_product_reads_the_stored_bytes(device, precision, inference):
    layer, x = layer_of(precision), rows(2, 5)
    weight, values = layer.weight, layer.dequantized().to(BF16)
    products = [lambda w: F.linear(x, w, layer.bias), lambda w: x @ w.t(), lambda w: w @ x[0].t()]
    with torch.inference_mode(inference), torch.profiler.profile() as profile:
        results = [product(weight) for product in products]
    assert sum(event.name == "tgemm::gemm" and event.cpu_parent.name != event.name for event in profile.events()) == 3
    for result, product in zip(results, products, strict=True):
        assert_near(result, product(values))


def test_a_module_s_cast_changes_the_type_that_it_reads_as():
    layer = layer_of()
    weight, values = layer.weight, layer.dequantized()
    for dtype in (F16, F32):
        assert layer.to(dtype).weight is weight
        assert_same(weight.clone(), values.to(dtype))


def test_parameters_can_be_saved_and_called_with():
    layer, file, x = layer_of(), io.BytesIO(), rows(4)
    torch.save(dict(copy.deepcopy(layer).named_parameters()), file)
    file.seek(0)
    assert_same(torch.func.functional_call(layer_of(), torch.load(file), (x,)), layer(x))
    with pytest.raises(RuntimeError, match="tgemm: "):
        torch.func.functional_call(layer, layer.state_dict(), (x,))


def test_a_single_layer_refuses_floats():
    with pytest.raises(RuntimeError, match="tgemm: weight is floats, and the layer is 'int4_weight'"):
        layer_of().load_state_dict(layer_of(None).state_dict())
