"""from_pretrained, on folders that the publishers' own packages write."""

import functools
import json
import logging
import weakref

import pytest
import safetensors.torch
import torch
import transformers

import torch_gemm
from tests.nn.test_published import IMPLIED, layers_of
from tests.support import BF16, E4M3, F16, assert_same, each
from tests.support.publishers import by_llmcompressor, decoded, original_llama, random_gptq, written
from tests.support.small_models import (
    LOW_BIT,
    PRECISIONS,
    assert_near,
    converted_layers,
    logits,
    ops_in,
    tokens,
    transformer,
)
from torch_gemm import convert, from_pretrained
from torch_gemm.nn import Linear

pytestmark = pytest.mark.exhaustive


@pytest.fixture(scope="module")
def folder_in(tmp_path_factory):
    @functools.cache
    def folder(layout):
        written(layout, root := tmp_path_factory.mktemp(layout))
        return next((root / layout).rglob("config.json")).parent

    return folder


def tensors_in(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def rewrite(folder, tensors=None, **settings):
    if tensors is not None:
        safetensors.torch.save_file({name: x.contiguous().clone() for name, x in tensors.items()}, folder / "new")
        (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    if settings:
        config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def assert_holds(model, values, precision):
    """`values` has each quantised weight, by the name of the original's."""
    twin, ids = original_llama(), tokens()
    twin.load_state_dict(twin.state_dict() | values)
    for name, expected in values.items():
        layer = model.get_submodule(name.removesuffix(".weight"))
        assert layer.precision == precision
        torch.testing.assert_close(layer.dequantized(), expected.float(), rtol=3e-7 * ("nvfp4" in precision), atol=0)
    assert model.model.layers[0].mlp.gate_up_proj.activation == "swiglu"
    assert_near(logits(model, ids), logits(twin, ids), precision)


@each("layout", sorted(IMPLIED))
def test_a_published_checkpoint_keeps_its_values_also_when_saved_again(folder_in, layout, tmp_path):
    values = {name: decoded(layout, tensors) for name, tensors in layers_of(tensors_in(folder_in(layout))).items()}
    model = from_pretrained(folder_in(layout), dtype=BF16)
    assert type(model) is transformers.LlamaForCausalLM
    assert_holds(model, values, IMPLIED[layout])
    model.save_pretrained(tmp_path)
    assert_same(logits(from_pretrained(tmp_path), ids := tokens()), logits(model, ids))
    # Otherwise transformers takes no packed zero points, not even llmcompressor's.
    unpacked = transformers.CompressedTensorsConfig(dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=unpacked)
    assert_near(logits(stock, ids), logits(model, ids), "fp8")


@each("case", [("FP8_DYNAMIC", "fp8"), ("FP8", "fp8"), ("W8A8", "int8"), (None, "fp8_weight")])
def test_8_bits_by_channel_or_tensor(case, tmp_path):
    scheme, precision = case
    original_llama().save_pretrained(tmp_path / "original")
    write = by_llmcompressor(scheme if scheme != "FP8" else None, num_bits=8, type="float", strategy="tensor")
    write(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "original"), tmp_path)
    layers = layers_of(tensors_in(tmp_path))
    values = {name: layer["weight"].double() * layer["weight_scale"].double() for name, layer in layers.items()}
    assert_holds(from_pretrained(tmp_path, "fp8" if scheme == "FP8" else None), values, precision)


def by_hand(folder, write_layer, **settings):
    model, values = original_llama(), {}
    model.save_pretrained(folder)
    tensors = model.state_dict()
    for name in layers_of({}):
        layer, values[name] = write_layer(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + key: tensor for key, tensor in layer.items()}
    # A layer for speculation, which the model lacks.
    tensors["model.layers.1.mlp.up_proj.weight_scale_inv"] = torch.ones(1, 1)
    rewrite(folder, tensors, **settings)
    return values


def as_deepseek_does(weight):
    values, scale = torch_gemm.quantize(weight, E4M3, "tile")
    factors = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return {"weight": values, "weight_scale_inv": scale}, values.float() * factors


@each("precision", [None, "fp8_weight"])
def test_deepseek_s_and_qwen_s_fp8(precision, tmp_path):
    values = by_hand(tmp_path, as_deepseek_does, quant_method="fp8", weight_block_size=[128, 128])
    assert_holds(from_pretrained(tmp_path, precision), values, precision or "fp8_block")


@each("version", [1, 2])
def test_gptq_s_versions_with_act_order_and_biases_of_zero(version, tmp_path):
    def write_layer(weight):
        torch.manual_seed(weight.size(1))
        order = torch.randperm(weight.size(1))
        tensors, values = random_gptq(*weight.shape, version=version, shuffled=False)
        tensors["scales"], values = tensors["scales"] / 4, values / 4
        ordered, tensors["g_idx"] = tensors["g_idx"], tensors["g_idx"][order]
        tensors["bias"] = torch.zeros(len(weight), dtype=F16)
        assert not ordered.equal(tensors["g_idx"])
        as_version_1 = tensors | {"qzeros": tensors["qzeros"] - 0x11111111 * (version == 2)}
        return tensors, decoded("gptq", as_version_1)

    format = "gptq_v2" if version == 2 else "gptq"
    values = by_hand(tmp_path, write_layer, quant_method="gptq", bits=4, group_size=32, checkpoint_format=format)
    model = from_pretrained(tmp_path)
    assert_holds(model, values, "int4_weight")
    assert model.model.layers[0].mlp.down_proj.bias is None
    model.save_pretrained(tmp_path / "again")
    assert_same(logits(from_pretrained(tmp_path / "again"), ids := tokens()), logits(model, ids))


def check_as_convert(model, folder, precision, **options):
    model.save_pretrained(folder, max_shard_size="100KB")
    loaded, ids = from_pretrained(folder, precision, **options), tokens()
    convert(model, precision, **options)
    assert loaded.state_dict().keys() == model.state_dict().keys()
    assert ops_in(loaded, ids) == ops_in(model, ids)
    assert_same(logits(loaded, ids), logits(model, ids))
    return loaded


@each("kind", ["llama", "phi3", "gemma", "gpt2", "bert", "falcon", "mixtral"])
@each("precision", PRECISIONS + LOW_BIT)
def test_a_float_checkpoint_becomes_what_convert_makes(kind, precision, tmp_path):
    check_as_convert(transformer(kind), tmp_path, precision)


@each("tied", [False, True])
def test_convert_s_options(tied, tmp_path, caplog):
    options = {"filter": lambda name, _: "q_proj" not in name, "quantize_head": True, "group_size": 32, "fuse": False}
    with caplog.at_level(logging.INFO, "torch_gemm"):
        model = check_as_convert(transformer(tie_word_embeddings=tied), tmp_path, "int4_weight", **options)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert caplog.messages[0].partition(",")[0] == caplog.messages[1].partition(",")[0] or tied
    assert model.half().dtype == F16


def test_transformers_arguments(tmp_path):
    transformer().save_pretrained(tmp_path / "below")
    arguments = {"subfolder": "below", "dtype": F16, "attn_implementation": "eager", "use_cache": True}
    model, information = from_pretrained(tmp_path, "int8", output_loading_info=True, **arguments)
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (F16, "eager", True)
    assert not any(information.values())
    assert model.generate(tokens(), min_new_tokens=2, max_new_tokens=2).shape == (2, 11)


# accelerate offloads to "cpu" what it runs on a torch.device, as it would for a GPU.
OFFLOADING = dict.fromkeys(
    ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), torch.device("cpu")
)


