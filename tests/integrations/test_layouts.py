"""The rarer layouts of checkpoints, and configs that are malformed or contradict their tensors."""

import copy
import json
import time

import pytest
import torch
import transformers

from tests.integrations.test_from_pretrained import by_hand, rewrite, tensors_in
from tests.support import BF16, E4M3, E5M2, F32, assert_same, each, relative_error
from tests.support.publishers import (
    by_auto_round,
    by_llmcompressor,
    by_modelopt,
    original_llama,
    random_gptq,
    tokenizer,
    words,
)
from tests.support.small_models import assert_near, logits, mixture, tokens, transformer
from torch_gemm import from_pretrained, quantize

pytestmark = pytest.mark.exhaustive

DOWN = "model.layers.0.mlp.down_proj"


def weight_at(model, path):
    return model.get_submodule(path).weight.float()


def unrounded(scheme):
    def write(model, folder):
        llmcompressor = pytest.importorskip("llmcompressor")
        recipe = llmcompressor.modifiers.quantization.QuantizationModifier(
            targets="Linear", scheme=scheme, ignore=["lm_head"]
        )
        llmcompressor.oneshot(model=model, processor=tokenizer(), recipe=recipe)
        model.save_pretrained(folder, save_compressed=False)

    return write


MIXED = {DOWN: {"bits": 8}, "model.layers.0.self_attn.o_proj": {"bits": 16}}
# With the precision of the down layer, and how far a right reading of a weight is from the original.
WRITTEN = {
    "auto_round": (by_auto_round("auto_round", bits=4, sym=True), "int4_weight", 0.13),
    "auto_round_asymmetric": (by_auto_round("auto_round", bits=4, sym=False), "int4_weight", 0.13),
    "auto_round_gptqmodel": (by_auto_round("auto_round:gptqmodel", bits=4, sym=False), "int4_weight", 0.13),
    "auto_round_mixed": (by_auto_round("auto_round", bits=4, layer_config=MIXED), "int8_weight", 0.13),
    "auto_round_mxfp4": (by_auto_round("auto_round", scheme="MXFP4"), "mxfp4_weight", 0.13),
    "auto_round_mxfp8": (by_auto_round("auto_round", scheme="MXFP8"), "fp8_weight", 0.04),
    "auto_round_fp8": (by_auto_round("auto_round", scheme="FPW8A16"), "fp8", 0.04),
    "mxfp8": (by_llmcompressor("MXFP8A16"), "fp8_weight", 0.04),
    "blocks_of_64": (
        by_llmcompressor(num_bits=8, type="float", strategy="block", block_structure=[64, 64]),
        "fp8_weight",
        0.04,
    ),
    "groups_of_8": (by_llmcompressor(num_bits=4, type="int", strategy="group", group_size=8), None, 0.13),
    "unrounded_int4": (unrounded("W4A16_ASYM"), "int4_weight", 0.13),
    "unrounded_fp8": (unrounded("FP8_DYNAMIC"), "fp8", 0.04),
    "modelopt_by_channel": (by_modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"), "fp8", 0.04),
    "modelopt_blocks": (by_modelopt("FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"), "fp8_block", 0.04),
    "modelopt_mxfp8": (by_modelopt("MXFP8_DEFAULT_CFG"), "fp8_weight", 0.04),
    "modelopt_int8": (by_modelopt("INT8_WEIGHT_ONLY_CFG"), "int8", 0.02),
    # These move scales between layers, so only the logits compare.
    "modelopt_smoothquant": (by_modelopt("INT8_SMOOTHQUANT_CFG"), ..., 0.04),
    "modelopt_int4_awq": (by_modelopt("INT4_AWQ_CFG"), ..., 0.3),
    "modelopt_w4a8_awq": (by_modelopt("W4A8_AWQ_BETA_CFG"), ..., 0.3),
}


@each("layout", WRITTEN)
def test_as_its_publisher_writes_it(layout, tmp_path):
    (write, precision, error), original, ids = WRITTEN[layout], original_llama(), tokens()
    original.save_pretrained(tmp_path / "floats")
    write(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats"), tmp_path / "written")
    model = from_pretrained(next((tmp_path / "written").rglob("config.json")).parent, dtype=BF16)
    if precision is ...:
        assert relative_error(logits(model, ids), logits(original, ids)) < error
    else:
        assert model.get_submodule(DOWN).precision == precision
        for path in (DOWN, "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.k_proj"):
            assert 0 < relative_error(weight_at(model, path), weight_at(original, path)) < error
    model.save_pretrained(tmp_path / "again")
    assert_same(logits(from_pretrained(tmp_path / "again"), ids), logits(model, ids))


def awq_gemv(weight):
    (rows, inputs), groups = weight.shape, weight.size(1) // 128
    q, zeros, scales = torch.randint(16, (rows, inputs)), torch.randint(16, (rows, 8)), torch.rand(rows, 8).half() / 99
    values = (q - zeros[:, :groups].repeat_interleave(128, 1)) * scales[:, :groups].float().repeat_interleave(128, 1)
    return {"qweight": words(q, 4, 1), "qzeros": words(zeros, 4, 1), "scales": scales}, values


def gptq_in_16_bit_words(weight):
    tensors, values = random_gptq(*weight.shape, version=2, shuffled=False)
    halves = {"qweight": tensors["qweight"].t().contiguous().view(torch.int16).t()}
    return tensors | halves | {"qzeros": tensors["qzeros"].contiguous().view(torch.int16) - 0x1111}, values


def blocks_with_e8m0_scales(weight):
    exponents = torch.randint(120, 124, [size // 128 for size in weight.shape], dtype=torch.uint8)
    factors = (2.0 ** (exponents - 127.0)).repeat_interleave(128, 0).repeat_interleave(128, 1)
    values = (weight / factors).to(E4M3)
    return {"weight": values, "scale": exponents.view(torch.float8_e8m0fnu)}, values.float() * factors


def e5m2(weight):
    values, scale = quantize(weight, E5M2, "row")
    return {"weight": values, "weight_scale": scale}, values.float() * scale


BY_HAND = {
    awq_gemv: ("int4_weight", {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}),
    gptq_in_16_bit_words: ("int4_weight", {"quant_method": "gptq", "bits": 4, "group_size": 32, "pack_dtype": "int16"}),
    blocks_with_e8m0_scales: ("fp8_block", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    e5m2: (None, {"quant_method": "fbgemm_fp8"}),
}


@each("write_layer", BY_HAND)
def test_layouts_whose_writers_need_a_gpu(write_layer, tmp_path):
    precision, settings = BY_HAND[write_layer]
    values, model = by_hand(tmp_path, write_layer, **settings), from_pretrained(tmp_path, dtype=F32)
    assert model.get_submodule(DOWN).precision == precision
    for name, expected in values.items():
        assert_same(weight_at(model, name.removesuffix(".weight")), expected)


def test_a_joined_layer_with_a_scale_for_each_part(tmp_path):
    transformer("phi3", num_hidden_layers=1, num_key_value_heads=2).save_pretrained(tmp_path)
    tensors, values = tensors_in(tmp_path), {}
    for name, shares in {"self_attn.qkv_proj": (2, 1, 1), "mlp.gate_up_proj": (1, 1)}.items():
        weight, scales = (
            tensors[key := f"model.layers.0.{name}.weight"],
            torch.tensor([1e-3, 2e-3, 5e-4][: len(shares)]),
        )
        factors = scales.repeat_interleave(torch.tensor(shares) * len(weight) // sum(shares))[:, None]
        tensors[key], tensors[f"{key}_scale"] = (weight / factors).to(E4M3), scales
        values[f"model.layers.0.{name}"] = tensors[key].float() * factors
    rewrite(tmp_path, tensors, quant_method="fp8")
    model = from_pretrained(tmp_path)
    for path, expected in values.items():
        assert_same(model.get_submodule(path).dequantized(), expected)


def test_a_quantised_embedding_is_dequantised(tmp_path):
    transformer(tie_word_embeddings=True).save_pretrained(tmp_path)
    tensors, key = tensors_in(tmp_path), "model.embed_tokens.weight"
    tensors[key], tensors[f"{key}_scale"] = quantize(tensors[key], E4M3, "row")
    rewrite(tmp_path, tensors, quant_method="fp8")
    assert_same(from_pretrained(tmp_path).lm_head.weight, (tensors[key].float() * tensors[f"{key}_scale"]).to(BF16))


def test_awq_s_divisor_of_an_activation_is_applied(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    original = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**sizes, vocab_size=96)).eval()
    original.save_pretrained(tmp_path)
    tensors, mlp, divisor = tensors_in(tmp_path), "gpt_neox.layers.0.mlp", torch.rand(256) + 0.5
    del tensors[f"{mlp}.dense_4h_to_h.weight"]
    packed = {"qweight": torch.full((256, 16), 0x11111111), "qzeros": torch.zeros(2, 16)}
    tensors |= {f"{mlp}.dense_4h_to_h.{name}": x.int() for name, x in packed.items()}
    tensors |= {f"{mlp}.dense_4h_to_h.scales": torch.ones(2, 128), f"{mlp}.act.scales": divisor}
    rewrite(tmp_path, tensors, quant_method="awq", bits=4, group_size=128)
    assert_same(weight_at(from_pretrained(tmp_path), f"{mlp}.dense_4h_to_h"), divisor.reciprocal().expand(128, 256))


def test_a_weight_that_transformers_splits_is_dequantised(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    original = transformers.NomicBertModel(transformers.NomicBertConfig(**sizes, vocab_size=96)).eval()
    original.save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    (key,) = [key for key in tensors if "Wqkv.weight" in key]
    tensors[key], tensors[f"{key}_scale"] = quantize(tensors[key], torch.int8, "row")
    rewrite(tmp_path, tensors, quant_method="modelopt", quant_algo="W8A16")
    with torch.no_grad():
        assert_near(
            from_pretrained(tmp_path)(ids := tokens()).last_hidden_state, original(ids).last_hidden_state, "int8"
        )


def symmetric_gptq(rows, inputs, bits, size):
    q, scales = torch.randint(2**bits, (inputs, rows)), (torch.rand(inputs // size, rows) / 2**bits).half()
    zeros = words(torch.full_like(scales, 2 ** (bits - 1) - 1, dtype=torch.int64), bits, 1)
    values = (q - 2 ** (bits - 1)) * scales.float().repeat_interleave(size, 0)
    return {"qweight": words(q, bits, 0), "qzeros": zeros, "scales": scales}, values.t()


@each("case", [((4, 32), "int4_weight"), ((8, 64), "int8_weight"), (None, None)])
def test_experts_that_differ_keep_their_values(case, tmp_path):
    odd, precision = case
    mixture("qwen3_moe", F32, num_hidden_layers=1).save_pretrained(tmp_path)
    tensors, values = tensors_in(tmp_path), {}
    for key in [key for key in tensors if ".experts." in key]:
        form, name = odd if ".2.up_proj" in key else (4, 128), key.partition("experts.")[2].removesuffix(".weight")
        own, values[name] = symmetric_gptq(*tensors.pop(key).shape, *form) if form else ({}, tensors[key])
        tensors |= {key.removesuffix("weight") + each: x for each, x in own.items()}
    overrides = {r"+:.*\.2\.up_proj": dict(zip(("bits", "group_size"), odd or (), strict=False))}
    rewrite(tmp_path, tensors, quant_method="gptq", bits=4, group_size=128, dynamic=overrides)
    experts = from_pretrained(tmp_path).model.layers[0].mlp.experts
    assert experts.precision == precision
    for index, (gate_up, down) in enumerate(zip(*experts.dequantized(), strict=True)):
        assert_same(gate_up, torch.cat([values[f"{index}.gate_proj"], values[f"{index}.up_proj"]]))
        assert_same(down, values[f"{index}.down_proj"])


@each("is_turned", [False, True])
def test_stacked_fp8_experts(is_turned, tmp_path):
    mixture("qwen3_moe", BF16, num_hidden_layers=1).save_pretrained(tmp_path, save_original_format=False)
    tensors, expected = tensors_in(tmp_path), []
    for key in (f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")):
        values, scale = map(torch.stack, zip(*(quantize(each, E4M3, "tile") for each in tensors[key]), strict=True))
        expected.append(values.float() * scale.repeat_interleave(128, 1).repeat_interleave(128, 2))
        tensors[key], tensors[f"{key}_scale_inv"] = (values.mT, scale.mT) if is_turned else (values, scale)
    rewrite(tmp_path, tensors, quant_method="fp8", weight_block_size=[128, 128])
    experts = from_pretrained(tmp_path).model.layers[0].mlp.experts
    assert experts.precision == "fp8_block"
    torch.testing.assert_close(list(experts.dequantized()), expected, rtol=0, atol=0)


def test_a_side_file_counts_and_must_agree(tmp_path):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    values = by_hand(tmp_path, lambda weight: random_gptq(*weight.shape, version=2, shuffled=False), **settings)
    (tmp_path / "quantize_config.json").write_text(json.dumps(settings | {"checkpoint_format": "gptq_v2"}))
    assert_same(from_pretrained(tmp_path).get_submodule(DOWN).dequantized(), values[f"{DOWN}.weight"])
    rewrite(tmp_path, checkpoint_format="gptq")
    with pytest.raises(ValueError, match=r"'gptq_v2' in quantize_config\.json and 'gptq' in the config"):
        from_pretrained(tmp_path)


def test_a_config_without_quantised_tensors_is_refused(tmp_path):
    transformer().save_pretrained(tmp_path)
    rewrite(tmp_path, quant_method="gptq", bits=4)
    with pytest.raises(ValueError, match="quant_method is 'gptq', but no weight is quantised"):
        from_pretrained(tmp_path)


def by_channel(weight):
    values, scale = quantize(weight, torch.int8, "row")
    return {"weight": values, "weight_scale": scale}, None


def two_groups(pattern):
    weights = {"num_bits": 8, "type": "int", "strategy": "channel", "group_size": None}
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    groups = {"a": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    groups["b"] = {"targets": [pattern], "weights": dict(weights)}
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": groups}


def test_targets_tell_groups_apart_and_a_pattern_cannot_hang(tmp_path):
    by_hand(tmp_path, by_channel, **two_groups("re:.*down_proj$"))
    layer = from_pretrained(tmp_path).model.layers[0]
    assert (layer.mlp.down_proj.precision, layer.self_attn.q_proj.precision) == ("int8_weight", "int8")
    for pattern in ("re:(", r"re:(.*)*(.*)*(.*)*\1\2\3\d\d"):
        rewrite(tmp_path, **two_groups(pattern))
        start = time.monotonic()
        with pytest.raises(ValueError, match="targets have the pattern"):
            from_pretrained(tmp_path)
        assert time.monotonic() - start < 10


def mutations_of(settings):
    for key, value in settings.items():
        for wrong in (None, "x", -2, 1.5, [], [[]], {"x": 1}, True):
            yield key, settings | {key: wrong}
        for inner, mutated in mutations_of(value) if isinstance(value, dict) else ():
            yield inner, settings | {key: mutated}


@each("method", ["compressed-tensors", "gptq"])
def test_a_malformed_config_is_harmless_or_gets_a_message(method, tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "gptq", "dynamic": {"x": {}}}
    settings = gptq if method == "gptq" else two_groups("none")
    by_hand(tmp_path, (lambda x: symmetric_gptq(*x.shape, 4, 128)) if method == "gptq" else by_channel, **settings)
    config, messages = transformers.AutoConfig.from_pretrained(tmp_path), []
    expected = weight_at(from_pretrained(tmp_path), DOWN)
    for _, mutated in mutations_of(settings):
        (config := copy.deepcopy(config)).quantization_config = mutated
        try:
            assert_same(weight_at(from_pretrained(tmp_path, config=config), DOWN), expected)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > 20
    assert all(message.startswith("tgemm: ") for message in messages)
