"""Layers and models whose weights we quantise to fewer bits than their inputs have."""

import copy

import pytest
import safetensors.torch
import torch
from torch.export import Dim, export
from torch.utils.flop_counter import FlopCounterMode

from tests.support import BF16, E4M3, F16, F32, F64, I8, I32, U8, assert_same, each
from tests.support.small_models import (
    LOW_BIT,
    GatedMlp,
    assert_near,
    converted_layers,
    each_low_bit,
    logits,
    ops_in,
    plain_mlp,
    rows,
    tokens,
    transformer,
    with_rounded_weights,
)
from torch_gemm import calibrate, convert
from torch_gemm.nn import Linear
from torch_gemm.tuning.rehearsal import calls_of
from torch_gemm.tuning.warmup import runs_of

E8M0 = torch.float8_e8m0fnu
# On normal weights: relative error at most, and the stored weight's and scale's type and width for 400 inputs.
FORMS = {
    "int8_weight": (0.008, I8, 400, F32, 1),
    "fp8_weight": (0.028, E4M3, 400, F32, 1),
    "int4_weight": (0.1, U8, 200, BF16, 4),
    "mxfp4_weight": (0.114, U8, 200, E8M0, 13),
    "nvfp4_weight": (0.085, U8, 200, E4M3, 25),
    "int4_fp8": (0.1, U8, 200, BF16, 4),
    "fp12_weight": (1e-6, U8, 624, BF16, 1),
    "mxfp4_fp8": (0.114, U8, 200, E8M0, 13),
}


def float_layer(outputs=96, inputs=400, dtype=BF16):
    layer = torch.nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    layer.weight.normal_(std=0.05)
    return layer


def exact(layer, x):
    return (x.double() @ layer.dequantized().double().t() + layer.bias).to(x.dtype)


@each_low_bit
@pytest.mark.usefixtures("always_quantizing")
def test_a_layer_is_one_call_on_its_stored_bytes(device, precision):
    original, x = float_layer(), rows(2, 7, width=400)
    layer, (error, *form) = Linear.from_float(original, precision), FORMS[precision]
    codes = layer.weight.codes
    assert [codes.dtype, codes.size(1), layer.weight_scale.dtype, layer.weight_scale.size(1)] == form
    assert (layer.dequantized() - original.weight).norm() < error * original.weight.float().norm()
    assert_near(layer(x), exact(layer, x), precision)
    assert ops_in(layer, x) == ["quantize"] * precision.endswith("_fp8") + ["gemm"]
    assert layer(x[:0]).shape == (0, 7, 96)


