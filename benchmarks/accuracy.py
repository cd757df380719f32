"""What conversion costs real models: the perplexity of two language models, and a classifier's agreement.

alice.txt holds chapters I to IV of Lewis Carroll's Alice's Adventures in Wonderland (1865), which is in the public
domain. It is Project Gutenberg's text, with a paragraph on each line.
"""

import argparse
import copy
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import torch_gemm

TEXT = (Path(__file__).parent / "alice.txt").read_text(encoding="utf-8")
LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VARIANTS = ("unquantised", "fp8", "fp8 calibrated", "fp8_block", "int8", "int8 calibrated")
WINDOW = 512
CALIBRATION_WINDOWS = 2


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    return float(torch.stack([model(ids, labels=ids, use_cache=False).loss for ids in windows.split(1)]).mean().exp())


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
        precision, _, calibrated = variant.partition(" ")
        converted = torch_gemm.convert(copy.deepcopy(model), None if precision == "unquantised" else precision)
        if calibrated:
            torch_gemm.calibrate(converted, calibration.split(1))
        results[variant] = perplexity(converted, held_out[:windows])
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
    args = parser.parse_args()
    original, converted = classifications(device=args.device)
    print(
        f"{CLASSIFIER}: calibrated int8 agrees on {int((original == converted).sum())} of {len(original)} sentences, "
        f"of which the original finds {int(original.sum())} positive"
    )
    for name in LANGUAGE_MODELS:
        results = perplexities(name, args.windows, device=args.device)
        for variant, value in results.items():
            print(f"{name}  {variant:16}{value:8.3f}  {value / results['original'] - 1:+.2%}")


if __name__ == "__main__":
    main()
