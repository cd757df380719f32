"""State dicts: the stored format that every release must read, and the layouts that others publish."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support import BF16, E4M3, F32, I8, I32, assert_same, each
from tests.support.small_models import (
    GatedMlp,
    assert_near,
    each_8_bits,
    each_precision,
    logits,
    rows,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert
from torch_gemm.nn import Linear


def through_safetensors(tensors, folder):
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return safetensors.torch.load_file(folder / "model.safetensors", device=str(torch.get_default_device()))


def through_torch_save(tensors, folder):
    torch.save(tensors, folder / "model.pt")
    return torch.load(folder / "model.pt", weights_only=True)


def calibrated(model, precision, batch):
    convert(model, precision)
    return calibrate(model, [batch]) if precision in ("fp8", "int8") else model


@each_precision
@pytest.mark.parametrize("through", [through_safetensors, through_torch_save])
@each("assign", [False, True])
def test_a_round_trip_gives_the_same_bits(device, precision, through, assign, tmp_path):
    ids = tokens()
    model, other = calibrated(transformer(), precision, ids), convert(transformer(), precision)
    other.load_state_dict(through(model.state_dict(), tmp_path), assign=assign)
    assert_same(logits(other, ids), logits(model, ids))


@each_precision
def test_a_model_with_a_tied_head_and_conv1d_round_trips(precision, tmp_path):
    ids = tokens()
    model, other = calibrated(transformer("gpt2"), precision, ids), convert(transformer("gpt2"), precision)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(other, tmp_path / "model.safetensors")
    assert_same(logits(other, ids), logits(model, ids))


def test_a_checkpoint_that_is_not_calibrated_removes_the_calibration():
    x = rows(8)
    model, other = convert(GatedMlp(), "int8"), calibrated(GatedMlp(), "int8", x)
    other.load_state_dict(model.state_dict())
    assert_same(other(x), model(x))


@each("order", [1, -1])
@each("apart", ["down_proj.weight_scale", "down_proj.bias", "gate_up_proj.weight"])
def test_a_checkpoint_in_two_files_loads_in_either_order(apart, order):
    x = rows(8)
    model, other = calibrated(GatedMlp(), "int8", x), convert(GatedMlp(), "int8")
    stored = model.state_dict()
    for file in [without(stored, apart), {apart: stored[apart]}][::order]:
        other.load_state_dict(file, strict=False)
    assert_same(other(x), model(x))


def test_a_calibration_without_its_weight_is_refused():
    x = rows(8)
    stored, model = calibrated(GatedMlp(), "int8", x).state_dict(), convert(GatedMlp(), "int8")
    expected = model(x)
    with pytest.raises(RuntimeError, match=r"channel_scale comes without its weight.*loading down_proj"):
        model.load_state_dict(without(stored, "down_proj.weight"), strict=False)
    assert_same(model(x), expected)


def stored_tensors(weight, first_scale=None, second_scale=None, hidden=320):
    tensors = {"gate_up_proj.weight": (weight, 2 * hidden, 256), "gate_up_proj.bias": (BF16, 2 * hidden)}
    tensors |= {"down_proj.weight": (weight, 256, hidden), "down_proj.bias": (BF16, 256)}
    if first_scale:
        tensors |= {"gate_up_proj.weight_scale": (F32, *first_scale), "gate_up_proj.format_version": (I32,)}
        tensors |= {"down_proj.weight_scale": (F32, *second_scale), "down_proj.format_version": (I32,)}
    return tensors


# Files in this form exist. A change here needs a new format_version, and a reader for the old one.
VERSION_1 = {
    (None, 320): stored_tensors(BF16),
    ("fp8", 320): stored_tensors(E4M3, (640, 1), (256, 1)) | {"down_proj.channel_scale": (F32, 320)},
    ("int8", 320): stored_tensors(I8, (640, 1), (256, 1)) | {"down_proj.channel_scale": (F32, 320)},
    ("fp8_block", 320): stored_tensors(E4M3, (640, 2), (2, 3)),
    ("fp8_block", 384): stored_tensors(E4M3, (6, 2), (2, 3), hidden=384),
}


@pytest.mark.parametrize(("precision", "hidden"), VERSION_1)
def test_the_stored_names_types_and_shapes(precision, hidden):
    stored = calibrated(GatedMlp(hidden=hidden), precision, rows(8)).state_dict()
    assert {name: (tensor.dtype, *tensor.shape) for name, tensor in stored.items()} == VERSION_1[precision, hidden]
    assert all(tensor == 1 for name, tensor in stored.items() if name.endswith("format_version"))


@each("precision", [None, "int8"])
def test_conv1d_is_stored_as_it_was_until_it_is_quantised(precision):
    stored = convert(transformer("gpt2"), precision).state_dict()
    assert stored["transformer.h.0.attn.c_attn.weight"].shape == ((384, 128) if precision else (128, 384))


@pytest.mark.parametrize(("precision", "dtype", "largest"), [("fp8", E4M3, 448), ("int8", I8, 127)])
def test_version_1_keeps_its_meaning(precision, dtype, largest):
    model = convert(GatedMlp(2, 1, dtype=F32), precision)
    version = torch.tensor(1, dtype=I32)
    model.load_state_dict(
        {
            "gate_up_proj.weight": torch.tensor([[0, 8], [0, -3]]).to(dtype),
            "gate_up_proj.weight_scale": torch.tensor([[2.0], [0.5]]),
            "gate_up_proj.bias": torch.tensor([8.0, 4.0]),
            "gate_up_proj.format_version": version,
            "down_proj.weight": torch.tensor([[1], [-2]]).to(dtype),
            "down_proj.weight_scale": torch.tensor([[4.0], [1.0]]),
            "down_proj.channel_scale": torch.tensor([4.0]),
            "down_proj.bias": torch.tensor([0.0, 1.0]),
            "down_proj.format_version": version,
        }
    )
    # The gate is 40 and up is 1.
    assert model(torch.tensor([largest, 2.0])).tolist() == [40, -19]


def publish(weight, layout):
    """A layer's tensors as the layout names them, and the weight that they stand for."""
    weight = weight.float()
    rows, columns = weight.shape
    if layout.startswith("block"):
        padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        scale = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
        if layout == "block_e8m0":
            scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        factor = scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    else:
        largest = weight.abs().max() if layout == "tensor" else weight.abs().amax(1, keepdim=True)
        scale = (largest / (126 if layout == "channel_int8" else 440)).to(BF16)
        factor = scale.float()
    values = (weight / factor).round().to(I8) if layout == "channel_int8" else (weight / factor).to(E4M3)
    tensors = {"weight": values, "weight_scale_inv" if layout in ("block", "block_e8m0") else "weight_scale": scale}
    if layout == "tensor":
        tensors["input_scale"] = torch.tensor([0.01])
    if layout == "channel_int8":
        tensors["weight_zero_point"] = torch.zeros(rows, 1, dtype=I8)
    return tensors, (values.float() * factor).to(BF16)