@each("precision", ["int8_weight", "fp8_weight", "int4_weight"])
@each("size", [0, 16, 64, 256, 512])
def test_group_size(precision, size):
    original, x = float_layer(dtype=F16), rows(3, width=400, dtype=F16)
    layer = Linear.from_float(original, precision, group_size=size)
    assert (layer.weight_scale.size(1), layer.weight_scale.dtype) == ((-(-400 // size), F16) if size else (1, F32))
    assert (layer.dequantized() - original.weight).norm() < 1.15 * FORMS[precision][0] * original.weight.float().norm()
    assert_near(layer(x), exact(layer, x))
    other = Linear(400, 96, dtype=F16, precision=precision)
    other.load_state_dict(layer.state_dict())
    assert other.group_size == size
    assert_same(other(x), layer(x))


@each("tails", [0.0, 1.0])
def test_the_search_beats_plain_rounding(tails):
    original = float_layer(2100, 512)
    original.weight *= torch.randn(2100, 512).mul(tails).exp()
    groups = original.weight.float().unflatten(1, (-1, 128))
    scale = (groups.abs().amax(2, keepdim=True) / 7.5).to(BF16).float()
    plain = (groups / scale).round().clamp(-8, 7) * scale
    ours = Linear.from_float(original, "int4_weight").dequantized().view_as(groups)
    assert (ours - groups).norm() < 0.96 * (plain - groups).norm()


@each("precision", ["int4_weight", "mxfp4_weight", "nvfp4_weight"])
def test_values_of_the_format_are_kept(precision):
    levels = torch.arange(-8.0, 8) if "int" in precision else torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -6, -0.5] * 2)
    original = float_layer(2, 128)
    original.weight[:] = levels[:16].repeat(8) * torch.tensor([[0.25], [-4]])
    assert_same(Linear.from_float(original, precision).dequantized(), original.weight.float())


def test_12_bits_refuse_a_weight_that_is_not_finite_before_any_layer_changes():
    model = plain_mlp()
    model[3].weight.data[5, 7] = torch.inf
    with pytest.raises(ValueError, match="tgemm: the weight holds NaN or infinity"):
        convert(model, "fp12_weight")
    assert not converted_layers(model)


@each("inputs", [1, 33, 200, 576])
def test_12_bits_take_any_width_and_know_it(device, inputs):
    original = float_layer(inputs=inputs)
    state = Linear.from_float(original, "fp12_weight").state_dict()
    layer, x = Linear.from_quantized(**state), rows(3, width=inputs)
    assert (layer.precision, layer.weight.shape) == ("fp12_weight", original.weight.shape)
    assert_near(layer(x), original(x))
    with pytest.raises(RuntimeError, match=f"expected {inputs} columns"):
        layer(rows(3, width=inputs + 1))
    for other in (Linear(inputs + 1, 96, precision="fp12_weight"), Linear(2 * inputs, 96, precision="int4_weight")):
        with pytest.raises(RuntimeError, match="tgemm: the weight is"):
            other.load_state_dict(state)


def test_12_bits_take_at_most_76_percent_of_the_bytes():
    original = float_layer(inputs=256)
    layers = Linear.from_float(original, "fp12_weight"), original
    ours, theirs = (sum(x.nbytes for x in layer.state_dict().values()) for layer in layers)
    assert 0.75 < ours / theirs <= 0.76


@each("precision", [each for each in LOW_BIT if each != "fp12_weight"])
def test_zeros_stay_zeros_and_a_weight_that_is_not_finite_shows(precision):
    original = float_layer(4)
    original.weight[0], original.weight[1, 7], original.weight[2, 300], original.bias[:] = 0, torch.nan, torch.inf, 0
    y = Linear.from_float(original, precision)(rows(3, width=400))
    assert not y[:, 0].any()
    assert y.isfinite().tolist() == [[True, False, False, True]] * 3


@each_low_bit
@each("dtype", [F16, F32, F64])
def test_other_input_types(precision, dtype):
    layer, x = Linear.from_float(float_layer(), precision), rows(3, width=400, dtype=dtype)
    values = layer.dequantized()
    assert_same(layer.to(dtype).dequantized(), values)
    assert_near(layer(x), exact(layer, x), precision)
    with torch.autocast("cpu", F16):
        assert_near(layer(x), exact(layer, x).to(F64 if dtype == F64 else F16), precision)


@each_low_bit
@pytest.mark.usefixtures("always_quantizing")
def test_a_gated_mlp(device, precision):
    original, x = GatedMlp(), rows(5)
    expected = with_rounded_weights(original, precision)(x)
    assert_near(convert(original, precision)(x), expected, precision)
    assert ops_in(original, x) == (["quantize", "gemm"] if precision.endswith("_fp8") else ["gemm"]) * 2
    with pytest.raises(ValueError, match="no MLP to calibrate"):
        calibrate(original, [x])


@each_low_bit
@each("kind", ["llama", "phi3", "gpt2", "opt"])
@pytest.mark.exhaustive
def test_a_transformer(kind, precision):
    model, ids = transformer(kind), tokens()
    expected = logits(with_rounded_weights(model, precision), ids)
    with FlopCounterMode(display=False) as before:
        logits(model, ids)
    with FlopCounterMode(display=False) as after:
        assert_near(logits(convert(model, precision), ids), expected, precision)
    assert after.get_total_flops() == before.get_total_flops()
    assert {layer.precision for layer in converted_layers(model).values()} == {precision, None}


@each("precision", ["int4_weight", "int4_fp8"])
def test_4_bits_take_at_most_27_percent_of_the_bytes(precision):
    def size(model):
        return sum(tensor.untyped_storage().nbytes() for tensor in model.state_dict().values())

    with torch.device("meta"):
        model = GatedMlp(4096, 14336, bias=False)
    before = size(model)
    assert 0.25 < size(convert(model, precision)) / before < 0.26


@each_low_bit
def test_every_kind_of_copy_gives_the_same_bits_and_keeps_rows_aligned(precision, tmp_path):
    def new_model():
        return convert(torch.nn.Sequential(GatedMlp(200, 72), plain_mlp(200, 40)), precision)

    model, x = new_model(), rows(3, width=200)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    torch.save(model, tmp_path / "model.pt")
    copies = [copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False), new_model()]
    safetensors.torch.load_model(copies[-1], tmp_path / "model.safetensors")
    with torch.device("meta"):
        copies += [new_model(), new_model()]
    copies[-1].load_state_dict(model.state_dict(), assign=True)
    copies[-2].to_empty(device="cpu").load_state_dict(model.state_dict())
    for other in copies:
        assert_same(other(x), model(x))
        assert all(layer.weight.codes.stride(0) % 16 == 0 for layer in converted_layers(other).values())


