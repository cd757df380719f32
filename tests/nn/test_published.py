"""Low-bit checkpoints as others publish them."""

import copy
import functools

import pytest
import torch

from tests.support import BF16, E4M3, F16, F32, I8, I32, U8, assert_same, each, whole
from tests.support.publishers import WRITERS, decoded, original_llama, random_gptq, words, written
from tests.support.small_models import GatedMlp, assert_near, logits, ops_in, rows, tokens
from torch_gemm import convert
from torch_gemm.nn import Linear

IMPLIED = dict.fromkeys(WRITERS.keys() - {"nf4"}, "int4_weight")
IMPLIED |= dict.fromkeys(("gptq_8_bits", "w8a16", "w8a16_asymmetric"), "int8_weight")
IMPLIED |= {"w4a8": "int4_fp8", "fp8_block": "fp8_block", "mxfp4": "mxfp4_weight"}
IMPLIED |= dict.fromkeys(("nvfp4", "nvfp4_modelopt"), "nvfp4_weight")
CASES = [*sorted(IMPLIED.items()), ("w4a16", "int4_fp8"), ("awq", "int4_fp8"), ("w4a8", "int4_weight")]
CASES += [("fp8_block", "fp8_weight")]


@pytest.fixture(scope="module")
def checkpoint_in(tmp_path_factory):
    return functools.cache(lambda layout: written(layout, tmp_path_factory.mktemp(layout)))


def layers_of(checkpoint):
    """Each quantised layer's tensors, by the name of the original's weight."""
    names = [name for name in original_llama().state_dict() if name.endswith("_proj.weight")]
    prefixes = {name: name.removesuffix("weight") for name in names}
    return {
        name: {key.removeprefix(prefix): tensor for key, tensor in checkpoint.items() if key.startswith(prefix)}
        for name, prefix in prefixes.items()
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize(("layout", "precision"), CASES)
def test_a_layer_keeps_its_publisher_s_values(checkpoint_in, layout, precision):
    original = original_llama().state_dict()
    for name, tensors in layers_of(checkpoint_in(layout)).items():
        before, values = copy.deepcopy(tensors), decoded(layout, tensors)
        # That decoding is right: a wrong zero point would give 0.36.
        assert (values - original[name]).norm() < (0.01 if "int8" in precision else 0.125) * values.norm()
        layer = Linear.from_quantized(**tensors, precision=None if precision == IMPLIED[layout] else precision)
        assert layer.precision == precision
        torch.testing.assert_close(layer.dequantized(), values.float(), rtol=3e-7 * ("nvfp4" in layout), atol=0)
        x = rows(3, width=layer.in_features)
        assert_near(layer(x), (x.double() @ values.t()).to(BF16), precision)
        assert all(before[key].view(-1).view(U8).equal(tensor.view(-1).view(U8)) for key, tensor in tensors.items())
        assert (layer.weight_zero_point is not None) == ("asymmetric" in layout or layout == "awq")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("layout", "precision"), CASES)
@each("assign", [False, True])
def test_a_converted_model_loads_the_checkpoint(checkpoint_in, layout, precision, assign):
    checkpoint, twin, ids = checkpoint_in(layout), original_llama(), tokens()
    checkpoint = {name: x.to(BF16) if "_proj" not in name else x for name, x in checkpoint.items()}
    values = {name: decoded(layout, tensors) for name, tensors in layers_of(checkpoint).items()}
    twin.load_state_dict(twin.state_dict() | values)
    model = convert(original_llama(), precision)
    model.load_state_dict(checkpoint, assign=assign)
    assert_near(logits(model, ids), logits(twin, ids), precision)
    joined = torch.cat([values[f"model.layers.0.mlp.{half}_proj.weight"] for half in ("gate", "up")])
    torch.testing.assert_close(model.model.layers[0].mlp.gate_up_proj.dequantized(), joined.float(), rtol=3e-7, atol=0)
    other = convert(original_llama(), precision)
    other.load_state_dict(model.state_dict())
    assert_same(logits(other, ids), logits(model, ids))


@pytest.mark.exhaustive
def test_nf4_is_refused_by_name(checkpoint_in):
    with pytest.raises(ValueError, match="bitsandbytes' nf4"):
        Linear.from_quantized(**next(iter(layers_of(checkpoint_in("nf4")).values())))
    for precision in ("int4_weight", "nvfp4_weight", "fp8", None):
        with pytest.raises(RuntimeError, match="bitsandbytes' nf4"):
            convert(original_llama(), precision).load_state_dict(checkpoint_in("nf4"), strict=False)


