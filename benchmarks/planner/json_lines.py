"""The commands as release 0.1.0 spelled them. Their samples are lines of JSON, with every kernel kind in one file."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.cases import Shape
from benchmarks.planner.draw import draw, products_in
from benchmarks.planner.sampler import JOBS, MOST_CANDIDATES, take_samples
from benchmarks.planner.samples import COSTS, FIT_ROUNDS, Sample, SampleFile, kernel_kind_of, report

DAY = 24 * 3600


def by_kernel_kind(samples: list[Sample]) -> dict[str, list[Sample]]:
    kinds: dict[str, list[Sample]] = {}
    for sample in samples:
        kinds.setdefault(kernel_kind_of(sample.modelled()), []).append(sample)
    return kinds


def line_of(sample: Sample) -> str:
    modelled = sample.modelled()
    call = {"kind": sample.kind, "shape": sample.shape, "family": sample.family}
    return json.dumps(call | {"heats": sample.times, "final": {}, "choice": min(modelled, key=modelled.__getitem__)})


def read(paths: list[Path]) -> list[Sample]:
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    return [Sample(row["kind"], Shape(*row["shape"]), row["family"], row["heats"]) for row in rows]


def measure(args: argparse.Namespace) -> None:
    listed = [Sample(case.kind, case.shape, case.plan) for case in products_in(*args.suites)]
    wanted = by_kernel_kind(draw("sm90", args.seed, args.shapes) + listed)
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: SampleFile(kind, Path(folder)) for kind in wanted}
        take_samples(wanted, files, JOBS, DAY, args.candidates)
    args.out.write_text("".join(f"{line_of(sample)}\n" for file in files.values() for sample in file.samples))
    if args.command == "check":
        for kind, file in files.items():
            report(kind, file.samples)


def fit(args: argparse.Namespace) -> None:
    from benchmarks.planner.fit import FEWEST_SAMPLES, fit

    kinds = {kind: own for kind, own in by_kernel_kind(read(args.samples)).items() if len(own) >= FEWEST_SAMPLES}
    if not kinds:
        raise SystemExit(f"no kernel kind has {FEWEST_SAMPLES} samples in {', '.join(map(str, args.samples))}")
    for kind, samples in kinds.items():
        fit(kind, samples, COSTS[kind], FIT_ROUNDS)


def is_meant_by(words: list[str]) -> bool:
    """Every command of this form names a file, and none a kernel kind."""
    names_file = len(words) > 1 and (Path(words[1]).is_file() if words[0] == "fit" else any(map(str.isdigit, words)))
    return names_file and words[0] in ("sample", "check", "fit") and COSTS.keys().isdisjoint(words)


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    commands = parser.add_subparsers(required=True, dest="command")
    for command in map(commands.add_parser, ("sample", "check")):
        command.add_argument("seed", type=int)
        command.add_argument("out", type=Path, help="gets a line of JSON for each shape")
        command.add_argument("--shapes", type=int, default=200)
        command.add_argument("--candidates", type=int, default=MOST_CANDIDATES, help="the most to time for one shape")
        command.add_argument("--suites", type=Path, nargs="+", default=[], help="also time these files' cases")
        command.set_defaults(run=measure)
    command = commands.add_parser("fit")
    command.add_argument("samples", type=Path, nargs="+")
    command.set_defaults(run=fit)
    return parser
