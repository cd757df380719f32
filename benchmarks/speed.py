"""Race tgemm against PyTorch's routes to the same result, and against the fastest other libraries."""

import argparse
import os
import time
from collections.abc import Container
from contextlib import closing
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness.cases import EXTRAS, SUITE, Case, read_cases
from benchmarks.harness.isolation import Crash, Worker, in_parallel
from benchmarks.measure import Field, Stage, compile_contenders, measure, race_contenders
from benchmarks.report.results import OURS, Result, Run, verdicts
from benchmarks.workloads.floor import PEAK_SHAPE, peak_kind
from benchmarks.workloads.kinds import KINDS

__all__ = ["Field", "measure", "measure_all"]

# Seconds before a contender counts as hung
PATIENCE_TO_COMPILE, PATIENCE_ONCE_COMPILED = 100, 40
WITH_INDUCTOR = {"fused", "mlp", "w8a8", "tail", "layer", "reduced", "odd_head", "moe", "moe_4bit"}


def surviving(stage: Stage, case: Case, field: Field, failures: dict[str, str], worker: Worker) -> Result:
    """A contender that ends its process is left out, and the others start again."""
    try:
        return worker.run(partial(stage, case, field, failures))
    except Crash as crash:
        if crash.suspect and crash.suspect not in failures:
            return surviving(stage, case, field, failures | {crash.suspect: f"CRASHED, {crash}"}, worker)
        return Result.of(case, {OURS: f"the case CRASHED, {crash}"} | failures)


def compile_all(cases: list[Case], field: Field, jobs: int) -> dict[Case, dict[str, str]]:
    """Gives each case's contenders that crashed, which need not do so again."""
    start = time.monotonic()
    peaks = [Case("sweep", kind, PEAK_SHAPE) for kind in {peak_kind(case.kind) for case in cases}]
    # Inductor takes longest, so it starts first.
    cases = sorted(cases + peaks, key=lambda case: case.group not in WITH_INDUCTOR)
    tasks = [partial(surviving, compile_contenders, case, field, {}) for case in cases]
    crashes = {}
    with in_parallel(tasks, jobs, PATIENCE_TO_COMPILE) as futures:
        for case, future in zip(cases, futures, strict=True):
            if (result := future.result()).failures:
                print("Compiling:", result, flush=True)
            crashes[case] = {name: reason for name, reason in result.failures.items() if reason.startswith("CRASHED")}
    print(f"Compiled in {time.monotonic() - start:.0f} s", flush=True)
    return crashes


def measure_all(cases: list[Case], field: Field, jobs: int = 0, out: Path | None = None) -> list[Result]:
    """In child processes, so the functions in `field.extra` must be picklable. `out` is written after each case."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # no pool of its own in each child
    run = Run(torch.cuda.get_device_name(), torch.__version__, [])
    crashes = compile_all(cases, field, jobs) if jobs else {}
    with closing(Worker(PATIENCE_ONCE_COMPILED if jobs else PATIENCE_TO_COMPILE)) as worker:
        for case in cases:
            run.results.append(surviving(race_contenders, case, field, crashes.get(case, {}), worker))
            print(run.results[-1], flush=True)
            if out:
                run.write(out)
    print(*verdicts(run.results), sep="\n")
    return run.results


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("groups", nargs="*", help="of the suite; all by default")
    parser.add_argument("--suite", type=Path, nargs="+", default=[SUITE, EXTRAS], metavar="FILE")
    parser.add_argument("--out", type=Path, help="write the results here, as JSON")
    parser.add_argument("--rivals", type=Path, metavar="DIR", help="the archive of `make rivals`, unpacked")
    parser.add_argument("--jobs", type=int, default=0, help="first compile every contender, in this many processes")


def chosen_cases(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Case]:
    cases = read_cases(*args.suite)
    if unknown := set(args.groups) - {case.group for case in cases}:
        parser.error(f"the suite has no group {', '.join(sorted(unknown))}")
    if unknown := {case.kind for case in cases} - set(KINDS):
        parser.error(f"there is no kind {', '.join(sorted(unknown))}, only {', '.join(KINDS)}")
    if args.rivals and not (args.rivals / "vllm_parts").is_dir():
        parser.error(f"{args.rivals} is not the unpacked archive of `make rivals`")
    if args.out and not args.out.parent.is_dir():
        parser.error(f"there is no folder {args.out.parent} for --out")
    if not torch.cuda.is_available():
        parser.error("timing needs a CUDA GPU, and PyTorch finds none")
    return [case for case in cases if case.group in args.groups or not args.groups]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--batch-invariant", action="store_true", help="also time batch_invariant=True")
    args = parser.parse_args()
    cases = chosen_cases(parser, args)
    invariant: Container[str] = {case.group for case in cases if args.batch_invariant}
    measure_all(cases, Field(args.rivals, invariant), args.jobs, args.out)


if __name__ == "__main__":
    main()