@pytest.mark.exhaustive
@each("layout", ["gptq", "w4a16", "w8a16", "mxfp4", "nvfp4_modelopt"])
@each("precision", [None, "int8", "fp8_block", "int8_weight", "int4_weight", "mxfp4_weight", "nvfp4_weight"])
def test_a_checkpoint_of_another_precision_writes_nothing(checkpoint_in, layout, precision):
    if precision == IMPLIED[layout]:
        precision = "fp8_weight"
    model, ids = convert(original_llama(), precision), tokens()
    expected = logits(model, ids)
    with pytest.raises(RuntimeError, match=r"tgemm: .*loading model.layers.0.self_attn.q_proj"):
        model.load_state_dict(checkpoint_in(layout), strict=False)
    assert_same(logits(model, ids), expected)


@each("version", [1, 2])
@each("shuffled", [False, True])
def test_gptq_with_every_zero_point_any_order_and_a_short_last_group(device, version, shuffled):
    tensors, values = random_gptq(24, 264, 128, version, shuffled)
    layer = Linear.from_quantized(**tensors, checkpoint_format="gptq_v2" if version == 2 else "gptq")
    x = whole(5, 264)
    assert_same(layer.dequantized(), values)
    assert_same(layer(x), (x.double() @ values.double().t()).to(BF16))
    assert ops_in(layer, x) == ["index_select"] * shuffled + ["gemm"]
    with pytest.raises(RuntimeError, match="tgemm: "):
        layer(whole(5, 272))


@pytest.mark.exhaustive
def test_gptq_version_2_is_not_taken_for_version_1(checkpoint_in):
    for layout in ("gptq", "gptq_asymmetric", "gptq_8_bits"):
        tensors = next(iter(layers_of(checkpoint_in(layout)).values()))
        second = tensors | {"qzeros": tensors["qzeros"] + (0x01010101 if "8" in layout else 0x11111111)}
        with pytest.raises(ValueError, match="those of the other version of GPTQ, 'gptq_v2'"):
            Linear.from_quantized(**second)
        layer = Linear.from_quantized(**second, checkpoint_format="gptq_v2")
        assert_same(layer.dequantized(), decoded(layout, tensors).float())
        with pytest.raises(ValueError, match="those of the other version of GPTQ, 'gptq'"):
            Linear.from_quantized(**tensors, checkpoint_format="gptq_v2")
        for version in (tensors, second):
            other = Linear(layer.in_features, layer.out_features, False, precision=layer.precision)
            other.load_state_dict(version)
            assert_same(other.dequantized(), layer.dequantized())


def test_a_state_dict_whose_version_of_gptq_does_not_show_is_refused():
    with pytest.raises(RuntimeError, match="do not show which version of GPTQ"):
        Linear(256, 24, False, precision="int4_weight").load_state_dict(random_gptq(24, 256)[0])


def test_halves_join_if_their_groups_are_the_same():
    (gate, gate_values), (up, _) = random_gptq(24, 256), random_gptq(24, 256)
    with pytest.raises(ValueError, match="in two orders of the inputs"):
        Linear.join(Linear.from_quantized(**gate), Linear.from_quantized(**up))
    # Symmetric, and with scales that bfloat16 lacks.
    up |= {"g_idx": gate["g_idx"], "qzeros": torch.full_like(up["qzeros"], 0x77777777), "scales": up["scales"] * 1.001}
    joined = Linear.join(Linear.from_quantized(**gate), Linear.from_quantized(**up))
    assert_same(joined.dequantized(), torch.cat([gate_values, decoded("gptq", up).float()]))
    assert joined.weight_scale.dtype == F16
    assert_same(Linear.from_quantized(**joined.state_dict()).dequantized(), joined.dequantized())


def packed(inputs=256, groups=2, outputs=16, **changes):
    """As compressed-tensors packs 4 bits."""
    scale = torch.rand(outputs, groups).to(BF16)
    return {"weight_packed": words(torch.randint(16, (outputs, inputs)), 4, 1), "weight_scale": scale} | changes


@each("case", [(2880, 23, None, 128), (4304, 34, None, 128), (768, 2, 512, 512), (192, 2, 96, 32), (288, 3, 96, 32)])
def test_the_size_of_a_group(case):
    inputs, groups, given, stored = case
    tensors = packed(inputs, groups)
    layer = Linear.from_quantized(**tensors, group_size=given)
    q = Linear.from_quantized(**tensors | {"weight_scale": torch.ones(1)}).dequantized()
    assert layer.group_size == stored
    assert_same(layer.dequantized(), q * tensors["weight_scale"].repeat_interleave(given or stored, 1)[:, :inputs])


