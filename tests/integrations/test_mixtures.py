"""transformers' mixtures of experts: converted, loaded from published checkpoints, and saved."""

import copy
import io
import logging
import re

import pytest
import torch
import transformers

from tests.integrations.test_from_pretrained import rewrite, tensors_in
from tests.support import BF16, E4M3, assert_same, each, relative_error
from tests.support.publishers import decoded, tokenizer
from tests.support.small_models import MIXTURES, assert_near, logits, mixture, ops_in, tokens
from torch_gemm import convert, from_pretrained, quantize
from torch_gemm.formats import PRECISIONS
from torch_gemm.nn import Experts, Linear


def experts_in(model):
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Experts)}


def only_experts(path, _):
    return path.endswith("experts")


@torch.no_grad()
def with_values_of(converted, original):
    twin = copy.deepcopy(original)
    for path, layer in experts_in(converted).items():
        for name, values in zip(layer.weight_names, layer.dequantized(), strict=True):
            twin.get_parameter(f"{path}.{name}").copy_(values.mT if layer.transposed else values)
    return twin


@each("kind", MIXTURES)
def test_unquantised_experts_keep_their_parameters_and_their_result(device, kind):
    model, ids = mixture(kind), tokens()
    expected, before = logits(model, ids), {name: x for name, x in model.named_parameters() if ".experts." in name}
    convert(model)
    assert ops_in(model, ids).count("_experts") == len(experts_in(model)) > 0
    assert all(model.get_parameter(name) is parameter for name, parameter in before.items())
    assert relative_error(logits(model, ids), expected) < 1e-5


@each("case", [*((kind, "int4_weight") for kind in MIXTURES), ("gpt_oss", "mxfp4_weight"), ("qwen3_moe", "fp8_block")])
def test_quantised_experts_give_their_own_values_result(device, case):
    kind, precision = case
    original, ids = mixture(kind, num_hidden_layers=2 if kind == "deepseek_v3" else 1), tokens()
    model = convert(copy.deepcopy(original), precision, filter=only_experts)
    assert {layer.precision for layer in experts_in(model).values()} == {precision}
    assert_near(logits(model, ids), logits(with_values_of(model, original), ids), precision)


def test_known_gates_are_built_in_and_gpt_oss_s_is_a_program():
    gates = [
        convert(model).model.layers[0].mlp.experts
        for model in (mixture("mixtral"), mixture("mixtral", hidden_act="gelu"), mixture("gpt_oss"))
    ]
    assert [layer.activation for layer in gates[:2]] == ["swiglu", "geglu"]
    assert callable(gates[2].activation)
    assert gates[2].is_pointwise


class Normalising(torch.nn.Module):
    def forward(self, y):
        return y / y.norm(dim=-1, keepdim=True)


@each("precision", [None, "int8"])
def test_a_gate_that_is_no_epilogue_runs_between_the_products(device, precision):
    original, ids = mixture("mixtral", num_hidden_layers=1), tokens()
    original.model.layers[0].mlp.experts.act_fn = Normalising()
    model = convert(copy.deepcopy(original), precision, filter=only_experts)
    assert ops_in(model, ids).count("grouped_gemm") == 2
    assert_near(logits(model, ids), logits(with_values_of(model, original), ids), precision)


@pytest.mark.exhaustive
@each("kind", ["qwen3_moe", "gpt_oss"])
def test_it_is_one_of_transformers_implementations(device, kind):
    model, ids = mixture(kind), tokens()
    expected = logits(model, ids)
    model.set_experts_implementation("tgemm")
    torch.compiler.reset()
    assert relative_error(logits(torch.compile(model, backend="eager", fullgraph=True), ids), expected) < 1e-5
    assert ops_in(model, ids).count("_experts") == 2
    assert relative_error(logits(model, ids), expected) < 1e-5


@pytest.mark.exhaustive
@each("kind", ["gpt_oss", "llama4_text"])
def test_a_converted_mixture_compiles_copies_and_pickles(kind):
    model, ids, file = convert(mixture(kind, BF16), "fp8"), tokens(), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    torch.compiler.reset()
    for same in (
        torch.load(file, weights_only=False),
        copy.deepcopy(model),
        torch.compile(model, backend="eager", fullgraph=True),
    ):
        assert_same(logits(same, ids), logits(model, ids))
    assert model.dtype == BF16


