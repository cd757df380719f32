"""Time the planner's candidates on seeded random shapes, judge its choices, and fit its model of time."""

import argparse
import itertools
import json
import math
import random
import re
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.speed import read_rows
from benchmarks.workloads import KINDS, Shape
from torch_gemm.tuning.plans import Arguments, candidates
from torch_gemm.tuning.timing import Inputs, input_sets, race
from torch_gemm.tuning.tune import contenders_for
from torch_gemm.tuning.tuning_file import use_plans

COSTS = Path(__file__).parents[1] / "csrc" / "plan" / "costs.h"
CONSTANT = re.compile(r"(double \w+ = )([\d.e+-]+);")

SHARES = {"bf16": 9, "fp8_row": 2, "fp8_block": 2, "int8": 2, "fp8_tensor_fast": 1, "bias_gelu": 1, "swiglu": 1}
SHARES |= {"tf32": 1, "fp32": 1, "fp64": 1}

# A candidate that the model puts this far behind its choice is not timed.
HOPELESS = 2

# In the fit, a bad choice counts this many times as much as a bad estimate.
REGRET_WEIGHT = 8


@dataclass
class Sample:
    kind: str
    shape: Shape
    family: str | None = None  # instead of the GPU's own
    heats: dict[str, float] = field(default_factory=dict)  # microseconds of each plan, from short races
    final: dict[str, float] = field(default_factory=dict)  # of the planner's choice, the fastest two and the peers
    choice: str = ""

    def regret(self) -> float:
        return self.final[self.choice] / min(time for name, time in self.final.items() if name in self.heats)

    def speed_up(self) -> float:
        return min(time for name, time in self.final.items() if name not in self.heats) / self.final[self.choice]


def draw(seed: int, count: int) -> Iterator[Sample]:
    """Sizes are uniform in their logarithm."""
    generator = random.Random(seed)

    def size(lowest: int, highest: int, multiple: int) -> int:
        return round(lowest * math.pow(highest / lowest, generator.random()) / multiple) * multiple

    for kind in generator.choices(list(SHARES), list(SHARES.values()), k=count):
        multiple = 128 if kind == "fp8_block" else generator.choice([16, 64, 128, 128])
        yield Sample(kind, Shape(1, size(1, 16384, 1), size(256, 32768, multiple), size(256, 32768, multiple)))


def time_candidates(sample: Sample, most: int, with_final: bool) -> None:
    work = KINDS[sample.kind](sample.shape)
    sets = input_sets(work.make)
    arguments = work.arguments(*sets[0]) | {"plan": sample.family}
    operands: list[Inputs] = [(call["a"], call["b"]) for call in itertools.starmap(work.arguments, sets)]
    _, modelled = candidates(arguments)
    sample.choice = next(iter(modelled))
    plans = [plan for plan, time in modelled.items() if time < HOPELESS * modelled[sample.choice]][:most]
    contenders = contenders_for(arguments, plans)
    sample.heats = race(contenders, operands, rounds=3, round_microseconds=800)
    if with_final:
        finalists = {
            plan: contenders[plan] for plan in [sample.choice, *sorted(plans, key=sample.heats.__getitem__)[:2]]
        }
        sample.final = race(finalists | (work.peers if sample.kind == "bf16" else {}), operands, rounds=7)


def judge(samples: list[Sample]) -> None:
    for sample in sorted(samples, key=Sample.regret)[-3:]:
        print(f"{sample.kind} {sample.shape[1:]}: {sample.choice} is {sample.regret() - 1:.1%} behind")
    regrets = [sample.regret() for sample in samples]
    mean, worst = statistics.geometric_mean(regrets) - 1, max(regrets) - 1
    print(f"{len(samples)} shapes: behind the best candidate by {mean:.1%} (bar 3%), at worst {worst:.1%} (bar 15%)")
    if ratios := [sample.speed_up() for sample in samples if sample.kind == "bf16"]:
        mean, worst = statistics.geometric_mean(ratios), min(ratios)
        print(f"{len(ratios)} in bfloat16: x{mean:.3f} of cuBLAS and cuBLASLt (bar 1.03), at worst x{worst:.3f}")


