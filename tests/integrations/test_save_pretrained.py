"""A converted model's folder: we restore its bits, and transformers its values."""

import copy
import gc
import json
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
import transformers

from tests.integrations.test_from_pretrained import rewrite, tensors_in
from tests.support import BF16, assert_same, each
from tests.support.publishers import by_llmcompressor, by_modelopt, original_llama
from tests.support.small_models import (
    LOW_BIT,
    PRECISIONS,
    assert_near,
    converted_layers,
    logits,
    mixture,
    ops_in,
    tokens,
    transformer,
)
from torch_gemm import calibrate, convert, from_pretrained

pytestmark = pytest.mark.exhaustive


def check(model, folder, fresh, tolerance):
    """`fresh` is another model that was converted in the same way."""
    ids, before = tokens(), model.config.to_dict()
    expected = logits(model, ids)
    model.save_pretrained(folder)
    assert model.config.to_dict().keys() == before.keys()
    ours = from_pretrained(folder)
    assert ops_in(ours, ids) == ops_in(model, ids)
    assert_same(logits(ours, ids), expected)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    assert not any("format_version" in name for name in tensors)
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert (folder / "model.safetensors").stat().st_size < 1.15 * size
    if model.config.model_type == "llama":
        fresh.load_state_dict(tensors)
        assert_same(logits(fresh, ids), expected)

    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if settings and settings["quant_method"] == "tgemm":
        model.save_pretrained(folder, dequantize=True)
    elif settings:
        pytest.importorskip("compressed_tensors")
    stock, information = getattr(transformers, type(model).__name__).from_pretrained(folder, output_loading_info=True)
    assert not any([information["missing_keys"], information["unexpected_keys"], converted_layers(stock)])
    assert_near(logits(stock, ids), expected, tolerance)
    return settings


def test_floats_keep_the_original_s_names_and_values(tmp_path):
    model = transformer()
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert check(convert(model), tmp_path, convert(transformer()), None) is None
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), original, rtol=0, atol=0)


@each("kind", ["llama", "phi3", "gemma", "gpt2", "bert", "mixtral"])
@each("precision", PRECISIONS + LOW_BIT)
def test_every_precision(kind, precision, tmp_path):
    """The MLP's width is no multiple of a group, which compressed-tensors does not take."""
    # Each token meets every expert, so that all are checked and no rounding can change a router's choice.
    routing = {"num_local_experts": 4, "num_experts_per_tok": 4} if kind == "mixtral" else {}
    model, fresh = (convert(transformer(kind, **routing), precision) for _ in range(2))
    check(model, tmp_path, fresh, precision)


@each("precision", [each for each in PRECISIONS[1:] + LOW_BIT if each not in ("nvfp4_weight", "fp12_weight")])
def test_usual_sizes_are_all_in_compressed_tensors_format(precision, tmp_path):
    sizes = {"intermediate_size": 256, "num_key_value_heads": 4, "mlp_bias": True}
    settings = check(
        *(convert(transformer(**sizes), precision), tmp_path), convert(transformer(**sizes), precision), precision
    )
    assert (settings["quant_method"], settings["ignore"]) == ("compressed-tensors", ["lm_head"])


@each("precision", ["fp8", "int8"])
def test_calibration_and_two_precisions(precision, tmp_path):
    def model():
        mlps = convert(transformer(), precision, filter=lambda name, _: "mlp" in name)
        return convert(mlps, "int4_weight", group_size=32, quantize_head=True)

    check(calibrate(model(), [tokens()]), tmp_path, model(), "fp8")


def test_a_state_dict_that_is_given_must_be_the_model_s(tmp_path):
    model = convert(transformer(), "int8")
    with pytest.raises(ValueError, match="state_dict differs"):
        model.save_pretrained(tmp_path / "no", state_dict=convert(transformer(), "int8").state_dict())
    assert not (tmp_path / "no").exists()
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(logits(from_pretrained(tmp_path), ids := tokens()), logits(model, ids))


@each("precision", [None, "fp8"])
def test_a_folder_that_the_release_saved_opens_as_it_did(precision, tmp_path):
    model, other = (convert(transformer(), precision) for _ in range(2))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match="convert it with the same arguments, and call load_state_dict"):
        from_pretrained(tmp_path)
    safetensors.torch.load_model(other, tmp_path / "model.safetensors")
    assert_same(logits(other, ids := tokens()), logits(model, ids))


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@each("precision", ["fp8", "int8_weight", "int4_weight", "mxfp4_weight"])
@each("kind", ["qwen3_moe", "mixtral"])
def test_experts_are_written_one_by_one(kind, precision, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = convert(mixture(kind, BF16, num_experts_per_tok=4, intermediate_size=256), precision)
    model.save_pretrained(tmp_path)
    assert settings_in(tmp_path)["quant_method"] == "compressed-tensors"
    layer = "block_sparse_moe.experts.3.w3" if kind == "mixtral" else "mlp.experts.3.up_proj"
    assert f"model.layers.1.{layer}.weight_scale" in tensors_in(tmp_path)
    assert_same(logits(from_pretrained(tmp_path), ids := tokens()), logits(model, ids))
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    experts = [each.model.layers[1].mlp.experts for each in (stock, model)]
    assert_near(experts[0].gate_up_proj.to(BF16), experts[1].gate_up_proj.clone())
    assert_near(logits(stock, ids), logits(model, ids), precision)


def t5():
    sizes = {"d_model": 128, "d_ff": 256, "d_kv": 32, "num_heads": 4, "num_layers": 1, "vocab_size": 96}
    config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu")
    return transformers.AutoModelForSeq2SeqLM, config, {"input_ids": tokens(), "decoder_input_ids": tokens()}


def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 256}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    sizes |= {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(d_model=128, vocab_size=96, max_source_positions=8, **sizes)
    inputs = {"input_features": torch.randn(2, 80, 16, dtype=BF16), "decoder_input_ids": tokens()}
    return transformers.AutoModelForSpeechSeq2Seq, config, inputs


def llava():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**sizes, vocab_size=96), image_token_index=95
    )
    inputs = {"input_ids": torch.tensor([[1, *[95] * 4, 3]]), "pixel_values": torch.randn(1, 3, 16, 16, dtype=BF16)}
    return transformers.AutoModelForImageTextToText, config, inputs


