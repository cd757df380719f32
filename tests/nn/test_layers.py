"""torch_gemm.nn.Linear on its own."""

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from tests.support import BF16, E4M3, E5M2, F16, F32, F64, I8, assert_same, each, powers_of_two, reference, whole
from tests.support.small_models import assert_near, each_8_bits, each_precision, ops_in, rows
from torch_gemm.nn import Linear


def float_layer(outputs=320, inputs=256, bias=True):
    return torch.nn.Linear(inputs, outputs, bias, dtype=BF16)


@each_precision
@each("activation", [None, "relu", "gelu_tanh", "swiglu"])
@pytest.mark.usefixtures("always_quantizing")
def test_a_layer_is_the_linear_layer_and_its_activation(device, precision, activation):
    original, x = float_layer(), rows(2, 7)
    layer = Linear.from_float(original, precision, activation=activation)
    expected = reference.gemm(x, original.weight.t(), bias=original.bias, activation=activation)
    assert_near(layer(x), expected, precision)
    assert (layer.in_features, layer.out_features) == (256, expected.size(-1))
    assert ops_in(layer, x) == (["quantize", "gemm"] if precision else ["gemm"])


@each_precision
def test_conv1d_gives_what_the_transposed_linear_layer_gives(device, precision):
    linear, conv, x = float_layer(), Conv1D(320, 256), whole(5, 256)
    linear.weight.data = whole(320, 256)
    conv.weight.data, conv.bias.data = linear.weight.t().contiguous(), linear.bias
    assert_same(Linear.from_float(conv, precision)(x), Linear.from_float(linear, precision)(x))


@each_precision
def test_the_input_may_have_any_shape_and_strides(device, precision):
    layer, x = Linear.from_float(float_layer(), precision, batch_invariant=True), rows(6)
    expected = layer(x)
    assert_same(layer(x.t().contiguous().t()), expected)
    assert_same(layer(x[::2]), expected[::2])
    assert_same(layer(x.view(3, 1, 2, 256)), expected.view(3, 1, 2, 320))
    assert_near(layer(x[4]), expected[4])
    assert layer(x[:0]).shape == (0, 320)


@each_8_bits
def test_a_large_weight_is_quantised_in_pieces_as_it_is_whole(precision):
    original = float_layer(1500, 700)
    layer = Linear.from_float(original, precision)
    granularity = "tile" if precision == "fp8_block" else "row"
    values, scale = reference.quantize(original.weight.detach(), layer.weight.codes.dtype, granularity)
    assert_same(layer.weight.codes, values)
    assert_same(layer.weight_scale, scale)


@each_precision
def test_a_new_layer_starts_from_pytorchs_initial_weights(precision):
    layer, x = Linear(256, 320, dtype=BF16, precision=precision), rows(4)
    torch.manual_seed(0)
    assert_near(layer(x), float_layer()(x), precision)


@each_8_bits
@each("dtype", [F16, F32, F64])
@pytest.mark.usefixtures("always_quantizing")
def test_a_cast_reaches_the_bias_alone(precision, dtype):
    layer = Linear.from_float(float_layer(), precision)
    weight, scale, expected = layer.weight.codes.clone(), layer.weight_scale.clone(), layer(x := rows(4))
    layer.to(dtype)
    assert_same(layer.weight.codes, weight)
    assert_same(layer.weight_scale, scale)
    assert layer.bias.dtype == layer.weight.dtype == dtype
    assert_near(layer(x.to(dtype)), expected.to(dtype))


@each_8_bits
def test_a_move_with_a_cast_keeps_the_stored_types(precision):
    layer = Linear.from_float(float_layer(), precision)
    before = {name: tensor.dtype for name, tensor in layer.state_dict().items()}
    after = layer.to("meta", F16).state_dict()
    assert {name: tensor.dtype for name, tensor in after.items()} == before | {"bias": F16}
    assert all(tensor.is_meta for tensor in after.values())


@each_precision
def test_under_autocast_the_result_has_its_type(device, precision):
    original, x = float_layer().float(), rows(4, dtype=F32)
    layer = Linear.from_float(original, precision)
    with torch.autocast(device, F16):
        assert_near(layer(x), original(x), precision)


def test_an_int8_layer_does_not_wrap(device):
    mean = torch.nn.Linear(3 * 224 * 224, 1, bias=False)
    torch.nn.init.constant_(mean.weight, 1 / mean.in_features)
    torch.testing.assert_close(Linear.from_float(mean, "int8")(torch.ones(2, mean.in_features)), torch.ones(2, 1))