@each("device_map", ["auto", OFFLOADING | {"model.layers.1": "cpu"}])
def test_a_device_map(device_map, tmp_path):
    pytest.importorskip("accelerate")
    (model := transformer()).save_pretrained(tmp_path)
    loaded, ids = from_pretrained(tmp_path, "int8", device_map=device_map), tokens()
    assert_near(logits(loaded, ids.to(loaded.device)).cpu(), logits(model, ids), "int8")
    assert {layer.precision for layer in converted_layers(loaded.model).values()} == {"int8"}


def test_each_float_weight_is_freed_before_the_next_is_read(tmp_path, monkeypatch):
    transformer().save_pretrained(tmp_path)
    weights, alive, from_float = [], [], Linear.from_float

    def counting(layer, *arguments, **options):
        if not layer.weight.is_meta and "fp8" in arguments:
            alive.append(sum(weight() is not None for weight in weights))
            weights.append(weakref.ref(layer.weight.untyped_storage()))
        return from_float(layer, *arguments, **options)

    monkeypatch.setattr(Linear, "from_float", counting)
    from_pretrained(tmp_path, "fp8")
    assert alive == [0] * 14


@each("precision", [None, "fp8"])
def test_a_gate_and_up_are_freed_before_the_next_are_joined(precision, tmp_path, monkeypatch):
    transformer().save_pretrained(tmp_path)
    halves, alive, join = [], [], Linear.join

    def counting(gate, up, activation):
        alive.append(sum(half() is not None for half in halves))
        halves.extend(weakref.ref(half.weight) for half in (gate, up))
        return join(gate, up, activation)

    monkeypatch.setattr(Linear, "join", counting)
    from_pretrained(tmp_path, precision)
    assert alive == [0, 0]