def measure(args: argparse.Namespace) -> None:
    use_plans({})
    listed = [case for suite in args.suites for case in read_rows(suite)]
    samples = list(draw(args.seed, args.shapes))
    samples += [Sample(case["kind"], Shape.of(case), case.get("plan") or None) for case in listed]
    with args.out.open("w") as out:
        for sample in tqdm(samples, mininterval=10):
            time_candidates(sample, args.candidates, with_final=args.command == "check")
            print(json.dumps(asdict(sample)), file=out, flush=True)
    if args.command == "check":
        judge(samples)


def likely_regret(modelled: dict[str, float], measured: dict[str, float]) -> float:
    """Of the model's choice, smoothed so that it has a slope: a plan that is 2% behind has a third of the chance."""
    fastest, best = min(modelled.values()), min(measured.values())
    chances = {plan: (fastest / time) ** 55 for plan, time in modelled.items()}
    return sum(chance * math.log(measured[plan] / best) for plan, chance in chances.items()) / sum(chances.values())


class Fit:
    """Least squares on the logarithms of the constants."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self.calls: list[tuple[Arguments, bool]] = []
        for sample in samples:
            work = KINDS[sample.kind](sample.shape)
            arguments = work.arguments(*work.make()) | {"arch": "sm_90", "plan": sample.family}
            self.calls.append((arguments, sample.kind == "tf32"))
        self.start = [float(value) for _, value in CONSTANT.findall(COSTS.read_text())]

    def costs(self, logarithms: Any) -> list[float]:
        return [start * math.exp(change) for start, change in zip(self.start, logarithms, strict=True)]

    def residuals(self, logarithms: Any) -> list[float]:
        costs = self.costs(logarithms)
        residuals = [0.02 * change for change in logarithms]  # holds what the samples say little about
        for sample, (arguments, tf32) in zip(self.samples, self.calls, strict=True):
            torch.backends.cuda.matmul.allow_tf32 = tf32
            _, modelled = candidates(arguments | {"costs": costs})
            # Only the differences within a shape decide a choice, and those near its best most of all.
            best = min(sample.heats.values())
            plans = [plan for plan in sample.heats if plan in modelled]
            errors = [math.log(modelled[plan] / sample.heats[plan]) for plan in plans]
            weights = [(best / sample.heats[plan]) ** 2 for plan in plans]
            common = sum(map(math.prod, zip(errors, weights, strict=True))) / sum(weights)
            residuals += [0.3 * common, *((e - common) * weight for e, weight in zip(errors, weights, strict=True))]
            residuals.append(REGRET_WEIGHT * likely_regret({plan: modelled[plan] for plan in plans}, sample.heats))
        return residuals


def read_samples(paths: list[Path]) -> list[Sample]:
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return [Sample(**row | {"shape": Shape(*row["shape"])}) for row in rows]


def fit(args: argparse.Namespace) -> None:
    from scipy.optimize import least_squares

    problem = Fit(read_samples(args.samples))
    found = least_squares(problem.residuals, [0] * len(problem.start), max_nfev=10)
    values = iter(problem.costs(found.x))
    COSTS.write_text(CONSTANT.sub(lambda match: f"{match[1]}{next(values):.3g};", COSTS.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    for name, summary in {"sample": "time candidates", "check": "time them, and judge the planner's choice"}.items():
        command = commands.add_parser(name, help=summary)
        command.add_argument("seed", type=int)
        command.add_argument("out", type=Path, help="gets a line of JSON for each shape")
        command.add_argument("--shapes", type=int, default=200)
        command.add_argument("--candidates", type=int, default=24, help="the most to time for one shape")
        command.add_argument("--suites", type=Path, nargs="+", default=[], help="also time these files' cases")
        command.set_defaults(run=measure)
    command = commands.add_parser("fit", help="rewrite csrc/plan/costs.h; needs SciPy, and no GPU")
    command.add_argument("samples", type=Path, nargs="+")
    command.set_defaults(run=fit)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