def test_zero_points_are_n_major_in_every_copy_of_a_layer_and_contiguous_in_its_state_dict(device, tmp_path):
    zeros = torch.randint(-8, 8, (48, 3), dtype=I8)
    given = Linear.from_float(torch.nn.Linear(384, 48), "int4_weight").state_dict() | {"weight_zero_point": zeros}
    first, loaded, assigned = (Linear(384, 48, precision="int4_weight") for _ in range(3))
    first.load_state_dict(given)
    safetensors.torch.save_model(first, tmp_path / "layer.safetensors")
    safetensors.torch.load_model(loaded, tmp_path / "layer.safetensors")
    assigned.load_state_dict(given, assign=True)
    x = rows(3, width=384)
    for layer in (first, loaded, assigned, copy.deepcopy(first).cpu().to(device)):
        assert layer.weight_zero_point.stride() == (1, 48)
        assert_same(layer.state_dict()["weight_zero_point"], zeros)
        assert_same(layer(x), first(x))
    assert zeros.is_contiguous()


def test_zero_points_survive_a_saved_program(tmp_path):
    layer, x = Linear(384, 48, precision="int4_weight"), rows(3, width=384)
    layer.load_state_dict(layer.state_dict() | {"weight_zero_point": torch.randint(-8, 8, (48, 3), dtype=I8)})
    torch.export.save(export(layer, (x,)), tmp_path / "layer.pt2")
    assert_same(torch.export.load(tmp_path / "layer.pt2").module()(x), layer(x))


# Files in this form exist. A change here needs a new format_version, and a reader for the old one.
def test_version_1_keeps_its_meaning():
    stored = {"weight": torch.tensor([[0x9F] * 16], dtype=U8), "weight_group_size": torch.tensor(16, dtype=I32)}
    stored |= {"format_version": torch.tensor(1, dtype=I32)}
    integers = {"weight_scale": torch.tensor([[2.0, -1]]), "weight_zero_point": torch.tensor([[0, 3]], dtype=I8)}
    layer = Linear.from_quantized(**stored, **integers, input_order=torch.arange(32).flip(0))
    assert layer.dequantized().tolist() == [[10, 4] * 8 + [-14, -2] * 8]
    floats = {"weight_scale": torch.tensor([[2.0, 1]]).to(E4M3), "weight_scale_2": torch.tensor([[4.0]])}
    assert Linear.from_quantized(**stored, **floats).dequantized().tolist() == [[-48, -4] * 8 + [-24, -2] * 8]


@pytest.mark.exhaustive
@each_low_bit
@pytest.mark.usefixtures("always_quantizing")
def test_compiled_and_exported(precision, tmp_path):
    torch._dynamo.reset()
    model, x = convert(GatedMlp(200, 72), precision), rows(5, width=200)
    with torch.no_grad():
        assert_same(torch.compile(model, fullgraph=True, dynamic=True)(x), model(x))
    program = export(model, (x,), dynamic_shapes=({0: Dim.DYNAMIC},))
    if not precision.startswith("mxfp4"):  # PyTorch 2.11 cannot serialise e8m0
        torch.export.save(program, tmp_path / "model.pt2")
        program = torch.export.load(tmp_path / "model.pt2")
    assert_same(program.module()(x[:3]), model(x[:3]))


@each_low_bit
def test_warmup_sees_the_stored_weights(precision):
    model = convert(torch.nn.Sequential(GatedMlp(), GatedMlp()), precision)
    calls = [
        call.arguments(100) for call in calls_of(runs_of(model)) if "a" in call.for_two and not call.is_for_few_rows
    ]
    assert [(len(call["a"]), call["b"].dtype) for call in calls] == [(100, FORMS[precision][1])] * 2


def test_a_layer_with_an_odd_number_of_inputs_stays_in_floats(caplog):
    model = convert(plain_mlp(255, 64), "int4_weight", group_size=32)
    assert [(layer.precision, layer.group_size) for layer in converted_layers(model).values()] == [
        (None, None),
        ("int4_weight", 32),
    ]
    assert "4 bits need an even number of inputs: 0" in caplog.text
    assert model(rows(2, width=255)).shape == (2, 255)


REFUSALS = {
    "group_size is 48, expected 16, 32, 64": lambda: convert(GatedMlp(), "int4_weight", group_size=48),
    "group_size is 128.0": lambda: Linear(8, 8, precision="int4_weight", group_size=128.0),
    "group_size is 128, expected 32": lambda: Linear(8, 8, precision="mxfp4_weight", group_size=128),
    "group_size is 32, expected 128": lambda: Linear(8, 8, precision="int4_fp8", group_size=32),
    "expected None for precision 'fp8'": lambda: convert(GatedMlp(), "fp8", group_size=128),
    "has 7 inputs": lambda: Linear(7, 8, precision="nvfp4_weight"),
    "one 8-bit precision": lambda: Linear(8, 8, precision="int4_fp8").feed(Linear(8, 8, precision="int4_fp8")),
    "groups of 32 and 64": lambda: Linear.join(
        *(Linear(128, 8, precision="int4_weight", group_size=n) for n in (32, 64))
    ),
    "input is torch.int64": lambda: Linear(8, 8, precision="int8_weight")(torch.ones(8, dtype=torch.int64)),
}


@each("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        REFUSALS[message]()
