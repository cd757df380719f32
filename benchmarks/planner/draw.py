"""The shapes on which each kernel kind's candidates are timed. Sizes are uniform in their logarithm."""

import random
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from benchmarks.harness.cases import SUITE, Case, Shape, read_cases
from benchmarks.harness.stacks import top_k_of
from benchmarks.planner.samples import Sample
from benchmarks.workloads import experts, layers, tails

DENSE = {"bf16": 9, "fp8_row": 2, "fp8_block": 2, "int8": 2, "fp8_tensor_fast": 1, "bias_gelu": 1, "swiglu": 1}
DENSE |= {"tf32": 1, "tf32_nn": 1, "residual": 2}
RAGGED_SHARE, SMALL_SHARE = 0.4, 0.3
MULTISTAGE = {("fp32", "simt"): 3, ("fp64", None): 2, ("bf16", "sm80"): 3, ("int8", "sm80"): 1}
MULTISTAGE |= {("int4_weight", "sm80"): 6}
LOW_BIT = {"int4_weight": 12, "mxfp4_weight": 2, "int8_weight": 2, "fp8_weight": 1, "int4_fp8": 3}
LOW_BIT |= {"fp12_weight": 5, "mxfp4_fp8": 3}
EXPERTS = {"bf16": 5, "fp8_block": 3, "fp8": 1, "int8": 1, "int4_weight": 4, "mxfp4_weight": 2, "nvfp4_weight": 1}
EXPERTS |= {"fp12_weight": 1, "int8_weight": 1, "int4_fp8": 1, "mxfp4_fp8": 1}
SUITE_EXPERTS = {"bf16": "bf16", "block": "fp8_block", "int4": "int4_weight"}
SUITE_EXPERTS |= {"mxfp4": "mxfp4_weight", "mxfp4_fp8": "mxfp4_fp8"}

# The hidden size and the MLP's, of open models from 0.5 to 72 billion parameters
MODELS = [(896, 4864), (1536, 8960), (2048, 8192), (2048, 5632), (2304, 9216), (2560, 9728), (3072, 8192)]
MODELS += [(3584, 18944), (4096, 11008), (4096, 12288), (4096, 14336), (5120, 13824), (5120, 17408), (5120, 27648)]
MODELS += [(5376, 21504), (6144, 16384), (7168, 18432), (7168, 2048), (8192, 28672), (8192, 29568)]
# The same for models with experts, after how many of them one GPU has
MIXTURES = [(128, 2048, 768), (64, 2048, 1024), (64, 2048, 1408), (32, 2880, 2880), (32, 4096, 1536), (16, 7168, 2048)]
MIXTURES += [(64, 4096, 768), (256, 2048, 512), (8, 4096, 7168), (16, 4096, 3200), (32, 4096, 2048), (32, 1536, 512)]