LAYOUTS = dict.fromkeys(("block", "block_e8m0", "block_compressed_tensors"), "fp8_block")
LAYOUTS |= {"channel": "fp8", "tensor": "fp8", "channel_int8": "int8"}


def with_uneven_blocks(weight):
    """So that a scale in the wrong place shows."""
    factors = 2.0 ** torch.randint(-2, 3, (4, 4))
    return weight * factors.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.size(1)]


@torch.no_grad()
def published_checkpoint(model, layout):
    """It leaves the model with the weights that the checkpoint stands for."""
    checkpoint = dict(model.state_dict())
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            tensors, meant = publish(with_uneven_blocks(layer.weight), layout)
            layer.weight.copy_(meant)
            checkpoint |= {f"{name}.{key}": tensor for key, tensor in tensors.items()}
    return checkpoint


@each("layout", LAYOUTS)
def test_a_published_layer(device, layout, tmp_path):
    tensors, meant = publish(with_uneven_blocks(torch.randn(320, 400)), layout)
    layer, x = Linear.from_quantized(**through_safetensors(tensors, tmp_path)), rows(8, width=400)
    assert layer.precision == LAYOUTS[layout]
    assert_same(layer.state_dict()["weight"], tensors["weight"])
    assert_near(layer(x), x @ meant.t(), layer.precision)