def test_routers_stay_in_floats():
    model = convert(mixture("qwen2_moe"), "fp8")
    block = model.model.layers[0].mlp
    assert (block.gate.weight.dtype, block.shared_expert_gate.precision) == (torch.float32, None)
    assert block.shared_expert.down_proj.precision == "fp8"


@each("kind", ["qwen2_moe", "gpt_oss"])
def test_a_state_dict_of_the_release_with_float_experts_and_a_quantised_gate_loads(kind):
    released, ids = (
        convert(mixture(kind), "fp8", filter=lambda path, _: not path.endswith(("experts", "_gate"))),
        tokens(),
    )
    for block in (layer.mlp for layer in released.model.layers if hasattr(layer.mlp, "shared_expert_gate")):
        block.shared_expert_gate = Linear.from_float(block.shared_expert_gate, "fp8")
    model = convert(mixture(kind), "fp8")
    model.load_state_dict(released.state_dict())
    assert model.state_dict().keys() == released.state_dict().keys()
    assert_near(logits(model, ids), logits(released, ids))


def test_an_adapter_on_the_experts_takes_effect():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    original, ids = mixture("qwen3_moe"), tokens()
    expected = logits(adapted(copy.deepcopy(original)), ids)
    assert_near(logits(adapted(convert(copy.deepcopy(original))), ids), expected)
    assert_near(logits(convert(adapted(copy.deepcopy(original)), "int8"), ids), expected, "fp8")
    assert_near(logits(adapted(convert(original, "int8")), ids), expected, "fp8")


PUBLISHED_SIZES = {
    "qwen3_moe": {"num_hidden_layers": 48, "head_dim": 128},
    "mixtral": {},
    "deepseek_v3": {},
    "gpt_oss": {"num_hidden_layers": 36, "num_local_experts": 128},
}


@pytest.mark.exhaustive
@each("kind", PUBLISHED_SIZES)
def test_fp8_takes_nearly_all_of_a_published_model(kind, caplog):
    with torch.device("meta"), caplog.at_level(logging.INFO, "torch_gemm"):
        config = transformers.AutoConfig.for_model(kind, **PUBLISHED_SIZES[kind])
        model = convert(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16), "fp8")
    sizes = [(x.numel(), x.dtype) for x in model.state_dict().values()]
    total, share = sum(size for size, _ in sizes), float(re.search(r"converted ([\d.]+)%", caplog.text)[1])
    assert total > 30e9
    assert share >= 95
    assert sum(size for size, dtype in sizes if dtype == E4M3) / total == pytest.approx(share / 100, abs=1e-3)


@pytest.mark.exhaustive
@each("kind", MIXTURES)
def test_a_float_checkpoint_is_quantised_as_it_loads(kind, tmp_path):
    original, ids = mixture(kind, BF16), tokens()
    original.save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, "int4_weight")
    assert {layer.precision for layer in experts_in(model).values()} == {"int4_weight"}
    assert_same(logits(model, ids), logits(convert(original, "int4_weight"), ids))


