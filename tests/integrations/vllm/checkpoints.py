"""`python -m tests.integrations.vllm.checkpoints FOLDER` writes small models in every format that vLLM's tests load.

The publishers' packages do not install beside vLLM, so this runs in another environment. Each folder also gets
`values.pt`, which has its weights in float32 under their original names.
"""

import copy
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import BF16, E4M3
from tests.support.publishers import WRITERS, by_auto_round, by_llmcompressor, by_modelopt, decoded, random_gptq
from tests.support.small_models import mixture, transformer
from torch_gemm import convert, quantize

SIZES = {"hidden_size": 256, "num_hidden_layers": 1, "head_dim": 128, "vocab_size": 128, "initializer_range": 0.05}
QWEN2 = SIZES | {"head_dim": 64}  # vLLM takes it to be a share of the hidden size


def llama():
    model = transformer("llama", intermediate_size=512, **SIZES)
    model.model.layers[0].mlp.up_proj.weight.data *= 3  # so that joined layers differ in their scales
    return model


MODELS = {
    "llama": llama,
    "qwen2": lambda: transformer("qwen2", intermediate_size=512, tie_word_embeddings=True, **QWEN2),
    "qwen3_moe": lambda: mixture("qwen3_moe", BF16, **SIZES),
    "qwen2_moe": lambda: mixture("qwen2_moe", BF16, **QWEN2 | {"shared_expert_intermediate_size": 256}),
    "mixtral": lambda: mixture("mixtral", BF16, **SIZES | {"intermediate_size": 256}),
    "gpt_oss": lambda: mixture("gpt_oss", BF16, **SIZES | {"hidden_size": 320, "intermediate_size": 160}),
}


def by_hand(rewrite, **settings):
    """For formats whose writers need a GPU. `rewrite` gives the tensors in place of a weight, by their suffixes."""

    def write(model, folder):
        model.save_pretrained(folder)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        for name in [name for name in tensors if re.search(r"_proj(\.weight)?$", name)]:
            if new := rewrite(name, tensors[name]):
                del tensors[name]
                tensors |= {name.removesuffix("weight") + suffix: x.contiguous() for suffix, x in new.items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["quantization_config"] = settings | {"modules_to_not_convert": ["model.layers.0.mlp.gate", "lm_head"]}
        (folder / "config.json").write_text(json.dumps(config))

    return write


def in_fp8(granularity, scale_name):
    def rewrite(name, weight):
        values, scale = quantize(weight, E4M3, granularity)
        return {"weight": values, scale_name: scale.reshape(()) if granularity == "tensor" else scale}

    return rewrite


def in_act_order(name, weight):
    tensors, _ = random_gptq(*weight.shape, size=64, shuffled=False)
    order = torch.randperm(weight.size(1), generator=torch.Generator().manual_seed(0))  # one for joined layers
    symmetric = torch.full_like(tensors["qzeros"], 0x77777777)
    return tensors | {"g_idx": tensors["g_idx"][order], "qzeros": symmetric, "scales": tensors["scales"] / 2}


def as_gpt_oss(name, weight):
    if weight.dim() == 3:
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        return {"_blocks": blocks, "_scales": torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)}


FORMATS = WRITERS | {
    "floats": lambda model, folder: model.save_pretrained(folder),
    "gptq_act_order": by_hand(in_act_order, quant_method="gptq", bits=4, group_size=64, desc_act=True, sym=True),
    "gptq_auto_round": by_auto_round("auto_round", bits=4, group_size=128, sym=True),
    "w8a8": by_llmcompressor("W8A8"),
    "fp8": by_llmcompressor("FP8_DYNAMIC"),
    "fp8_weight": by_llmcompressor(num_bits=8, type="float", strategy="channel"),
    "fp8_by_tensor": by_hand(in_fp8("tensor", "weight_scale"), quant_method="fp8", activation_scheme="dynamic"),
    "fp8_deepseek": by_hand(
        in_fp8("tile", "weight_scale_inv"), quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128] * 2
    ),
    "fp8_modelopt": by_modelopt("FP8_DEFAULT_CFG"),
    "mxfp4_blocks": by_hand(as_gpt_oss, quant_method="mxfp4"),
}
EVERYWHERE = ["floats", "gptq", "gptq_8_bits", "awq", "w4a16", "w4a16_asymmetric", "w8a16", "w8a8", "fp8", "fp8_block"]
EVERYWHERE += ["fp8_by_tensor", "fp8_deepseek", "mxfp4", "nvfp4"]
BY_MODELOPT = ["fp8_modelopt", "nvfp4_modelopt"]
CHECKPOINTS = {
    "llama": [*EVERYWHERE, *BY_MODELOPT, "gptq_act_order", "gptq_auto_round", "w4a16_by_channel", "fp8_weight"],
    "qwen3_moe": EVERYWHERE,
    "mixtral": BY_MODELOPT,
    "qwen2": ["floats"],
    "qwen2_moe": ["floats"],
    "gpt_oss": ["floats", "mxfp4_blocks"],
}


# Those that we save, by their precisions.
SAVED = ["fp8", "int8_weight", "int4_weight", "mxfp4_weight"]
SAVED = {"llama": [*SAVED, "fp8_weight", "int8", "fp8_block"], "qwen3_moe": SAVED, "mixtral": ["int4_weight"]}


def write_saved(original, precision, folder):
    model = convert(copy.deepcopy(original), precision)
    model.save_pretrained(folder, dequantize=True)
    values = {name: x.float() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    model.save_pretrained(folder)
    torch.save(values, folder / "values.pt")


def values_of(format, tensors):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = {name: x for name, x in tensors.items() if name.endswith(("weight", "bias", "_proj")) and x.itemsize > 1}
    values = {name: x for name, x in values.items() if x.is_floating_point()}
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        values[name] = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    for layer in {name.rpartition(".")[0] for name in tensors if re.search(r"\.(scales|weight_scale(_inv)?)$", name)}:
        own = {name.rpartition(".")[2].removesuffix("_inv"): x for name, x in tensors.items() if f"{layer}." in name}
        values[f"{layer}.weight"] = decoded(format, own)
    return {name: x.float() for name, x in values.items()}


def write_all(root):
    for kind, formats in CHECKPOINTS.items():
        torch.manual_seed(0)
        original = MODELS[kind]()
        for name, parameter in original.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(0, 0.2)
        for precision in SAVED.get(kind, ()):
            write_saved(original, precision, root / f"{kind}-saved-{precision}")
        for format in [format for format in formats if not (root / f"{kind}-{format}").exists()]:
            with tempfile.TemporaryDirectory() as name:
                copy.deepcopy(original).save_pretrained(floats := Path(name, "floats"))
                FORMATS[format](transformers.AutoModelForCausalLM.from_pretrained(floats), Path(name, "written"))
                (file,) = Path(name, "written").rglob("*.safetensors")
                torch.save(values_of(format, safetensors.torch.load_file(file)), file.with_name("values.pt"))
                shutil.move(file.parent, root / f"{kind}-{format}")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    write_all(Path(sys.argv[1]))