def exact_input(width):
    """Each block's largest value is e4m3's, so quantising it loses nothing."""
    x = whole(5, width, dtype=F32)
    x[:, ::128] = 448
    return x


def published(outputs, inputs, scale_shape):
    weight, scale = (
        whole(outputs, inputs, dtype=E4M3),
        powers_of_two(*scale_shape) if scale_shape else torch.tensor(4.0),
    )
    by_block = len(scale_shape) == 2 and scale_shape[0] not in (1, outputs)
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs, :inputs] if by_block else scale
    return weight, scale, weight.double() * (spread if by_block else spread.reshape(-1, 1))


@each("scale_shape", [(), (1,), (1, 1), (576,), (576, 1), (5, 4)])
@each("name", ["weight_scale", "weight_scale_inv"])
def test_a_published_scale_multiplies_the_weight(device, scale_shape, name):
    weight, scale, meant = published(576, 400, scale_shape)
    bias, x = whole(576), exact_input(400)
    layer = Linear.from_quantized(weight.t().contiguous().t(), bias=bias, **{name: scale.to(BF16)})
    assert layer.precision == ("fp8_block" if scale_shape == (5, 4) else "fp8")
    assert_same(layer.dequantized(), meant.float())
    assert_same(layer(x), (x.double() @ meant.t() + bias).float())


@each("width", [136, 192, 256, 320])
@each("in_blocks", [True, False])
def test_joined_halves_keep_their_scales_at_any_width(device, width, in_blocks):
    halves = [published(width, 400, (-(-width // 128), 4) if in_blocks else ()) for _ in range(2)]
    # silu is the identity at such gates.
    biases = torch.full((width,), 2.0**15), torch.zeros(width)
    gate, up = (Linear.from_quantized(*half[:2], bias) for half, bias in zip(halves, biases, strict=True))
    x = exact_input(400)
    gates, ups = (x.double() @ meant.t() for _, _, meant in halves)
    torch.testing.assert_close(Linear.join(gate, up)(x), ((gates + 2**15) * ups).float(), rtol=1e-6, atol=0)


def quantized(scale=None, weight=None, **others):
    return Linear.from_quantized(whole(256, 384, dtype=E4M3) if weight is None else weight, scale, **others)


REFUSALS = {
    "precision is 'fp4'": lambda: Linear(8, 8, precision="fp4"),
    "activation is 'mish'": lambda: Linear(8, 8, activation="mish"),
    "expected a torch.nn.Linear or Conv1D": lambda: Linear.from_float(torch.nn.Conv1d(8, 8, 1)),
    "not converted yet": lambda: Linear.from_float(Linear(8, 8)),
    "Use from_quantized": lambda: Linear.from_float(float_layer().to(E4M3)),
    "an even number": lambda: Linear.from_float(float_layer(7), activation="geglu"),
    "expected weight_scale or weight_scale_inv": quantized,
    "'weight_g_idx'": lambda: quantized(torch.ones(1), weight_g_idx=torch.ones(384)),
    "both weight_scale and weight_scale_inv": lambda: quantized(torch.ones(1), weight_scale_inv=torch.ones(1)),
    r"has shape \[3, 2\]": lambda: quantized(torch.ones(3, 2)),
    r"has shape \[4, 6\]": lambda: quantized(torch.ones(4, 6)),
    r"has shape \[1, 256\]": lambda: quantized(torch.ones(1, 256)),
    r"has shape \[2, 3\]": lambda: quantized(torch.ones(2, 3), whole(256, 384, dtype=I8)),
    "scale is torch.uint8": lambda: quantized(torch.ones(2, 3, dtype=torch.uint8)),
    "weight is torch.float8_e5m2": lambda: quantized(torch.ones(1), whole(8, 8, dtype=E5M2)),
    "weight_zero_point is not all zeros": lambda: quantized(torch.ones(1), weight_zero_point=torch.ones(1)),
    r"bias has shape \[384\]": lambda: quantized(torch.ones(1), bias=torch.ones(384)),
    "of one precision": lambda: Linear.join(Linear(8, 8), Linear(8, 8, precision="int8")),
    "expected the same": lambda: Linear.join(Linear(8, 8), Linear(8, 16)),
    "one 8-bit precision": lambda: Linear(8, 8, precision="fp8").feed(Linear(8, 8, precision="int8")),
}


@each("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()
