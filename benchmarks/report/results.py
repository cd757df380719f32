"""The result of a case, the file of results, and each group's standing against its bars."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.harness.cases import BARS, EXTRAS, SUITE, Case, Shape, read_cases

OURS, INVARIANT = "tgemm", "batch_invariant"


@dataclass
class Result:
    """Times are in microseconds."""

    group: str
    kind: str
    shape: Shape
    hint: str | None = None
    plan: str = ""
    ours_us: float = 0
    invariant_us: float = 0
    floor_us: float = 0
    peers: dict[str, float] = field(default_factory=dict)  # PyTorch's routes
    rivals: dict[str, float] = field(default_factory=dict)
    extra: dict[str, float] = field(default_factory=dict)  # the caller's own, which no bar is against
    failures: dict[str, str] = field(default_factory=dict)  # why a contender has no time

    @classmethod
    def of(cls, case: Case, failures: dict[str, str]) -> "Result":
        return cls(case.group, case.kind, case.shape, case.plan, failures=dict(failures))

    @property
    def case(self) -> Case:
        return Case(self.group, self.kind, self.shape, self.hint)

    @property
    def is_complete(self) -> bool:
        return bool(self.ours_us and self.peers) and INVARIANT not in self.failures

    @property
    def peer_us(self) -> float:
        return min(self.peers.values())

    @property
    def best_us(self) -> float:
        return min((self.peers | self.rivals).values())

    @property
    def against_pytorch(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def against_best(self) -> float:
        return self.best_us / self.ours_us

    def teraflops(self, microseconds: float) -> float:
        return 2e-6 * math.prod(self.shape) / microseconds

    def __str__(self) -> str:
        words = [f"{name} {time:.1f}" for name, time in (self.peers | self.rivals | self.extra).items()]
        if self.ours_us:
            words.append(f"| ours {self.ours_us:.1f}")
        if self.is_complete:
            words.append(f"x{self.against_best:.2f}")
        words += [f"[{name}: {reason}]" for name, reason in self.failures.items()]
        return " ".join([str(self.case), *words])


@dataclass
class Run:
    device: str
    torch: str
    results: list[Result]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)) + "\n")

    @classmethod
    def read(cls, path: Path) -> "Run":
        stored = json.loads(path.read_text())
        results = [Result(**row | {"shape": Shape(*row["shape"])}) for row in stored["results"]]
        return cls(stored["device"], stored["torch"], results)


def merged(runs: list[Run]) -> Run:
    """In the suite's order. Of several results for one case, the last counts."""
    if len(machines := {(run.device, run.torch) for run in runs}) > 1:
        raise ValueError(f"the runs are from {sorted(machines)}, expected one GPU and one PyTorch")
    latest = {result.case: result for run in runs for result in run.results}
    listed = [Result.of(case, {}).case for case in read_cases(SUITE, EXTRAS)]
    return Run(*machines.pop(), [latest[case] for case in dict.fromkeys([*listed, *latest]) if case in latest])


def by_group(results: list[Result]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.group, []).append(result)
    return groups


def mean_and_worst(ratios: Iterable[float]) -> tuple[float, float]:
    ratios = list(ratios)
    return statistics.geometric_mean(ratios), min(ratios)


def cost_of_invariance(results: list[Result]) -> float:
    return statistics.geometric_mean(result.invariant_us / result.ours_us for result in results) - 1


def verdicts(results: list[Result]) -> Iterator[str]:
    """A line for each group. A refused or wrong case fails its group."""
    for name, group in by_group(results).items():
        complete, bars = [result for result in group if result.is_complete], BARS.get(name)
        holds = len(complete) == len(group)
        parts = [] if holds else [f"{len(group) - len(complete)} of {len(group)} refused or wrong"]
        if complete:
            mean, worst = mean_and_worst(result.against_best for result in complete)
            parts.append(f"geomean x{mean:.3f}, worst x{worst:.3f}")
            if bars:
                holds = holds and mean >= bars.mean and worst >= bars.worst
                parts[-1] += f" (bars {bars.mean:.2f}, {bars.worst:.2f})"
        for other in dict.fromkeys(other for result in complete for other in result.extra):
            mean, worst = mean_and_worst(each.extra[other] / each.ours_us for each in complete if other in each.extra)
            parts.append(f"against {other} x{mean:.3f}, worst x{worst:.3f}")
        if invariant := [result for result in complete if result.invariant_us]:
            parts.append(f"batch_invariant costs {cost_of_invariance(invariant):.1%}")
        yield f"{name:13}{'SHORT' if not holds else 'holds' if bars else '':6}{'; '.join(parts)}"