@pytest.mark.exhaustive
@each(
    "case",
    [
        *(("qwen3_moe", precision) for precision in (None, *PRECISIONS)),
        ("gpt_oss", "mxfp4_weight"),
        ("llama4_text", "fp8"),
    ],
)
def test_a_saved_mixture_comes_back_bit_for_bit_and_stock_transformers_reads_its_floats(case, tmp_path):
    kind, precision = case
    original, ids = mixture(kind, num_hidden_layers=1), tokens()
    model = convert(copy.deepcopy(original), precision, filter=only_experts)
    model.save_pretrained(tmp_path)
    assert_same(logits(from_pretrained(tmp_path, filter=only_experts), ids), logits(model, ids))
    model.save_pretrained(tmp_path, dequantize=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not experts_in(stock)
    assert_same(logits(stock, ids), logits(with_values_of(model, original), ids))


def assert_holds(model, folder, layout, names):
    """Against the independent decoding of each expert's layers."""
    tensors = tensors_in(folder)

    def values(layer, expert, name):
        prefix = next(
            key for key in tensors if re.search(rf"layers\.{layer}\..*experts\.{expert}\.{name}\.", key)
        ).rpartition(".")[0]
        own = {
            key.rpartition(".")[2].removesuffix("_inv"): x for key, x in tensors.items() if key.startswith(f"{prefix}.")
        }
        return decoded(layout, own).float()

    assert experts_in(model)
    for path, experts in experts_in(model).items():
        layer = path.split(".")[2]
        for ours, layers in zip(experts.dequantized(), (names[:2], names[2:]), strict=True):
            expected = torch.stack([torch.cat([values(layer, e, name) for name in layers]) for e in range(4)])
            torch.testing.assert_close(ours, expected, rtol=3e-7, atol=0)
    assert logits(model, tokens()).isfinite().all()


@pytest.mark.exhaustive
@each(
    "case",
    [("W4A16", "w4a16", "int4_weight"), ("NVFP4A16", "nvfp4", "nvfp4_weight"), ("FP8_BLOCK", "fp8_block", "fp8_block")],
)
def test_experts_that_llmcompressor_quantised_keep_their_bits(case, tmp_path):
    llmcompressor = pytest.importorskip("llmcompressor")
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme, layout, precision = case
    mixture("qwen3_moe", BF16, num_key_value_heads=4).save_pretrained(tmp_path / "floats")
    original = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    llmcompressor.oneshot(model=original, processor=tokenizer(), recipe=recipe)
    original.save_pretrained(tmp_path, save_compressed=True)
    model = from_pretrained(tmp_path)
    assert {layer.precision for layer in experts_in(model).values()} == {precision}
    assert_holds(model, tmp_path, layout, ("gate_proj", "up_proj", "down_proj"))


def as_deepseek_does(folder, keep=lambda key: False):
    tensors = tensors_in(folder)
    for key in [key for key in tensors if re.search(r"experts\.\d", key) and not keep(key)]:
        tensors[key], tensors[f"{key}_scale_inv"] = quantize(tensors[key], E4M3, "tile")
    rewrite(folder, tensors, quant_method="fp8", weight_block_size=[128, 128])


@pytest.mark.exhaustive
@each("case", [("deepseek_v3", ("gate_proj", "up_proj", "down_proj")), ("mixtral", ("w1", "w3", "w2"))])
def test_deepseek_s_fp8_experts(case, tmp_path):
    kind, names = case
    mixture(kind, BF16).save_pretrained(tmp_path)
    as_deepseek_does(tmp_path)
    assert_holds(from_pretrained(tmp_path), tmp_path, "fp8_block", names)


@pytest.mark.exhaustive
def test_a_layer_that_the_checkpoint_leaves_in_floats_and_an_expert_that_it_lacks(tmp_path):
    original = mixture("qwen3_moe", BF16)
    original.save_pretrained(tmp_path)
    as_deepseek_does(tmp_path, keep=lambda key: "layers.0." in key)
    first, second = experts_in(from_pretrained(tmp_path)).values()
    assert (first.precision, second.precision) == (None, "fp8_block")
    assert_same(first.gate_up_proj, original.model.layers[0].mlp.experts.gate_up_proj)
    rewrite(tmp_path, {key: x for key, x in tensors_in(tmp_path).items() if "1.mlp.experts.2.up_proj" not in key})
    with pytest.raises(ValueError, match=r"lacks the expert's layer 2\.up_proj"):
        from_pretrained(tmp_path)


@pytest.mark.exhaustive
def test_gpt_oss_s_mxfp4_blocks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    original, ids = mixture("gpt_oss", BF16, num_hidden_layers=1), tokens()
    original.save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    for key in [key for key in tensors if key.endswith("_proj") and "experts" in key]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{key}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        original.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales)
    rewrite(tmp_path, tensors, quant_method="mxfp4")
    model = from_pretrained(tmp_path)
    (layer,) = experts_in(model).values()
    assert layer.precision == "mxfp4_weight"
    assert_same(layer.dequantized()[0], original.model.layers[0].mlp.experts.gate_up_proj.mT.float())
    assert_near(logits(model, ids), logits(original, ids))
