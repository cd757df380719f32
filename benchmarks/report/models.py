"""The results of whole models, their files, and the docs' tables of them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.report.tables import Rows

ORIGINAL, BACKEND = "original", "backend"
# By model, and then by variant.
Perplexities = dict[str, dict[str, float]]

WORK = {
    "decode_1": "Llama, batch 1",
    "decode_16": "Llama, batch 16",
    "prefill": "Llama, 4096 tokens",
    "prefill_unmasked": "Llama, 4096 tokens, with SDPA's `is_causal`",
    "encoder": "BERT, 128×128 tokens with an `attention_mask`",
    "encoder_ids_only": "BERT, 128×128 tokens without one",
    "experts_1": "Qwen, batch 1",
    "experts_32": "Qwen, batch 32",
    "experts_4096": "Qwen, 4096 tokens",
    "vit": "ViT-L, 8 layers, 64 images",
    "whisper": "Whisper large-v3's encoder, 8 layers, 4 clips",
    "flux": "A diffusion block of Flux's sizes, 4608 tokens",
    "gpt2": "GPT-2 with its head, 8×1024 tokens",
    "encoder_float32": "BERT-base, 128×128 tokens",
    "distances": "Distances of 65,536 points to 4,096 centres, in 256 dimensions",
}
IN_FLOAT32 = ("encoder_float32", "distances")
ADVICE = {
    "unquantised": "Any GPU, with nothing lost",
    "fp12_weight": "A bfloat16 model whose accuracy must not change",
    "fp8": "Ada and Hopper, at any batch size",
    "int8": "Turing and Ampere, at large batches",
    "int8_weight": "Small batches, where accuracy comes first",
    "int4_weight": "Small batches, or the least memory",
    "int4_fp8": "Hopper, with little memory and long prompts",
}
ADVISED_CASES = {"decode_1": "Batch 1", "decode_16": "Batch 16", "prefill": "Prefill"}


@dataclass
class Speed:
    """Of one variant of a case. Times are in microseconds, and errors relative to a result's norm."""

    case: str
    variant: str
    original_us: float
    ours_us: float
    weight_share: float
    warm_compile: float  # over the original's
    error: float
    is_right: bool
    # The original's and ours, against the model in a wider type.
    wider_errors: list[float] | None

    @property
    def speed_up(self) -> float:
        return self.original_us / self.ours_us

    def cells(self) -> list[str]:
        return [f"{self.original_us:.0f}", f"{self.ours_us:.0f}", f"{self.speed_up:.2f}"]


def write_speeds(path: Path, speeds: list[Speed]) -> None:
    path.write_text(json.dumps(list(map(asdict, speeds))) + "\n")


def read_speeds(path: Path) -> list[Speed]:
    return [Speed(**row) for row in json.loads(path.read_text())]


def label(variant: str) -> str:
    precision, _, detail = variant.replace("+", " ").partition(" ")
    name = {ORIGINAL: ORIGINAL, "unquantised": "`None`", "llmcompressor": precision}.get(precision, f'`"{precision}"`')
    words = f"groups of {detail}" if detail.isdigit() else "under the back end" if detail == BACKEND else detail
    return ", ".join(filter(None, [name, words]))


def change(perplexities: dict[str, float], variant: str, digits: int) -> str:
    return f"{perplexities[variant] / perplexities[ORIGINAL] - 1:+.{digits}%}".replace("-", "\N{MINUS SIGN}")


def converted(speeds: list[Speed]) -> Rows:
    yield ["Case", "Work", "Precision", "Original, µs", "Converted, µs", "Speed-up", "Layers' bytes"]
    for case, work in WORK.items():
        for index, speed in enumerate(each for each in speeds if each.case == case and each.variant != BACKEND):
            names = ["", ""] if index else [f"`{case}`", work]
            yield [*names, label(speed.variant), *speed.cells(), f"{speed.weight_share:.1%}"]


def backend(speeds: list[Speed]) -> Rows:
    yield ["Work", "Inductor, µs", "tgemm, µs", "Speed-up", "Warm compile"]
    for speed in speeds:
        if speed.variant == BACKEND and speed.case not in IN_FLOAT32:
            yield [WORK[speed.case], *speed.cells(), f"{speed.warm_compile:.2f}"]


def float32_jobs(speeds: list[Speed]) -> Rows:
    yield ["Job", "Inductor, µs", "tgemm, µs", "Speed-up", "Inductor's error", "tgemm's"]
    for speed in speeds:
        if speed.case in IN_FLOAT32:
            errors = (f"{error:.1e}".replace("e-0", "e-") for error in speed.wider_errors or [])
            yield [WORK[speed.case], *speed.cells(), *errors]


def accuracy(perplexities: Perplexities) -> Rows:
    yield ["Precision", *(f"`{model}`" for model in perplexities)]
    for variant in next(iter(perplexities.values())):
        cells = (
            f"{own[variant]:.3f}" + ("" if variant == ORIGINAL else f" ({change(own, variant, 2)})")
            for own in perplexities.values()
        )
        yield [label(variant), *cells]


def precisions(speeds: list[Speed], perplexities: Perplexities) -> Rows:
    found = {(speed.case, speed.variant): speed for speed in speeds}
    yield ["Precision", "Choose it for", *ADVISED_CASES.values(), "Memory", "Perplexity of SmolLM2-135M, GPT-2"]
    for precision, advice in ADVICE.items():
        own = [found[case, precision] for case in ADVISED_CASES]
        changes = ", ".join(change(each, precision, 1) for each in perplexities.values())
        speed_ups = (f"{speed.speed_up:.2f}×" for speed in own)
        yield [label(precision), advice, *speed_ups, f"{own[0].weight_share:.0%}", changes]


def model_tables(speeds: list[Speed], perplexities: Perplexities) -> dict[str, Rows]:
    of_speeds = {table.__name__: table(speeds) for table in (converted, backend, float32_jobs)}
    return of_speeds | {"accuracy": accuracy(perplexities), "precisions": precisions(speeds, perplexities)}