@each("layout", LAYOUTS)
@each("hidden", [320, 384])
def test_a_published_model_loads_into_a_converted_one(device, layout, hidden, tmp_path):
    original, ids = transformer("qwen3", intermediate_size=hidden), tokens()
    checkpoint = through_safetensors(published_checkpoint(original, layout), tmp_path)
    model = convert(transformer("qwen3", intermediate_size=hidden), LAYOUTS[layout])
    model.load_state_dict(checkpoint)
    assert_near(logits(model, ids), logits(original, ids), LAYOUTS[layout])


@each("layout", LAYOUTS)
def test_a_model_on_the_meta_device_takes_a_published_checkpoint(layout):
    original, x = GatedMlp(), rows(8)
    with torch.device("meta"):
        model = convert(GatedMlp(), LAYOUTS[layout])
    model.load_state_dict(published_checkpoint(original, layout), assign=True)
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert_near(model(x), original(x), LAYOUTS[layout])


def test_an_unquantised_model_takes_the_original_checkpoint():
    original, model, x = GatedMlp(), convert(GatedMlp()), rows(8)
    model.load_state_dict(original.state_dict())
    assert_same(model(x), convert(original)(x))


def without(tensors, name):
    return {key: tensor for key, tensor in tensors.items() if key != name}


def published_mlp(layout="block"):
    return published_checkpoint(GatedMlp(), layout)


BAD_CHECKPOINTS = {
    "Load a float checkpoint before convert": lambda: convert(GatedMlp()).state_dict(),
    "weight is torch.int8 in the checkpoint": lambda: convert(GatedMlp(), "int8").state_dict(),
    r"format_version is 2, expected 1.*loading down_proj": lambda: (
        convert(GatedMlp(), "fp8_block").state_dict() | {"down_proj.format_version": torch.tensor(2)}
    ),
    r"has shape \[4, 5\].*loading down_proj": lambda: (
        published_mlp() | {"down_proj.weight_scale_inv": torch.ones(4, 5)}
    ),
    r"has shape \[256, 1\] and the layer is 'fp8_block'": lambda: (
        published_mlp() | {"down_proj.weight_scale_inv": torch.ones(256, 1)}
    ),
    "all the tensors of both at once": lambda: without(published_mlp(), "up_proj.weight_scale_inv"),
}


@each("message", BAD_CHECKPOINTS)
def test_a_checkpoint_that_cannot_load_writes_nothing(message):
    model, x = convert(GatedMlp(), "fp8_block"), rows(8)
    expected = model(x)
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(BAD_CHECKPOINTS[message]())
    assert_same(model(x), expected)


def model_with_floats(precision):
    """Has every kind of weight that stays in floats."""
    model = nn.ModuleDict({name: nn.Linear(256, 256) for name in ("quantised", "filtered", "hooked", "head")})
    model.update({"embedding": nn.Embedding(256, 256), "experts": nn.ParameterDict({"weight": rows(2, 256)})})
    model["hooked"].register_forward_hook(lambda *_: None)
    return convert(model, precision, filter=lambda name, _: name != "filtered")


@each("name", ["filtered", "hooked", "head", "embedding", "experts"])
@pytest.mark.parametrize(("precision", "dtype"), [("fp8", E4M3), ("int8", I8)])
@each("options", [{}, {"strict": False}, {"strict": False, "assign": True}])
def test_an_8_bit_weight_is_not_cast_into_a_layer_of_floats(name, precision, dtype, options):
    model, checkpoint = model_with_floats(precision), model_with_floats(precision).state_dict()
    before = copy.deepcopy(model.state_dict())
    checkpoint[f"{name}.weight"] = checkpoint[f"{name}.weight"].to(dtype)
    checkpoint[f"{name}.weight_scale"] = torch.tensor(0.5)
    with pytest.raises(RuntimeError, match=rf"weight is {dtype} in the checkpoint.*loading {name}"):
        model.load_state_dict(checkpoint, **options)
    for key, tensor in model.state_dict().items():
        assert_same(tensor, before[key])


def test_floats_of_another_width_are_cast():
    model, other = model_with_floats("fp8"), model_with_floats("fp8").half()
    model.load_state_dict(other.state_dict())
    for name in ("filtered", "head"):
        assert_same(model[name].weight, other[name].weight.float())


@each_8_bits
def test_a_weight_without_its_scale_is_reported_missing(precision):
    model = convert(GatedMlp(), precision)
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj\.weight_scale"):
        model.load_state_dict(without(model.state_dict(), "down_proj.weight_scale"))