class Draw(random.Random):
    def size(self, lowest: int, highest: int, multiple: int = 1) -> int:
        return round(lowest * float((highest / lowest) ** self.random()) / multiple) * multiple

    def any_shape(self, multiple: int, largest: int = 32768) -> Shape:
        return Shape(
            1, self.size(1, largest // 2), self.size(256, largest, multiple), self.size(256, largest, multiple)
        )

    def ragged_shape(self, multiple: int = 64) -> Shape:
        n, k = (self.size(768, 20000, multiple) for _ in "nk")
        return Shape(1, self.size(65, 8192), n, k)

    def small_shape(self) -> Shape:
        return Shape(self.size(1, 4000), self.size(4, 512), self.size(16, 512, 16), self.size(16, 512, 16))

    def layer_shape(self) -> Shape:
        """One of a transformer's linear layers, or its share on one of several GPUs."""
        hidden, inner = self.choice(MODELS)
        gpus = self.choice([1, 1, 1, 2, 4])

        def share(size: int) -> int:
            return -(-size // (128 * gpus)) * 128

        qkv = hidden + self.choice([1024, 2048, 2 * hidden])
        widening = [(share(outputs), hidden) for outputs in (qkv, inner, 2 * inner)]
        n, k = self.choice([*widening, (hidden, share(hidden)), (hidden, share(inner))])
        return Shape(1, self.size(*self.choices([(1, 64), (48, 512), (512, 8192)], [4, 5, 1])[0]), n, k)

    def dense(self) -> Sample:
        (kind,) = self.choices(list(DENSE), list(DENSE.values()))
        if self.random() < RAGGED_SHARE:
            kind = self.choice([kind, "bf16"])
            return Sample(kind, self.ragged_shape(128 if kind == "fp8_block" else 64))
        return Sample(kind, self.any_shape(128 if kind == "fp8_block" else self.choice([16, 64, 128, 128])))

    def low_bit(self) -> Sample:
        (kind,) = self.choices(list(LOW_BIT), list(LOW_BIT.values()))
        return Sample(kind, self.layer_shape())

    def grouped(self) -> Sample:
        """A layer of experts runs fewer rows than these without ordering them."""
        (precision,) = self.choices(list(EXPERTS), list(EXPERTS.values()))
        takes_any_k = precision in ("bf16", "mxfp4_weight", "nvfp4_weight")
        experts, hidden, inner = self.choice([each for each in MIXTURES if takes_any_k or each[1] % 128 == 0])
        top_k = top_k_of(experts)
        rows = top_k * self.size(max(2, experts // top_k // 8 + 1), 8192)
        product, n, k = self.choice([("gate_up", 2 * inner, hidden), ("down", hidden, inner)])
        return Sample(f"{product}_{precision}", Shape(experts, rows, n, k))

    def multistage(self) -> Sample:
        ((kind, family),) = self.choices(list(MULTISTAGE), list(MULTISTAGE.values()))
        if kind not in LOW_BIT and self.random() < SMALL_SHARE:
            return Sample(kind, self.small_shape(), family or "sm80")
        shape = self.layer_shape() if kind in LOW_BIT else self.any_shape(self.choice([16, 64, 128]), 16384)
        return Sample(kind, shape, family)

    def terms(self) -> Sample:
        """With few rows the thin kernel would be the first candidate, so there the family is named."""
        small = Shape(1, self.size(33, 2048), self.size(48, 2048, 4), self.size(64, 2048, 4))
        heads = Shape(self.size(2, 400), self.size(33, 1024), self.size(48, 1024, 16), self.size(64, 512, 16))
        (shape,) = self.choices([self.any_shape(self.choice([16, 64, 128]), 12288), small, heads], [5, 3, 2])
        return Sample(self.choice(["fp32", "fp32", "fp32_nn"]), shape, "sm90" if shape.m <= 32 else None)

    def thin(self) -> Sample:
        many, deep = self.size(256, 60000, self.choice([1, 64])), self.size(256, 16384, 64)
        few_rows, few_columns = Shape(1, self.size(1, 32), many, deep), Shape(1, many, self.size(1, 32), deep)
        dots = Shape(1, self.size(1, 16), self.size(1, 16), self.size(1 << 12, 1 << 24, 64))
        tiny = Shape(self.size(30, 100000), self.size(1, 32), self.size(1, 64), self.size(8, 256, self.choice([1, 8])))
        heads = Shape(self.size(8, 2000), self.size(1, 8), self.size(64, 2048, 16), self.size(16, 512, 16))
        (shape,) = self.choices([few_rows, few_columns, dots, tiny, heads], [6, 2, 1, 4, 1])
        return Sample(self.choice(["fp32", "fp32_nn", "tf32_nn", "fp64", "bf16", "bf16_nn", "bf16_nn"]), shape)


# How each kernel kind draws a shape, and how many it takes
DRAWS: dict[str, tuple[Callable[[Draw], Sample], int]] = {
    "sm90": (Draw.dense, 750),
    "sm90_swapped": (Draw.low_bit, 500),
    "sm90_grouped": (Draw.grouped, 1200),
    "sm90_terms": (Draw.terms, 300),
    "multistage": (Draw.multistage, 250),
    "thin": (Draw.thin, 600),
}


def draw(kernel_kind: str, seed: int, count: int | None = None) -> list[Sample]:
    generator = Draw(f"{kernel_kind} {seed}")
    one, usual_count = DRAWS[kernel_kind]
    return [one(generator) for _ in range(usual_count if count is None else count)]


def products_in(*suites: Path) -> list[Case]:
    """The cases that are one call of `gemm`, whose plans can be timed."""
    chains = {*experts.KINDS, *tails.KINDS, *layers.KINDS, "fp8_block_mlp"}
    return [case for case in read_cases(*suites) if case.kind not in chains]


def grouped_products_in(suite: Path) -> Iterator[tuple[str, Shape]]:
    """Those of the layers of experts that order their rows, and those that are cases themselves."""
    for case in read_cases(suite):
        (count, m, n, k), precision = case.shape, SUITE_EXPERTS.get(case.kind.partition("_")[2])
        if case.kind.startswith("grouped_"):
            yield f"down_{precision}", case.shape
        elif case.kind.startswith("moe_") and m > 1:
            yield f"gate_up_{precision}", Shape(count, m * top_k_of(count), 2 * n, k)
            yield f"down_{precision}", Shape(count, m * top_k_of(count), k, n)


@cache
def listed() -> list[tuple[str, Shape]]:
    """The suite's cases, which are mostly layers of real models."""
    return list(dict.fromkeys([*((case.kind, case.shape) for case in products_in(SUITE)), *grouped_products_in(SUITE)]))