def test_a_layer_that_the_filter_leaves_gets_the_checkpoint_s_values(tmp_path):
    values = by_hand(tmp_path, as_deepseek_does, quant_method="fp8")
    layer = from_pretrained(tmp_path, filter=lambda name, _: "o_proj" not in name).model.layers[0].self_attn.o_proj
    assert type(layer) is torch.nn.Linear
    assert_same(layer.weight, values["model.layers.0.self_attn.o_proj.weight"].to(BF16))


Q = "model.layers.0.self_attn.q_proj"
FAULTS = {
    "quantised by aqlm": {"quant_method": "aqlm"},
    "quantised by bitsandbytes": {"load_in_8bit": True},
    "bits is 3": {"quant_method": "gptq", "bits": 3},
    "checkpoint_format is 'marlin'": {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
    "version is 'gemv_fast'": {"quant_method": "awq", "bits": 4, "version": "GEMV_FAST"},
    "is fp8 with scales .*, and the config says int4": {"quant_method": "awq", "bits": 4},
    "transform_config: rotations": {"quant_method": "compressed-tensors", "transform_config": {"config_groups": 1}},
    "the config says fp8 in blocks of 64x64": {"weight_block_size": [64, 64]},
    f"expected weight_scale.*loading {Q}": lambda tensors: tensors.pop(f"{Q}.weight_scale_inv"),
    f"expected weight as well.*loading {Q}": lambda tensors: tensors.pop(f"{Q}.weight"),
    f"lacks {Q}.weight, which": lambda tensors: [tensors.pop(f"{Q}.weight{end}") for end in ("", "_scale_inv")],
    "lacks model.norm.weight": lambda tensors: tensors.pop("model.norm.weight"),
    "is 128x256, expected 256x256": lambda tensors: tensors.update(
        {f"{Q}.{name}": tensors[f"{Q}.{name}"].chunk(2)[0] for name in ("weight", "weight_scale_inv")}
    ),
    "norm.weight has shape|mismatch": lambda tensors: tensors.update({"model.norm.weight": torch.ones(1)}),
    "expected weight_scale.*loading model.embed_tokens": lambda tensors: tensors.update(
        {"model.embed_tokens.weight": tensors["model.embed_tokens.weight"].to(E4M3)}
    ),
    "act_fn.scales, which belongs to none of the layers": lambda tensors: tensors.update(
        {"model.layers.0.mlp.act_fn.scales": torch.ones(384)}
    ),
}


@each("message", FAULTS)
def test_a_refusal_names_its_cause(message, tmp_path):
    by_hand(tmp_path, as_deepseek_does, quant_method="fp8")
    if callable(fault := FAULTS[message]):
        fault(tensors := tensors_in(tmp_path))
        rewrite(tmp_path, tensors)
    else:
        rewrite(tmp_path, **fault)
    with pytest.raises((ValueError, RuntimeError), match=message):
        from_pretrained(tmp_path)


def test_a_cut_file_and_a_disk_are_refused(tmp_path):
    transformer().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="device_map has 'disk'"):
        from_pretrained(tmp_path, "fp8", device_map={"": "disk"})
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is damaged"):
        from_pretrained(tmp_path)


@each("name", ["weight", "qweight", None])
def test_experts_are_never_left_random(name, tmp_path):
    transformer("mixtral").save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    key = "model.layers.1.block_sparse_moe.experts.7.w2."
    weight = tensors.pop(key + "weight")
    settings = {"quant_method": "fp8"} if name else {}
    rewrite(tmp_path, tensors | ({key + name: weight.to(E4M3)} if name else {}), **settings)
    with pytest.raises(
        (ValueError, RuntimeError), match="loading model.layers.1.mlp.experts" if name else "shape|mismatch"
    ):
        from_pretrained(tmp_path, "fp8")


def test_bitsandbytes_is_refused_and_convert_says_what_to_do_with_a_quantised_model(folder_in, caplog):
    with pytest.raises(ValueError, match="quantised by bitsandbytes"):
        from_pretrained(folder_in("nf4"))
    for layout in ("nf4", "w4a16", "fp8_block"):
        caplog.clear()
        model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder_in(layout)), tokens()
        convert(model, "fp8")
        assert "another library quantised it: model.layers.0.self_attn.q_proj" in caplog.text
        assert logits(model, ids).isfinite().all()
