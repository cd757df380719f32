"""Converted models under accelerate, diffusers and sentence-transformers."""

import copy

import pytest
import torch

from tests.support import BF16, F16, assert_same, each
from tests.support.publishers import tokenizer
from tests.support.small_models import (
    LOW_BIT,
    PRECISIONS,
    GatedMlp,
    assert_near,
    converted_layers,
    logits,
    ops_in,
    tokens,
    transformer,
)
from tests.support.small_models import with_rounded_weights as rounded
from torch_gemm import calibrate, convert, from_pretrained

pytestmark = pytest.mark.exhaustive


@each("precision", PRECISIONS + LOW_BIT)
def test_the_first_parameter_has_the_compute_type(device, precision):
    model = convert(GatedMlp(bias=False), precision)
    for dtype in (BF16, F16):
        assert {next(module.parameters()).dtype for module in (model.to(dtype), model.down_proj)} == {dtype}
    empty = convert(GatedMlp(bias=False).to("meta"), precision)
    empty.load_state_dict(model.bfloat16().state_dict(), assign=True)
    assert next(empty.parameters()).device == model.down_proj.weight.device


def test_a_layer_keeps_the_parameters_that_were_added_to_it():
    layer, empty = (convert(GatedMlp().to(device), "int8").down_proj for device in ("cpu", "meta"))
    layer.gain, empty.gain = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    empty.load_state_dict(layer.state_dict(), assign=True)
    assert [name for name, _ in empty.named_parameters()] == ["weight", "bias", "gain"]


def hooked(model):
    """As a device map over several GPUs leaves it."""
    accelerate = pytest.importorskip("accelerate")
    return accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)


@each("kind", ["llama", "gpt2", "bert"])
@each("order", ["before", "removed", "after"])
def test_accelerate_s_hooks_hinder_nothing(kind, order):
    hooks = pytest.importorskip("accelerate.hooks")
    model, ids = transformer(kind), tokens()
    twin = convert(copy.deepcopy(model), "int8")
    if order == "after":
        hooked(convert(model, "int8"))
    else:
        convert(hooked(model) if order == "before" else hooks.remove_hook_from_module(hooked(model), True), "int8")
    assert converted_layers(model).keys() == converted_layers(twin).keys()
    assert all(hasattr(layer, "_hf_hook") == (order != "removed") for layer in converted_layers(model).values())
    assert_near(logits(model, ids), logits(twin, ids), "int8")
    assert_same(logits(hooks.remove_hook_from_module(model, True), ids), logits(twin, ids))
    assert ops_in(model, ids).count("gelu") == ops_in(twin, ids).count("gelu")


@each("precision", [None, "int8", "fp8_block", "int4_weight"])
@each("buffers", [False, True])
def test_a_converted_model_can_be_offloaded(precision, buffers):
    accelerate = pytest.importorskip("accelerate")
    model, ids = convert(transformer(), precision), tokens()
    if precision == "int8":
        calibrate(model, [ids])
    expected = logits(model, ids)
    accelerate.cpu_offload(model, "cpu", offload_buffers=buffers)
    assert_near(logits(model, ids), expected, precision)
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *_: None)
    assert_near(logits(model, ids), expected, precision)


def test_layers_that_are_offloaded_already_are_left(caplog):
    accelerate = pytest.importorskip("accelerate")
    model, ids = transformer(), tokens()
    expected = logits(model, ids)
    accelerate.cpu_offload(model.model.layers[1], "cpu")
    assert_near(logits(convert(model, "int8"), ids), expected, "int8")
    assert "accelerate offloads it: model.layers.1.self_attn.q_proj" in caplog.text
    assert model.model.layers[0].mlp.gate_up_proj.precision == "int8"


def wan(diffusers):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 24, "text_dim": 32, "freq_dim": 32, "ffn_dim": 64}
    model = diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=32, **sizes)
    inputs = {"hidden_states": torch.randn(1, 4, 2, 8, 8), "encoder_hidden_states": torch.randn(1, 5, 32)}
    return model, inputs


