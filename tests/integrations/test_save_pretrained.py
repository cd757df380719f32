"""A converted model's folder: we restore its bits, and transformers its values."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import assert_same, each
from tests.support.small_models import LOW_BIT, PRECISIONS, assert_near, logits, ops_in, tokens, transformer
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
    if model.config.model_type == "llama":
        fresh.load_state_dict(tensors)
        assert_same(logits(fresh, ids), expected)

    settings = json.loads((folder / "config.json").read_text()).get("quantization_config")
    if settings:
        pytest.importorskip("compressed_tensors")
    stock, information = getattr(transformers, type(model).__name__).from_pretrained(folder, output_loading_info=True)
    assert not information["missing_keys"]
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
