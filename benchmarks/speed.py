"""Race torch.ops.tgemm.gemm against PyTorch's best route to the same result, case by case."""

import argparse
import csv
import json
import math
import statistics
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from benchmarks.floor import floor_microseconds
from benchmarks.workloads import KINDS, Shape
from torch_gemm.tuning.timing import STEADY_ROUNDS, Contender, input_sets, race, size_of
from torch_gemm.tuning.tuning_file import use_plans

HERE = Path(__file__).parent


@dataclass
class Result:
    group: str
    kind: str
    shape: Shape
    failure: str = ""  # why the op's time does not count
    plan: str = ""
    peer: str = ""
    peer_us: float = 0
    ours_us: float = 0
    invariant_us: float = 0
    floor_us: float = 0

    @property
    def ratio(self) -> float:
        return self.peer_us / self.ours_us

    def teraflops(self, microseconds: float) -> float:
        return 2e-6 * math.prod(self.shape) / microseconds

    def __str__(self) -> str:
        case = f"{self.group:8}{self.kind:16}{'x'.join(map(str, self.shape)):21}"
        if self.failure:
            return case + self.failure
        return (
            f"{case}{self.peer:10}{self.peer_us:7.1f} us  ours {self.ours_us:7.1f} us  x{self.ratio:.2f}"
            f"  {self.ours_us / self.floor_us:5.2f} of floor"
        )


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def measure(case: dict[str, str], batch_invariant: bool) -> Result:
    result = Result(case["group"], case["kind"], Shape.of(case))
    work = KINDS[result.kind](result.shape)
    sets = input_sets(work.make)
    ours = partial(work.ours, plan=case.get("plan") or None)
    output = ours(*sets[0])

    contenders: dict[str, Contender] = {**work.peers, "tgemm": ours}
    if batch_invariant:
        contenders["invariant"] = partial(ours, batch_invariant=True)
    times = race(contenders, sets, STEADY_ROUNDS)
    result.peer = min(work.peers, key=times.__getitem__)
    result.peer_us, result.ours_us = round(times[result.peer], 2), round(times["tgemm"], 2)
    result.invariant_us = round(times.get("invariant", 0), 2)
    result.plan = work.plan(*sets[0], **ours.keywords)

    exact = work.exact(*sets[0])
    relative_error = ((output.double() - exact).norm() / exact.norm()).item()
    if not relative_error <= work.tolerance:
        result.failure = f"WRONG, error {relative_error:.1e}"
    operations = 2 * work.products * math.prod(result.shape)
    result.floor_us = round(floor_microseconds(result.kind, operations, size_of(*sets[0], output)), 2)
    return result


def measure_all(cases: list[dict[str, str]], batch_invariant: Container[str]) -> list[Result]:
    """The groups in `batch_invariant` are also timed with that option."""
    use_plans({})  # the bars are for the planner's choice
    results = []
    for case in cases:
        results.append(measure(case, case["group"] in batch_invariant))
        print(results[-1], flush=True)
    print(*verdicts(results), sep="\n")
    return results


def write_results(path: Path, results: list[Result]) -> None:
    machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    path.write_text(json.dumps(machine | {"results": [asdict(result) for result in results]}) + "\n")


def read_results(path: Path) -> tuple[str, list[Result]]:
    """The GPU's name, and the results."""
    stored = json.loads(path.read_text())
    return stored["device"], [Result(**row | {"shape": Shape(*row["shape"])}) for row in stored["results"]]


def mean_and_worst(results: list[Result]) -> tuple[float, float]:
    ratios = [result.ratio for result in results]
    return statistics.geometric_mean(ratios), min(ratios)


def cost_of_invariance(results: list[Result]) -> float:
    return statistics.geometric_mean(result.invariant_us / result.ours_us for result in results) - 1


def of_group(results: list[Result], group: str) -> list[Result]:
    return [result for result in results if result.group == group]


def verdicts(results: list[Result]) -> Iterator[str]:
    """A line for each group. A wrong case fails its group."""
    for bar in read_rows(HERE / "targets.csv"):
        group = of_group(results, bar["group"])
        if failures := sum(bool(result.failure) for result in group):
            yield f"{bar['group']:8}SHORT {failures} of {len(group)} wrong"
        elif group:
            mean, worst = mean_and_worst(group)
            holds = mean >= float(bar["geomean"]) and worst >= float(bar["worst"])
            line = f"geomean x{mean:.3f} (bar {bar['geomean']}), worst x{worst:.3f} (bar {bar['worst']})"
            if group[0].invariant_us:
                line += f", batch_invariant costs {cost_of_invariance(group):.1%}"
            yield f"{bar['group']:8}{'holds' if holds else 'SHORT'} {line}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help="of the suite; all by default")
    parser.add_argument("--suite", type=Path, default=HERE / "suite.csv")
    parser.add_argument("--out", type=Path, help="write the results here, as JSON")
    parser.add_argument("--batch-invariant", action="store_true", help="also time batch_invariant=True")
    args = parser.parse_args()
    cases = read_rows(args.suite)
    if unknown := set(args.groups) - {case["group"] for case in cases}:
        parser.error(f"{args.suite} has no group {', '.join(sorted(unknown))}")

    cases = [case for case in cases if case["group"] in args.groups or not args.groups]
    results = measure_all(cases, {case["group"] for case in cases if args.batch_invariant})
    if args.out:
        write_results(args.out, results)


if __name__ == "__main__":
    main()