@each("precision", ["fp8", "int4_weight"])
@each("build", [t5, whisper, llava])
@torch.no_grad()
def test_models_of_several_parts(build, precision, tmp_path):
    pytest.importorskip("compressed_tensors")
    auto, config, inputs = build()
    model = convert(auto.from_config(config, dtype=BF16).eval(), precision)
    model.save_pretrained(tmp_path)
    # transformers cannot load a T5 whose layers lack a `weight`.
    is_own = (build, precision) == (t5, "int4_weight")
    assert settings_in(tmp_path)["quant_method"] == ("tgemm" if is_own else "compressed-tensors")
    assert_same(from_pretrained(tmp_path)(**inputs).logits, expected := model(**inputs).logits)
    assert_near(auto.from_pretrained(tmp_path)(**inputs).logits, expected, precision)


def test_without_tgemm_its_own_format_is_refused(tmp_path):
    convert(transformer("gpt2"), "fp8").save_pretrained(tmp_path)
    assert settings_in(tmp_path) == {"quant_method": "tgemm", "format_version": 2}
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert result.returncode
    assert "tgemm" in result.stderr
    rewrite(tmp_path, format_version=3)
    with pytest.raises(ValueError, match="format_version is 3, expected 2"):
        from_pretrained(tmp_path)


@each("write", [by_llmcompressor("FP8", calibrates=True), by_modelopt("FP8_DEFAULT_CFG")])
@each("is_own", [False, True])
def test_what_was_loaded_and_not_used_is_written_back(write, is_own, tmp_path):
    original_llama().save_pretrained(tmp_path / "floats")
    folder = tmp_path / "quantised"
    write(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats"), folder)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    scales = {f"model.layers.0.self_attn.{name}": torch.rand(1) for name in ("k_scale", "v_scale")}
    rewrite(folder, tensors_in(folder) | scales, kv_cache_scheme=cache)
    before = {
        name: x.clone().flatten() for name, x in tensors_in(folder).items() if name.endswith(("t_scale", *scales))
    }
    before = {name: x for name, x in before.items() if "weight" not in name}
    assert len(before) == 7 + 2
    for _ in range(2):
        model = from_pretrained(folder)
        (calibrate(model, [tokens()]) if is_own else model).save_pretrained(folder)
        after, settings = tensors_in(folder), settings_in(folder)
        torch.testing.assert_close({name: after[name].flatten() for name in before}, before, rtol=0, atol=0)
        assert (settings["quant_method"] == "tgemm", settings["kv_cache_scheme"]) == (is_own, cache)
    if not is_own:
        assert settings["config_groups"]["group_0"]["input_activations"]["dynamic"] is False
        assert not transformers.AutoModel.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


@each("kind", ["llama", "mixtral"])
def test_a_checkpoint_that_quantises_its_kv_cache_alone_keeps_that(kind, tmp_path):
    transformer(kind).save_pretrained(tmp_path)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    tensors = tensors_in(tmp_path) | {"model.layers.0.self_attn.k_scale": torch.rand(1)}
    rewrite(tmp_path, tensors, quant_method="compressed-tensors", kv_cache_scheme=cache)
    for _ in range(2):
        from_pretrained(tmp_path).save_pretrained(tmp_path)
        torch.testing.assert_close(tensors_in(tmp_path), tensors, rtol=0, atol=0)
        assert settings_in(tmp_path)["kv_cache_scheme"] == cache


@each("step", ["writing", "moving"])
def test_an_interrupted_save_leaves_the_old_folder_or_none(step, tmp_path, monkeypatch):
    (old := transformer()).save_pretrained(tmp_path, max_shard_size="200KB")
    owner, name = (transformers.modeling_utils, "safe_save_file") if step == "writing" else (os, "replace")
    function, calls = getattr(owner, name), []

    def interrupted(*arguments, **options):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(function(*arguments, **options))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(owner, name, interrupted)
        convert(transformer(), "fp8").save_pretrained(tmp_path, max_shard_size="100KB")
    if step == "writing":
        assert_same(
            logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), ids := tokens()), logits(old, ids)
        )
    else:
        assert not (tmp_path / "config.json").exists()


def test_no_file_of_the_weights_before_is_left(tmp_path):
    transformer().save_pretrained(tmp_path)
    (tmp_path / "quantize_config.json").write_text("{}")
    (tmp_path / "training_args.bin").write_text("")
    (model := convert(transformer(), "int8")).save_pretrained(tmp_path, max_shard_size="100KB")
    assert_same(logits(from_pretrained(tmp_path), ids := tokens()), logits(model, ids))
    model.save_pretrained(tmp_path)
    names = {"config.json", "generation_config.json", "model.safetensors", "training_args.bin"}
    assert {file.name for file in tmp_path.iterdir()} == names


def test_a_copy_saves_itself_and_a_deleted_model_is_freed_at_once(tmp_path):
    model, ids = convert(transformer(), "int8"), tokens()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data.mul_(2)
        twin.save_pretrained(tmp_path)
        assert_same(logits(from_pretrained(tmp_path), ids), logits(twin, ids))
    gc.disable()
    try:
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
