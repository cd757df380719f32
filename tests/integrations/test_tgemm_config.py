"""`TgemmConfig`, in the loaders of transformers, diffusers and the libraries on top of them."""

import logging
import subprocess
import sys

import pytest
import torch
import transformers

from tests.integrations.test_from_pretrained import as_deepseek_does, by_hand, rewrite, tensors_in
from tests.integrations.test_other_libraries import flux
from tests.support import BF16, assert_same, each
from tests.support.publishers import tokenizer
from tests.support.small_models import assert_near, converted_layers, logits, tokens, transformer
from torch_gemm import TgemmConfig, convert, from_pretrained

pytestmark = pytest.mark.exhaustive

load = transformers.AutoModelForCausalLM.from_pretrained


def precisions_in(model):
    return {layer.precision for layer in converted_layers(model).values()}


def test_a_quantised_checkpoint_keeps_its_bits_and_other_calls_stay_the_library_s(tmp_path):
    by_hand(tmp_path, as_deepseek_does, quant_method="fp8", weight_block_size=[128, 128])
    model = load(tmp_path, quantization_config=TgemmConfig())
    assert precisions_in(model) == {"fp8_block", None}
    assert_same(logits(model, ids := tokens()), logits(from_pretrained(tmp_path), ids))
    transformer().save_pretrained(tmp_path / "floats")
    assert not converted_layers(load(tmp_path / "floats"))


def test_importing_tgemm_patches_neither_library():
    code = """
import torch_gemm, transformers, diffusers
for function in (transformers.PreTrainedModel.save_pretrained, diffusers.ModelMixin.save_pretrained):
    assert "torch_gemm" not in function.__code__.co_filename
assert "torch_gemm" not in transformers.modeling_utils.get_hf_quantizer.__code__.co_filename
"""
    pytest.importorskip("diffusers")
    subprocess.run([sys.executable, "-c", code], check=True)


@each("is_quantised", [False, True])
def test_what_is_missing_is_initialised_and_reported_as_without_us(is_quantised, tmp_path):
    (convert(transformer(), "int8") if is_quantised else transformer()).save_pretrained(tmp_path)
    lacking = "model.layers.0.self_attn.q_proj."
    rewrite(tmp_path, {name: x for name, x in tensors_in(tmp_path).items() if not name.startswith(lacking)})
    model, information = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, quantization_config=TgemmConfig("int8"), output_loading_info=True
    )
    assert set(information["missing_keys"]) == {"score.weight", f"{lacking}weight"}
    assert set(information["unexpected_keys"]) == {"lm_head.weight"}
    for weight in (model.score.weight, model.get_parameter(f"{lacking}weight")):
        assert float(weight.float().std()) == pytest.approx(model.config.initializer_range, rel=0.3)
    assert model(tokens()).logits.isfinite().all()


def test_a_tied_weight_counts_once(tmp_path, caplog):
    (model := transformer(tie_word_embeddings=True)).save_pretrained(tmp_path)
    with caplog.at_level(logging.INFO, "torch_gemm"):
        load(tmp_path, quantization_config=TgemmConfig("fp8"))
        convert(model, "fp8")
    assert caplog.messages[0] == caplog.messages[1]


def test_a_pipeline(tmp_path):
    (model := transformer()).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    options = {"model_kwargs": {"quantization_config": TgemmConfig("int8_weight")}, "device": "cpu"}
    pipeline = transformers.pipeline("text-generation", str(tmp_path), **options)
    assert_same(logits(pipeline.model, ids := tokens()), logits(convert(model, "int8_weight"), ids))
    assert pipeline("5", max_new_tokens=2)[0]["generated_text"].startswith("5")


def test_a_peft_folder(tmp_path):
    peft = pytest.importorskip("peft")
    transformer().save_pretrained(tmp_path / "base")
    adapted = peft.get_peft_model(
        load(tmp_path / "base"), peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    for auto in (transformers.AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        model = auto.from_pretrained(tmp_path / "adapter", quantization_config=TgemmConfig("int8_weight"))
        assert "int8_weight" in precisions_in(model)
        assert_near(logits(model, ids := tokens()), logits(adapted, ids), "int8_weight")


def test_a_timm_wrapper(tmp_path):
    pytest.importorskip("timm")
    config = transformers.TimmWrapperConfig(architecture="test_vit", num_labels=8)
    (model := transformers.TimmWrapperForImageClassification(config).eval()).save_pretrained(tmp_path)
    auto, images = transformers.AutoModelForImageClassification, torch.randn(1, 3, 160, 160)
    loaded = auto.from_pretrained(tmp_path, quantization_config=TgemmConfig("int8"))
    assert "int8" in precisions_in(loaded)
    loaded.save_pretrained(tmp_path / "saved")
    again = auto.from_pretrained(tmp_path / "saved", quantization_config=TgemmConfig())
    with torch.no_grad():
        assert_same(loaded(images).logits, convert(model, "int8")(images).logits)
        assert_same(again(images).logits, loaded(images).logits)


@each("precision", ["fp8", "nvfp4_weight"])
def test_a_sentence_transformer(precision, tmp_path):
    package = pytest.importorskip("sentence_transformers")

    def loaded(name, config):
        return package.SentenceTransformer(
            str(tmp_path / name), device="cpu", model_kwargs={"quantization_config": config}
        )

    transformer("bert").bert.save_pretrained(tmp_path / "floats")  # it has no pooler
    tokenizer().save_pretrained(tmp_path / "floats")
    model, texts = loaded("floats", TgemmConfig(precision)), ["5", "17"]
    assert precisions_in(model) == {precision}
    model.save(str(tmp_path / "saved"))
    assert_same(*(each.encode(texts, convert_to_tensor=True) for each in (loaded("saved", TgemmConfig()), model)))
    assert from_pretrained(tmp_path / "floats").pooler is not None


@each("precision", [None, "fp8", "int4_weight", "mxfp4_weight", "fp12_weight"])
@torch.no_grad()
def test_a_flux_transformer(precision, tmp_path):
    model, inputs = flux(pytest.importorskip("diffusers"))
    inputs = {name: x.to(BF16) for name, x in inputs.items()}
    model.to(BF16).save_pretrained(tmp_path / "floats", max_shard_size="1MB")
    load = type(model).from_pretrained
    loaded = load(tmp_path / "floats", quantization_config=TgemmConfig(precision), torch_dtype=BF16)
    assert precision in precisions_in(loaded)
    assert_same(expected := loaded(**inputs).sample, convert(model, precision)(**inputs).sample)
    loaded.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    size = sum(file.stat().st_size for file in (tmp_path / "saved").iterdir())
    assert size < 1.15 * sum(x.nbytes for x in loaded.state_dict().values())
    again = load(tmp_path / "saved", quantization_config=TgemmConfig(), torch_dtype=BF16)
    assert_same(again(**inputs).sample, expected)
    assert "quantization_config" not in again.config
    assert again.half().dtype == torch.float16


def test_a_diffusers_pipeline(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 1, "sample_size": 8}
    parts = diffusers.DiTTransformer2DModel(**sizes), diffusers.AutoencoderKL(), diffusers.DDIMScheduler()
    diffusers.DiTPipeline(*parts).save_pretrained(tmp_path / "floats")
    config = diffusers.PipelineQuantizationConfig(quant_mapping={"transformer": TgemmConfig("int8")})
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "floats", quantization_config=config)
    assert "int8" in precisions_in(pipeline.transformer)
    pipeline.save_pretrained(tmp_path / "saved")
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(again.transformer.state_dict(), pipeline.transformer.state_dict(), rtol=0, atol=0)
