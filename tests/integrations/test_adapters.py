"""PEFT's adapters on a converted model, added before or after convert()."""

import contextlib
import copy
import importlib.util

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support import F32, assert_same, each
from tests.support.small_models import LOW_BIT, PRECISIONS, assert_near, converted_layers, logits, tokens, transformer
from tests.support.small_models import with_rounded_weights as rounded
from torch_gemm import calibrate, convert

pytestmark = pytest.mark.exhaustive


PROJECTIONS = {
    "llama": ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    "phi3": ["qkv_proj", "gate_up_proj", "down_proj"],
    "gpt2": ["c_attn", "c_fc", "c_proj"],
    "bert": ["query", "intermediate.dense", "output.dense"],
}
each_order = each("order", ["before", "after"])


def adapted(model, targets, config="LoraConfig", **options):
    """The same large adapter on any model of one shape."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, getattr(peft, config)(target_modules=targets, **options)).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.requires_grad:
                torch.manual_seed(sum(name.encode()))
                noise = torch.randn(tensor.shape, device="cpu").to(tensor.device)
                tensor.copy_(1 + noise / 2 if "magnitude" in name or "ia3" in name else noise / 12)
    return model


def converted(model, precision, order, targets, **options):
    if order == "before":
        return convert(adapted(model, targets, **options), precision)
    return adapted(convert(model, precision), targets, **options)


@each_order
def test_an_adapter_adds_before_the_activation(device, order):
    model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.ReLU(), nn.Linear(16, 16, bias=False))
    with torch.no_grad():
        model[0].weight.copy_(-torch.eye(16))
        model[2].weight.copy_(torch.eye(16))
        model = converted(model, None, order, ["0"], r=1, lora_alpha=1)
        model.base_model.model[0].lora_A.default.weight.fill_(1 / 16)
        model.base_model.model[0].lora_B.default.weight.fill_(3)
    assert len(converted_layers(model)) == 2
    assert_same(model(torch.ones(1, 16)), torch.full((1, 16), 2.0))


def check(kind, precision, order, targets, **options):
    model, ids = transformer(kind, num_hidden_layers=1), tokens()
    plain = rounded(model, precision)
    without, expected = logits(plain, ids), logits(adapted(plain, targets, **options), ids)
    model = converted(model, precision, order, targets, **options)
    result = logits(model, ids)
    assert_near(result, expected, precision)
    assert (result - expected).norm() < (without - expected).norm() / 2
    bases = [module.base_layer for module in model.modules() if hasattr(module, "base_layer")]
    assert {base.precision for base in bases} == {precision}
    assert {tensor.dtype for name, tensor in model.named_parameters() if "default" in name} == {F32}
    return model, ids, without


@each("kind", PROJECTIONS)
@each("precision", PRECISIONS + LOW_BIT)
@each_order
def test_lora_on_every_projection(device, kind, precision, order):
    model, ids, without = check(kind, precision, order, PROJECTIONS[kind])
    with model.disable_adapter():
        assert_near(logits(model, ids), without, precision)
    assert_near(logits(model.unload(), ids), without, precision)


@each("target", ["gate_proj", "up_proj", "down_proj"])
@each_order
def test_lora_on_one_layer_of_an_mlp_that_passes_8_bits(device, target, order):
    check("llama", "fp8_block", order, [target], lora_alpha=32)


@each("kind", ["llama", "gpt2"])
@each("precision", [None, "int8", "fp8", "int4_weight"])
@each_order
def test_dora_and_ia3(kind, precision, order):
    check(kind, precision, order, PROJECTIONS[kind], use_dora=True)
    last = PROJECTIONS[kind][-1:]
    check(kind, precision, order, PROJECTIONS[kind], config="IA3Config", feedforward_modules=last)


@each("kind", PROJECTIONS)
@each_order
def test_an_adapter_merges_into_floats(kind, order):
    model, ids = transformer(kind, F32, num_hidden_layers=1), tokens()
    without, expected = logits(model, ids), logits(adapted(copy.deepcopy(model), PROJECTIONS[kind]), ids)
    model = converted(model, None, order, PROJECTIONS[kind])
    model.merge_adapter()
    torch.testing.assert_close(logits(model, ids), expected, rtol=1e-4, atol=1e-4)
    model.unmerge_adapter()
    with model.disable_adapter():
        torch.testing.assert_close(logits(model, ids), without, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(logits(model.merge_and_unload(safe_merge=True), ids), expected, rtol=1e-4, atol=1e-4)


@each("precision", ["int8", "fp8", "int4_weight"])
@each_order
def test_a_quantised_weight_is_never_written_to(precision, order):
    model, ids = converted(transformer(), precision, order, PROJECTIONS["llama"]), tokens()
    expected = logits(model, ids)
    for each_copy in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match=r"read-only.* before convert"):
            each_copy.merge_and_unload()
        assert_same(logits(each_copy, ids), expected)
    with pytest.raises(RuntimeError, match=r"tgemm: "):
        adapted(convert(transformer(), precision), ["up_proj"], init_lora_weights="pissa")


def test_a_saved_adapter_loads_in_each_way(tmp_path):
    peft = pytest.importorskip("peft")
    model, ids = transformer(), tokens()
    trained = adapted(copy.deepcopy(model), "all-linear")
    trained.save_pretrained(tmp_path)
    expected = logits(trained, ids)
    by_peft = peft.PeftModel.from_pretrained(calibrate(convert(copy.deepcopy(model), "fp8"), [ids]), tmp_path)
    convert(model, "fp8").load_adapter(tmp_path)
    torch.save(by_peft, tmp_path / "whole.pt")
    for loaded in (by_peft, model, torch.load(tmp_path / "whole.pt", weights_only=False)):
        assert_near(logits(loaded, ids), expected, "fp8")
    assert_same(logits(torch.compile(model, backend="aot_eager", fullgraph=True), ids), logits(model, ids))
    by_peft.load_state_dict(by_peft.state_dict())
    assert_near(logits(by_peft, ids), expected, "fp8")


@each("precision", [None, "int8", "int4_weight"])
@each(
    "options",
    [
        {"low_cpu_mem_usage": True},
        {"bias": "all"},
        {"bias": "lora_only"},
        *({"modules_to_save": [name]} for name in ("o_proj", "up_proj", "mlp", "lm_head")),
    ],
)
def test_an_adapter_of_the_float_model_loads_as_people_load_it(options, precision, tmp_path):
    peft, options = pytest.importorskip("peft"), dict(options)
    loading = {"low_cpu_mem_usage": options.pop("low_cpu_mem_usage", False)}
    model, ids = transformer(mlp_bias=True, num_hidden_layers=1), tokens()
    targets = ["q_proj"] if "modules_to_save" in options else ["q_proj", "gate_proj"]
    trained = adapted(rounded(model, precision), targets, **options)
    trained.save_pretrained(tmp_path / "floats")
    ours = peft.PeftModel.from_pretrained(convert(model, precision), tmp_path / "floats", **loading)
    assert_near(logits(ours, ids), logits(trained, ids), precision)
    if "modules_to_save" in options:
        ours.load_adapter(tmp_path / "floats", "second")
        ours.set_adapter("second")
        assert_near(logits(ours, ids), logits(trained, ids), precision)
        ours.save_pretrained(tmp_path / "ours", selected_adapters=["default"])
        saved = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "floats")]
        torch.testing.assert_close(*saved)


@each("use_dora", [False, True])
def test_all_linear_means_the_original_s_layers(use_dora):
    model, ids = transformer("llama", F32, num_hidden_layers=1), tokens()
    expected = logits(adapted(copy.deepcopy(model), "all-linear", use_dora=use_dora), ids)
    model = adapted(convert(model), "all-linear", use_dora=use_dora)
    assert_near(logits(model, ids), expected)
    assert_near(logits(model.merge_and_unload(), ids), expected)


def peft_methods():
    if importlib.util.find_spec("peft") is None:
        return []
    import peft

    kinds = peft.mapping.PEFT_TYPE_TO_CONFIG_MAPPING.values()
    return sorted(kind.__name__ for kind in kinds if "target_modules" in kind.__dataclass_fields__)


REQUIRED = {
    "AdaLoraConfig": {"total_step": 1},
    "BOFTConfig": {"boft_block_size": 8},
    "C3AConfig": {"block_size": 32},
    "FourierFTConfig": {"n_frequency": 100},
    "IA3Config": {"feedforward_modules": []},
    "VBLoRAConfig": {"vector_length": 32, "num_vectors": 4},
}


@each("method", peft_methods())
@each("precision", [None, "int8_weight"])
@each("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_every_method_is_right_or_raises(method, precision, kind):
    """Also where it merges. A method that fails on the float model too says nothing about us."""
    model, ids = transformer(kind, F32, num_hidden_layers=1, intermediate_size=256), tokens()
    targets, options = PROJECTIONS[kind][-3:], REQUIRED.get(method, {})

    def results(model):
        torch.manual_seed(0)
        model = adapted(model, targets, method, **options)
        yield logits(model, ids)
        yield logits(model.merge_and_unload(), ids)

    expected = []
    with contextlib.suppress(Exception):
        expected.extend(results(rounded(model, precision)))
    if not expected:
        pytest.skip("the float model does not take the method")
    ours = results(convert(model, precision))
    for wanted in expected:
        try:
            result = next(ours)
        except (RuntimeError, ValueError) as refusal:
            assert "tgemm: " in str(refusal) or "subclasses are not supported" in str(refusal)  # noqa: PT017
            return
        assert_near(result, wanted)
