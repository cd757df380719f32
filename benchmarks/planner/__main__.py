"""Time the planner's candidates on seeded shapes, judge its choices, and fit each kernel kind's model of time."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.harness.cases import Case
from benchmarks.planner.draw import Draw, draw, listed
from benchmarks.planner.sampler import JOBS, take_samples
from benchmarks.planner.samples import COSTS, FIT_ROUNDS, SAMPLES, Sample, SampleFile, report
from benchmarks.speed import Field, measure_all


def sample(args: argparse.Namespace) -> None:
    """time candidates, and store the times"""
    files = {kind: SampleFile(kind, args.samples) for kind in args.kinds}
    if args.append:
        files = {kind: file.read() for kind, file in files.items()}
    suite = [] if args.append else [Sample(*case) for case in listed()]
    wanted = {kind: suite + draw(kind, args.seed, args.shapes) for kind in files}
    take_samples(wanted, files, args.jobs, args.seconds, sustained=args.sustained)


def check(args: argparse.Namespace) -> None:
    """judge the planner's choice on new shapes"""
    with tempfile.TemporaryDirectory() as folder:
        files = {kind: SampleFile(kind, Path(folder)) for kind in args.kinds}
        take_samples({kind: draw(kind, args.seed, args.shapes) for kind in files}, files, args.jobs, args.seconds)
    for kind, file in files.items():
        report(kind, file.samples)


def race(args: argparse.Namespace) -> None:
    """race the planner's choice against the libraries, on new bfloat16 shapes of 65 to 8192 rows"""
    shapes = Draw(f"race {args.seed}")
    cases = [Case("unseen", "bf16", shapes.ragged_shape()) for _ in range(args.shapes)]
    measure_all(cases, Field(args.rivals), args.jobs)


def regret(args: argparse.Namespace) -> None:
    """judge the built library's choices on the stored samples; needs no GPU"""
    for kind in args.kinds:
        report(kind, SampleFile(kind, args.samples).read().samples)


def fit(args: argparse.Namespace) -> None:
    """rewrite the constants in csrc/; needs SciPy, and no GPU"""
    from benchmarks.planner.fit import fit

    torch.set_num_threads(1)
    for kind in args.kinds:
        fit(kind, SampleFile(kind, args.samples).read().samples, COSTS[kind], args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    subparsers = parser.add_subparsers(required=True, dest="command")
    runs = sample, check, race, regret, fit
    commands = {run: subparsers.add_parser(run.__name__, help=run.__doc__) for run in runs}
    shapes = {sample: None, check: 200, race: 100}  # of the commands that time
    for run, command in commands.items():
        command.set_defaults(run=run)
        if run is not race:
            command.add_argument("kinds", nargs="+", choices=list(COSTS), metavar="KIND", help=", ".join(COSTS))
        if run in (sample, regret, fit):
            command.add_argument("--samples", type=Path, default=SAMPLES, metavar="DIR", help="has a file a kind")
        if run in shapes:
            command.add_argument("--seed", type=int, default={sample: 1, check: 5, race: 8}[run])
            command.add_argument("--shapes", type=int, default=shapes[run], help="for each kind")
            command.add_argument("--jobs", type=int, default=JOBS)
        if run in (sample, check):
            command.add_argument("--seconds", type=float, default=600, help="stop after this long")
    commands[race].add_argument("--rivals", type=Path, metavar="DIR", help="the archive of `make rivals`, unpacked")
    commands[sample].add_argument("--append", action="store_true", help="keep the stored samples; give a new seed")
    commands[sample].add_argument("--sustained", action="store_true", help="long rounds, which meet the power limit")
    commands[fit].add_argument("--rounds", type=int, default=FIT_ROUNDS, help="each measures the model's slopes anew")
    args = parser.parse_args()
    if args.command not in ("regret", "fit") and not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and PyTorch finds none")
    args.run(args)


if __name__ == "__main__":
    main()
