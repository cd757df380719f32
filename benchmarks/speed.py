"""Race torch.ops.tgemm.gemm against PyTorch's best route to the same result, case by case."""

import argparse
import csv
import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

import torch_gemm
from benchmarks.floor import floor_microseconds
from benchmarks.timing import Contender, input_sets, race, size_of
from benchmarks.workloads import KINDS, Shape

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
    result = Result(case["group"], case["kind"], Shape(*(int(case[key]) for key in Shape._fields)))
    work = KINDS[result.kind](result.shape)
    sets = input_sets(work.make)
    try:
        output = work.ours(*sets[0])
    except NotImplementedError as error:
        result.failure = f"REFUSED {error}"
        return result

    contenders: dict[str, Contender] = {**work.peers, "tgemm": work.ours}
    if batch_invariant:
        contenders["invariant"] = partial(work.ours, batch_invariant=True)
    times = race(contenders, sets)
    result.peer = min(work.peers, key=times.__getitem__)
    result.peer_us, result.ours_us, result.invariant_us = times[result.peer], times["tgemm"], times.get("invariant", 0)
    result.floor_us = floor_microseconds(result.shape, sets[0][0].dtype, size_of(*sets[0], output))
    result.plan = str(torch_gemm.explain(**work.arguments(*sets[0])))

    exact = work.exact(*sets[0])
    relative_error = ((output.double() - exact).norm() / exact.norm()).item()
    if not relative_error <= work.tolerance:
        result.failure = f"WRONG, error {relative_error:.1e}"
    return result


def verdicts(results: list[Result]) -> Iterator[str]:
    """A line for each group. A refused or wrong case fails its group."""
    for bar in read_rows(HERE / "targets.csv"):
        group = [result for result in results if result.group == bar["group"]]
        if failures := sum(bool(result.failure) for result in group):
            yield f"{bar['group']:8}SHORT {failures} of {len(group)} refused or wrong"
        elif group:
            ratios = [result.ratio for result in group]
            mean, worst = statistics.geometric_mean(ratios), min(ratios)
            holds = mean >= float(bar["geomean"]) and worst >= float(bar["worst"])
            line = f"geomean x{mean:.3f} (bar {bar['geomean']}), worst x{worst:.3f} (bar {bar['worst']})"
            if group[0].invariant_us:
                cost = statistics.geometric_mean(result.invariant_us / result.ours_us for result in group)
                line += f", batch_invariant costs {cost - 1:.1%}"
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

    results = []
    for case in cases:
        if case["group"] in args.groups or not args.groups:
            results.append(measure(case, args.batch_invariant))
            print(results[-1], flush=True)
    print(*verdicts(results), sep="\n")
    if args.out:
        machine = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
        args.out.write_text(json.dumps(machine | {"results": [asdict(result) for result in results]}))


if __name__ == "__main__":
    main()