def test_the_stored_form_is_the_kernels_fastest():
    layer = Linear.from_quantized(**packed(4304, 34, weight_scale=torch.full((16, 34), 0.5, dtype=F32)))
    stored = {name: (tensor.dtype, *tensor.shape) for name, tensor in layer.state_dict().items()}
    assert stored == {
        "weight": (U8, 16, 2152),
        "weight_scale": (BF16, 16, 34),
        "weight_group_size": (I32,),
        "format_version": (I32,),
    }
    assert layer.weight.codes.stride() == (2160, 1)


def test_fp8_inputs_take_groups_of_256_as_two_of_128():
    tensors = packed(512, 2)
    layer = Linear.from_quantized(**tensors, precision="int4_fp8")
    assert layer.group_size == 128
    assert_same(layer.dequantized(), Linear.from_quantized(**tensors).dequantized())


def fp4(dtype=U8, groups=8, **changes):
    return {"weight_packed": whole(16, 128, dtype=U8), "weight_scale": torch.ones(16, groups).to(dtype)} | changes


def gptq(**changes):
    return random_gptq(16, 256)[0] | changes


REFUSALS = {
    "fit groups of 384 or 512": lambda: packed(768, 2),
    "fit groups of 96 or 128": lambda: packed(192, 2),
    "has groups of 8": lambda: packed(256, 32),
    "expected a multiple of 128 for 'int4_fp8'": lambda: packed(256, 8, precision="int4_fp8"),
    r"shape \[2, 16\], expected \[16, groups\]": lambda: packed(weight_scale=torch.ones(2, 16)),
    r"expected \[16, 4\] for groups of 64": lambda: packed(group_size=64),
    "which is 3 bits each": lambda: packed(192, weight_shape=torch.tensor([16, 256])),
    "weight_shape is": lambda: packed(weight_shape=torch.tensor([17, 256])),
    "expected an even number": lambda: packed(weight_shape=torch.tensor([16, 255])),
    "expected 2 packed rows": lambda: packed(weight_zero_point=torch.zeros(16, 2, dtype=I32)),
    r"zero points come to \[16, 3\]": lambda: packed(weight_zero_point=torch.ones(16, 3, dtype=I8)),
    "'pre_quant_scale'.*would be ignored": lambda: packed(pre_quant_scale=torch.ones(256)),
    "scale is torch.int32": lambda: packed(weight_scale=torch.ones(16, 2, dtype=I32)),
    "expected weight_scale as well": lambda: packed(weight_scale=None),
    "weight is int4 and the precision is 'mxfp4_weight'": lambda: packed(precision="mxfp4_weight"),
    "expected a quantised weight|weight is torch.float32": lambda: {"weight": torch.ones(4, 4)},
    "does not say what a nibble means": lambda: fp4(BF16),
    "has no global scale": lambda: fp4(E4M3, 16),
    r"expected \[16, 8\] for groups of 32": lambda: fp4(groups=16),
    "outside -8 to 7": lambda: {
        "weight": 9 + whole(4, 8, dtype=I8),
        "weight_scale": rows(1, width=1),
        "precision": "int4_fp8",
    },
    "groups of uneven sizes": lambda: gptq(g_idx=torch.arange(256) ** 2 // 8192),
    "expected them to agree": lambda: gptq(group_size=64),
    "which is 2 bits each": lambda: gptq(qzeros=torch.zeros(8, 1, dtype=I32)),
    "expected GPTQ's": lambda: gptq(qweight=torch.zeros(16, 32, dtype=I32)),
    "checkpoint_format is 'marlin'": lambda: gptq(checkpoint_format="marlin"),
    "bits is a int": lambda: gptq(bits=4),
}


@each("message", REFUSALS)
def test_a_refusal_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        Linear.from_quantized(**REFUSALS[message]())


def test_a_layer_s_tensors_must_come_together():
    model, x = convert(GatedMlp(), "int4_weight"), rows(3)
    stored, expected = convert(GatedMlp(), "int4_weight").state_dict(), model(x)
    for apart in ("down_proj.weight", "down_proj.weight_scale"):
        with pytest.raises(RuntimeError, match="as one dictionary"):
            model.load_state_dict({name: x for name, x in stored.items() if name != apart}, strict=False)
    assert_same(model(x), expected)
