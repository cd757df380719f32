"""Stored times of candidate plans, and how far the planner's choice is behind the best of them.

A kernel kind's file has two sorts of line. `plan TEXT` gives the next number, from 0, to a plan's text with `#` for
each whole-number value. `KIND FAMILY BATCHxMxNxK MICROSECONDS ENTRY...` is one shape and its best time, where the entry
`7/4+35` says that plan 7 with the value 4 was 35 thousandths slower. Lines are only ever appended.
"""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness.cases import HERE, Shape
from benchmarks.planner.groups import PRODUCTS
from benchmarks.workloads.kinds import KINDS
from torch_gemm.ops.calls import Arguments

SAMPLES = HERE / "planner" / "timings"
COSTS = {
    "sm90": HERE.parent / "csrc/kernels/sm90/plain/costs.h",
    "sm90_swapped": HERE.parent / "csrc/kernels/sm90/swapped/costs.h",
    "sm90_grouped": HERE.parent / "csrc/kernels/sm90/swapped/grouped_costs.h",
    "sm90_terms": HERE.parent / "csrc/kernels/sm90/terms/costs.h",
    "multistage": HERE.parent / "csrc/kernels/multistage/costs.h",
    "thin": HERE.parent / "csrc/kernels/thin/costs.h",
}
FIT_ROUNDS = 4
WHOLE_VALUE = re.compile(r"(?<==)\d+(?=,|$)")


@dataclass
class Sample:
    kind: str
    shape: Shape
    family: str | None = None  # instead of the GPU's own
    times: dict[str, float] = field(default_factory=dict)  # microseconds of each plan

    def __str__(self) -> str:
        return f"{self.kind} {self.family or '-'} {self.shape}"

    @property
    def tf32(self) -> bool:
        return self.kind.startswith("tf32")

    @cached_property
    def _arguments(self) -> Arguments:
        if self.kind in PRODUCTS:
            return PRODUCTS[self.kind](self.shape) | {"arch": "sm_90"}
        work = KINDS[self.kind](self.shape)
        return work.arguments(*work.inputs("meta")) | {"arch": "sm_90"}

    def arguments(self, plan: str | None = None) -> Arguments:
        """For `explain`, on meta tensors. It sets PyTorch's TF32 switch, which is part of the call."""
        torch.backends.cuda.matmul.allow_tf32 = self.tf32
        return self._arguments | {"plan": plan or self.family or self._arguments.get("plan")}

    @property
    def kernel_kind(self) -> str:
        """Whose model its candidates judge: that of the first."""
        if self.kind in PRODUCTS:
            return "sm90_grouped"
        first = next(iter(self.modelled()))
        family = first.partition(":")[0]
        if family == "sm90" and self.kind.startswith("fp32"):
            return "sm90_terms"
        return "sm90_swapped" if "swap=1" in first else family if family in COSTS else "multistage"

    def modelled(self, costs: Sequence[float] | None = None) -> dict[str, float]:
        """The microseconds of each of the planner's candidates."""
        _, plans, times = torch.ops.tgemm._candidates.default(**self.arguments(), costs=costs)
        return dict(zip(plans, times, strict=True))


class SampleFile:
    def __init__(self, kernel_kind: str, folder: Path = SAMPLES) -> None:
        self.path = folder / f"{kernel_kind}.txt"
        self.patterns: list[str] = []
        self.samples: list[Sample] = []

    def read(self) -> "SampleFile":
        for first, *words in map(str.split, self.path.read_text().splitlines()):
            if first == "plan":
                self.patterns += words
                continue
            family, shape, best, *entries = words
            times = {}
            for plan, behind in (entry.split("+") for entry in entries):
                number, *values = plan.split("/")
                text = self.patterns[int(number)].replace("#", "{}").format(*values)
                times[text] = float(best) * (1 + int(behind) / 1000)
            sizes = Shape(*map(int, shape.split("x")))
            self.samples.append(Sample(first, sizes, None if family == "-" else family, times))
        return self

    def append(self, sample: Sample) -> None:
        """To what was read. If nothing was, it begins the file anew."""
        best, known = min(sample.times.values()), len(self.patterns)
        entries = []
        for plan, time in sample.times.items():
            if (pattern := WHOLE_VALUE.sub("#", plan)) not in self.patterns:
                self.patterns.append(pattern)
            numbers = [str(self.patterns.index(pattern)), *WHOLE_VALUE.findall(plan)]
            entries.append(f"{'/'.join(numbers)}+{round(1000 * (time / best - 1))}")
        lines = [*(f"plan {pattern}" for pattern in self.patterns[known:]), f"{sample} {best:.2f} {' '.join(entries)}"]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a" if self.samples else "w") as file:
            file.write("\n".join(lines) + "\n")
        self.samples.append(sample)


class Choice(NamedTuple):
    sample: Sample
    plan: str  # the model's choice among the timed plans that are still candidates
    regret: float  # its time over the best of those, less 1
    prefers_untimed: bool

    def __str__(self) -> str:
        return f"{self.sample}: {self.plan} is {self.regret:.1%} behind"


def choices(samples: list[Sample], costs: Sequence[float] | None = None) -> list[Choice]:
    """By the library's own constants, or by `costs`. A sample none of whose plans is still a candidate is left out."""
    found = []
    for sample in samples:
        modelled = sample.modelled(costs)
        if times := {plan: sample.times[plan] for plan in modelled if plan in sample.times}:
            plan = min(times, key=modelled.__getitem__)
            regret = times[plan] / min(times.values()) - 1
            found.append(Choice(sample, plan, regret, min(modelled.values()) < modelled[plan]))
    return found


class Regret(NamedTuple):
    shapes: int
    mean: float
    worst: float
    untimed: float  # the share of shapes on which the model prefers a plan that was not timed

    @classmethod
    def of(cls, made: list[Choice]) -> "Regret":
        regrets = [choice.regret for choice in made]
        mean = statistics.geometric_mean(1 + regret for regret in regrets) - 1
        return cls(len(made), mean, max(regrets), statistics.mean(choice.prefers_untimed for choice in made))

    def __str__(self) -> str:
        return (
            f"{self.shapes} shapes, behind the best candidate by {self.mean:.2%}, at worst {self.worst:.1%}; "
            f"an untimed plan is preferred on {self.untimed:.0%}"
        )


def report(kind: str, samples: list[Sample]) -> None:
    if made := choices(samples):
        print(*sorted(made, key=lambda choice: choice.regret)[-3:], f"{kind}: {Regret.of(made)}", sep="\n")