def flux2(diffusers):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4,) * 4}
    model = diffusers.Flux2Transformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, **sizes)
    inputs = {"hidden_states": torch.randn(1, 6, 4), "encoder_hidden_states": torch.randn(1, 5, 32)}
    return model, inputs | {"img_ids": torch.rand(6, 4), "txt_ids": torch.rand(5, 4), "guidance": torch.ones(1)}


@pytest.mark.parametrize("make", [wan, flux2])
@each("precision", ["fp8", "int8", "int4_weight"])
@torch.no_grad()
def test_diffusers_models(make, precision, tmp_path):
    model, inputs = make(pytest.importorskip("diffusers"))
    model = model.to(BF16).eval()

    def run(model):
        cast = {name: x.to(model.dtype) for name, x in inputs.items()}
        return model(**cast, timestep=torch.tensor([0.5])).sample

    expected = run(rounded(model, precision))
    assert convert(model, precision).dtype == BF16
    assert any(name.endswith(".to_q") for name in converted_layers(model))
    assert_near(run(model), expected, "fp8")
    model.save_pretrained(tmp_path)
    assert_same(run(type(model).from_pretrained(tmp_path, torch_dtype=BF16).to(BF16)), run(model))


def flux(diffusers):
    sizes = {"attention_head_dim": 32, "num_attention_heads": 4, "axes_dims_rope": (8, 12, 12)}
    sizes |= {"joint_attention_dim": 128, "pooled_projection_dim": 128}
    model = diffusers.FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **sizes)
    inputs = {"hidden_states": torch.randn(1, 6, 16), "encoder_hidden_states": torch.randn(1, 4, 128)}
    inputs |= {"pooled_projections": torch.randn(1, 128), "img_ids": torch.zeros(6, 3), "txt_ids": torch.zeros(4, 3)}
    return model.to(BF16).eval(), {name: x.to(BF16) for name, x in (inputs | {"timestep": torch.ones(1)}).items()}


@each("precision", [None, "int4_weight"])
@each("job", ["lora", "cache", "fuse_qkv_projections", "group offload"])
@torch.no_grad()
def test_what_diffusers_does_to_a_model(job, precision):
    diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
    original, inputs = flux(diffusers)
    models = rounded(original, precision), convert(copy.deepcopy(original), precision)
    plain = models[0](**inputs).sample
    original.add_adapter(peft.LoraConfig(target_modules=["to_v", "net.0.proj"], init_lora_weights=False))
    lora = {f"transformer.{name}": x for name, x in peft.get_peft_model_state_dict(original).items()}
    for model in models:
        if job == "lora":
            diffusers.FluxPipeline(None, None, None, None, None, None, model).load_lora_weights(dict(lora))
        elif job == "cache":
            model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.1))
        elif job == "group offload":
            model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
        else:
            model.fuse_qkv_projections()
    with models[0].cache_context("a"), models[1].cache_context("a"):
        expected, result = (model(**inputs).sample for model in models)
    assert_near(result, expected)
    assert job != "lora" or (result - expected).norm() < (plain - expected).norm() / 2


def test_a_pipeline_is_told_what_to_pass():
    diffusers = pytest.importorskip("diffusers")
    with pytest.raises(TypeError, match=r"Pass one of its models: \.transformer"):
        convert(diffusers.FluxPipeline(None, None, None, None, None, None, flux(diffusers)[0]))


def test_sentence_transformers(tmp_path):
    package = pytest.importorskip("sentence_transformers")
    transformer("bert").bert.save_pretrained(tmp_path / "bert")
    tokenizer().save_pretrained(tmp_path / "bert")
    model, texts = package.SentenceTransformer(str(tmp_path / "bert"), device="cpu"), ["5", "17"]
    model.append(pytest.importorskip("sentence_transformers.sentence_transformer.modules").Dense(128, 64).to(BF16))
    expected = model.encode(texts, convert_to_tensor=True)
    assert_near(convert(model, "fp8").encode(texts, convert_to_tensor=True), expected, "fp8")
    model.save(str(tmp_path / "converted"))
    saved, ids = from_pretrained(tmp_path / "converted"), tokens()
    assert_same(saved(ids).last_hidden_state, model[0].auto_model(ids).last_hidden_state)
