"""What conversion costs real models: the perplexity of two language models, and a classifier's agreement.

alice.txt holds chapters I to IV of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in the public
domain. It is Project Gutenberg's text, with a paragraph on each line.
"""

import argparse
import copy
import importlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import torch_gemm
from torch_gemm.nn.linear import is_conv1d, is_linear

TEXT = (Path(__file__).parent / "alice.txt").read_text(encoding="utf-8")
LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VARIANTS: tuple[str, ...] = ("unquantised", "fp8", "fp8 calibrated", "fp8_block", "int8", "int8 calibrated")
# A number is the size of a group. "llmcompressor" is that package's plain rounding to int4.
VARIANTS += ("fp12_weight", "int8_weight", "fp8_weight", "mxfp4_weight", "nvfp4_weight", "int4_fp8", "mxfp4_fp8")
VARIANTS += ("int4_weight", "llmcompressor 128", "int4_weight 32", "llmcompressor 32")
WINDOW = 512
CALIBRATION_WINDOWS = 2


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    return float(torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows.split(1)]).mean().exp())


@torch.no_grad()
def rounded_by_llmcompressor(model: Any, group_size: int) -> Any:
    """A copy whose layers hold the values of llmcompressor's data-free W4A16.

    It takes neither `Conv1D` nor a short last group, so it sees each weight as a `Linear`'s, padded with zeros.
    """
    llmcompressor, modifiers, quantization = map(
        importlib.import_module,
        ("llmcompressor", "llmcompressor.modifiers.quantization", "compressed_tensors.quantization"),
    )
    result, padded = copy.deepcopy(model), copy.deepcopy(model)
    layers = {name: layer for name, layer in result.named_modules() if is_linear(layer) and name != "lm_head"}
    weights = {name: layer.weight.t() if is_conv1d(layer) else layer.weight for name, layer in layers.items()}
    for name, weight in weights.items():
        values = torch.nn.functional.pad(weight, (0, -weight.size(1) % group_size))
        padded.set_submodule(name, torch.nn.Linear(values.size(1), len(values), bias=False, device="meta"))
        padded.get_submodule(name).weight = torch.nn.Parameter(values.contiguous())
    scheme = quantization.preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = group_size
    recipe = modifiers.QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
    llmcompressor.oneshot(model=padded, recipe=recipe)
    for name, weight in weights.items():
        layer = padded.get_submodule(name)
        values = quantization.fake_quantize(layer.weight, layer.weight_scale, None, scheme.weights)
        weight.copy_(values[:, : weight.size(1)])
    return result


def variant_of(model: Any, variant: str, calibration: Tensor) -> Any:
    precision, _, detail = variant.partition(" ")
    if precision == "llmcompressor":
        return rounded_by_llmcompressor(model, int(detail))
    group_size = int(detail) if detail.isdigit() else None
    converted = torch_gemm.convert(
        copy.deepcopy(model), None if precision == "unquantised" else precision, group_size=group_size
    )
    return torch_gemm.calibrate(converted, calibration.split(1)) if detail == "calibrated" else converted


def perplexities(
    name: str, windows: int, variants: tuple[str, ...] = VARIANTS, dtype: str = "auto", device: str = "cpu"
) -> dict[str, float]:
    """Of the "original" and of each variant, on the first windows of the text. Calibration reads the last."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt", verbose=False).input_ids[0]
    text = tokens.unfold(0, WINDOW, WINDOW).to(device)
    held_out, calibration = text[:-CALIBRATION_WINDOWS], text[-CALIBRATION_WINDOWS:]
    if not 0 < windows <= len(held_out):
        raise SystemExit(f"windows is {windows}, expected 1 to {len(held_out)}")
    results = {"original": perplexity(model.to(device), held_out[:windows])}
    for variant in variants:
        results[variant] = perplexity(variant_of(model, variant, calibration), held_out[:windows])
    return results


@torch.no_grad()
def classifications(count: int = 200, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """The classes of the first sentences, by the original and by int8 that is calibrated on the last 32."""
    model: Any = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    tokenizer = AutoTokenizer.from_pretrained(CLASSIFIER)
    sentences = [sentence for sentence in re.split(r"(?<=[.!?])'?\s+(?=['A-Z])", TEXT) if len(sentence.split()) >= 5]
    batches = [tokenizer(sentence, return_tensors="pt").to(device) for sentence in sentences]
    held_out, calibration = batches[:-32][:count], batches[-32:]

    def classes() -> Tensor:
        return torch.cat([model(**batch).logits.argmax(-1) for batch in held_out])

    model.to(device)
    original = classes()
    torch_gemm.calibrate(torch_gemm.convert(model, "int8"), calibration)
    return original, classes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--variants", nargs="+", default=VARIANTS, choices=VARIANTS)
    parser.add_argument("--out", type=Path, help="write the perplexities here, as docs/perplexities.json has them")
    args = parser.parse_args()
    original, converted = classifications(device=args.device)
    print(
        f"{CLASSIFIER}: calibrated int8 agrees on {int((original == converted).sum())} of {len(original)} sentences, "
        f"of which the original finds {int(original.sum())} positive"
    )
    results = {}
    for name in LANGUAGE_MODELS:
        results[name] = own = perplexities(name, args.windows, tuple(args.variants), device=args.device)
        for variant, value in own.items():
            print(f"{name}  {variant:20}{value:8.3f}  {value / own['original'] - 1:+.2%}")
    if args.out:
        args.out.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
