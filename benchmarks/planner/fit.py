"""Finds the constants of a kernel kind's model that best explain its samples.

The unknowns are the logarithms of the factors on the present constants. Asking the library for the model's times is
what costs, so the search runs on a linear copy of their logarithms, within a radius in which that copy holds.
"""

import re
from pathlib import Path
from typing import Any

import torch
from scipy.optimize import minimize
from torch import Tensor

from benchmarks.planner.draw import listed
from benchmarks.planner.samples import Regret, Sample, choices

CONSTANT = re.compile(r"^(\s*(?:double |\.)\w+ = )([\d.e+-]+)(?=[;,])", re.MULTILINE)

REGRET_WEIGHT = 8  # a bad choice counts this many times as much as a bad estimate
MEAN_REGRET_WEIGHT = 12  # the square alone would neglect the many choices that are slightly bad
BAD_REGRET, BAD_REGRET_WEIGHT = 0.1, 30  # beyond this a user notices, however rare the shape
SHARPNESS = 150  # a plan that the model puts 0.7% behind has a third of the chance to be chosen
UNTIMED_REGRET = 0.04  # assumed, so that the model does not come to prefer what nobody has seen
LISTED_WEIGHT = 6
STIFFNESS = 0.05  # holds the constants that the samples say little about
FEWEST_SAMPLES = 5
DIFFERENCE, RADIUS, STEPS = 0.03, 0.5, 6


class Fit:
    """Tensors of times have an entry for each candidate of each sample. Tables have them in a row for each sample."""

    def __init__(self, samples: list[Sample], start: list[float], most: list[float]) -> None:
        self.samples, self.start = samples, torch.tensor(start, dtype=torch.float64)
        self.most_changes = (torch.tensor(most) / self.start).log()
        self.first = [sample.modelled(start) for sample in samples]
        counts = torch.tensor([len(plans) for plans in self.first])
        self.is_candidate = torch.arange(int(counts.max())) < counts[:, None]
        times = [
            each.times.get(plan, torch.inf) for each, plans in zip(samples, self.first, strict=True) for plan in plans
        ]
        measured = self.table(torch.tensor(times).log(), torch.inf)
        behind = measured - measured.amin(1, keepdim=True)
        self.measured = measured.nan_to_num(posinf=0)
        self.nearness = torch.exp(-2 * behind)
        self.regret = behind.nan_to_num(posinf=UNTIMED_REGRET)
        self.weights = torch.tensor([LISTED_WEIGHT if (each.kind, each.shape) in listed() else 1 for each in samples])
        self.changes = torch.zeros(len(start))
        self.times = self.modelled(self.changes)

    def table(self, values: Tensor, padding: float) -> Tensor:
        return torch.full(self.is_candidate.shape, padding).masked_scatter(self.is_candidate, values)

    def costs(self, changes: Tensor) -> list[float]:
        return (self.start * changes.double().exp()).tolist()

    def modelled(self, changes: Tensor) -> Tensor:
        costs = self.costs(changes)
        times: list[float] = []
        for sample, first in zip(self.samples, self.first, strict=True):
            times += map(sample.modelled(costs).get, first, first.values())
        return torch.tensor(times, dtype=torch.float64).log().float()

    def loss(self, times: Tensor, changes: Tensor, counted: Tensor) -> Tensor:
        modelled = self.table(times, 1e3)
        # Only the differences within a shape decide a choice, and those near its best most of all.
        errors = modelled - self.measured
        common = (errors * self.nearness).sum(1) / self.nearness.sum(1)
        misfit = (0.3 * common) ** 2 + ((errors - common[:, None]) * self.nearness).square().sum(1)
        likely_regret = (torch.softmax(-SHARPNESS * modelled, 1) * self.regret).sum(1)
        by_sample = misfit + MEAN_REGRET_WEIGHT * likely_regret + (REGRET_WEIGHT * likely_regret) ** 2
        by_sample += (BAD_REGRET_WEIGHT * (likely_regret - BAD_REGRET).relu()) ** 2
        return (by_sample * self.weights)[counted].sum() + (STIFFNESS * changes).square().sum()

    def best_step(self, slopes: Tensor, radius: float, counted: Tensor) -> Tensor:
        def loss_and_gradient(values: Any) -> tuple[float, Any]:
            step = torch.tensor(values, dtype=torch.float32, requires_grad=True)
            loss = self.loss(self.times + step @ slopes, self.changes + step, counted)
            return loss.item(), torch.autograd.grad(loss, step)[0].double().numpy()

        room = (self.most_changes - self.changes).clamp(0, radius)
        start, bounds = [0.0] * len(slopes), [(-radius, most) for most in room.tolist()]
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 40})
        return torch.tensor(found.x, dtype=torch.float32)

    def improve(self, counted: Tensor) -> None:
        """One measurement of the slopes, and the few steps that it is good for."""
        nudges = DIFFERENCE * torch.eye(len(self.changes))
        slopes = torch.stack([self.modelled(self.changes + nudge) - self.times for nudge in nudges]) / DIFFERENCE
        slopes, radius = slopes.nan_to_num(0, 0, 0), RADIUS
        for _ in range(STEPS):
            step = self.best_step(slopes, radius, counted)
            times = self.modelled(self.changes + step)
            if self.loss(times, self.changes + step, counted) < self.loss(self.times, self.changes, counted):
                self.changes, self.times = self.changes + step, times
            else:
                radius /= 2.5


def fit(kernel_kind: str, stored: list[Sample], header: Path, rounds: int) -> None:
    """Rewrites the header. All rounds but the last leave out a fifth of the samples, which then judge the fit."""
    text = header.read_text()
    start = [float(value) for _, value in CONSTANT.findall(text)]
    # The samples come from one GPU. A share above 1 could fit them, and would mislead on another.
    most = [1 if name.endswith("_share = ") else torch.inf for name, _ in CONSTANT.findall(text)]
    own = [sample for sample in stored if sample.kernel_kind == kernel_kind]
    samples = [choice.sample for choice in choices(own, start)]
    if len(samples) < FEWEST_SAMPLES:
        raise SystemExit(
            f"{len(samples)} of {len(stored)} samples have a candidate of {kernel_kind}, fewer than {FEWEST_SAMPLES}"
        )
    problem, held_out = Fit(samples, start, most), samples[4::5]
    print(f"Before: {Regret.of(choices(samples, start))}")
    print(f"Before, on the held-out fifth: {Regret.of(choices(held_out, start))}", flush=True)
    for _ in range(rounds - 1):
        problem.improve(torch.arange(len(samples)) % 5 != 4)
        print(f"Held-out fifth: {Regret.of(choices(held_out, problem.costs(problem.changes)))}", flush=True)
    problem.improve(torch.ones(len(samples), dtype=torch.bool))

    rounded = [f"{cost:.3g}" for cost in problem.costs(problem.changes)]
    made = choices(samples, list(map(float, rounded)))
    print(*sorted(made, key=lambda choice: choice.regret)[-3:], f"After, on all: {Regret.of(made)}", sep="\n")
    values = iter(rounded)
    header.write_text(CONSTANT.sub(lambda match: f"{match[1]}{next(values)}", text))
