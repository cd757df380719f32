"""Quantised checkpoints, written by their publishers' own packages, and a decoding that shares no code with ours."""

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support import BF16
from torch_gemm.nn import Linear


def original_llama():
    """K is 256 and 384, so that every layer has several groups, and no two projections have the same range."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=96)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(3)
    return model


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(96)}, unk_token="0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")


def by_auto_round(format, **options):
    def write(model, folder):
        auto_round = pytest.importorskip("auto_round")
        rounding = auto_round.AutoRound(model, tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
        rounding.quantize_and_save(str(folder), format=format)

    return write


def by_llmcompressor(scheme=None, calibrates=False, **weights):
    def write(model, folder):
        llmcompressor = pytest.importorskip("llmcompressor")
        from llmcompressor.modifiers.quantization import QuantizationModifier

        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        what = {"targets": "Linear", "scheme": scheme} if scheme else {"config_groups": groups}
        routers = ["re:.*mlp.gate$"] * ("moe" in model.config.model_type)
        recipe = QuantizationModifier(**what, ignore=["lm_head", *routers])
        samples = torch.utils.data.DataLoader([{"input_ids": torch.arange(32)}]) if calibrates else None
        llmcompressor.oneshot(model=model, processor=tokenizer(), recipe=recipe, dataset=samples)
        model.save_pretrained(folder, save_compressed=True)

    return write


def by_modelopt(recipe):
    def write(model, folder):
        quantization = pytest.importorskip("modelopt.torch.quantization")
        from modelopt.torch.export import export_hf_checkpoint

        quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.arange(32)[None]))
        export_hf_checkpoint(model, export_dir=folder)

    return write


def by_bitsandbytes(model, folder):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    type(model).from_pretrained(model.name_or_path, quantization_config=config, device_map="cpu").save_pretrained(
        folder
    )


WRITERS = {
    "gptq": by_auto_round("auto_gptq", bits=4, group_size=128, sym=True),
    "gptq_asymmetric": by_auto_round("auto_gptq", bits=4, group_size=32, sym=False),
    "gptq_8_bits": by_auto_round("auto_gptq", bits=8, group_size=128, sym=True),
    "awq": by_auto_round("auto_awq", bits=4, group_size=128, sym=False),
    "w4a16": by_llmcompressor("W4A16"),
    "w4a16_asymmetric": by_llmcompressor("W4A16_ASYM"),
    "w4a16_by_channel": by_llmcompressor(num_bits=4, type="int", strategy="channel", symmetric=True),
    "w8a16": by_llmcompressor("W8A16"),
    "w8a16_asymmetric": by_llmcompressor(num_bits=8, type="int", strategy="group", group_size=64, symmetric=False),
    "w4a8": by_llmcompressor("W4AFP8"),
    "fp8_block": by_llmcompressor("FP8_BLOCK"),
    "mxfp4": by_llmcompressor("MXFP4A16"),
    "nvfp4": by_llmcompressor("NVFP4A16"),
    "nvfp4_modelopt": by_modelopt("NVFP4_DEFAULT_CFG"),
    "nf4": by_bitsandbytes,
}


def written(layout, folder):
    original_llama().save_pretrained(folder / "original")
    WRITERS[layout](transformers.AutoModelForCausalLM.from_pretrained(folder / "original"), folder / layout)
    (file,) = (folder / layout).rglob("*.safetensors")
    return safetensors.torch.load_file(file)


def fields(words, bits, axis):
    """Each word's fields, the lowest first, along the axis."""
    shifts = np.arange(0, 8 * words.itemsize, bits)
    values = (np.moveaxis(words.astype(np.int64), axis, -1)[..., None] >> shifts) % 2**bits
    return np.moveaxis(values.reshape(*values.shape[:-2], -1), -1, axis)


def e2m1(codes):
    exponent, mantissa = codes % 8 // 2, codes % 2
    return (1 - 2 * (codes // 8)) * np.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))


def decoded(layout, tensors):
    """One layer's `[N, K]` weight in float64."""
    t = {name: (x.double() if x.is_floating_point() else x).numpy() for name, x in tensors.items()}
    bits = 8 if layout.startswith(("w8", "gptq_8")) else 4
    if layout.startswith("gptq"):
        ones = sum(1 << shift for shift in range(0, 32, bits))
        zeros = fields(t["qzeros"].view(np.uint32) + np.uint32(ones), bits, 1)
        q = fields(t["qweight"], bits, 0)
        group = t.get("g_idx", np.arange(len(q)) * len(zeros) // len(q))
        return torch.tensor((q - zeros[group]) * t["scales"][group]).t()
    if layout == "awq":
        columns = (np.arange(0, t["scales"].shape[1], 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).flatten().argsort()
        q, zero = (fields(t[name], 4, 1)[:, columns].T for name in ("qweight", "qzeros"))
        scale = t["scales"].T
    elif "fp4" in layout:
        q, zero, scale = e2m1(fields(t.get("weight_packed", t.get("weight")), 4, 1)), 0, t["weight_scale"]
        scale = 2.0 ** (scale.astype(int) - 127) if layout == "mxfp4" else scale
        scale = scale / t.get("weight_global_scale", 1) * t.get("weight_scale_2", 1)
    elif "weight_packed" in t:
        q, scale = fields(t["weight_packed"], bits, 1), t["weight_scale"]
        zero = fields(t["weight_zero_point"], bits, 0) if "weight_zero_point" in t else 2 ** (bits - 1)
    else:
        q, zero, scale = t["weight"], 0, t["weight_scale"]
        scale = np.atleast_2d(scale)
        scale = scale.repeat(len(q) // len(scale), 0)
    size = q.shape[1] // scale.shape[1]
    return torch.tensor((q - np.broadcast_to(zero, scale.shape).repeat(size, 1)) * scale.repeat(size, 1))


def words(values, bits, axis):
    """The inverse of `fields`, as int32."""
    grouped = np.moveaxis(values.numpy().astype(np.uint32), axis, -1)
    grouped = grouped.reshape(*grouped.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits, dtype=np.uint32)
    return torch.tensor(np.moveaxis(grouped.sum(-1, dtype=np.uint32), -1, axis).view(np.int32))


def random_gptq(outputs, inputs, size=32, version=1, shuffled=True):
    """What auto-round does not write: `desc_act`, version 2, and zero points from 0 to 15. And its values."""
    with torch.device("cpu"):
        q, zero = torch.randint(16, (inputs, outputs)), torch.randint(16, (-(-inputs // size), outputs))
        scales = (2.0 ** torch.randint(-8, -5, zero.shape) * (2 * torch.randint(2, zero.shape) - 1)).half()
        g_idx = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
        tensors = {"qweight": words(q, 4, 0), "scales": scales, "g_idx": g_idx.int()}
        tensors["qzeros"] = words(zero, 4, 1) - (0x11111111 if version == 1 else 0)
    device = torch.get_default_device()
    values = ((q - zero[g_idx]) * scales.float()[g_idx]).t()
    return {name: tensor.to(device) for name, tensor in tensors.items()}, values.to(device)


def act_order_layer(outputs, inputs, **options):
    return Linear.from_quantized(**random_gptq(outputs, inputs)[0], **options)
