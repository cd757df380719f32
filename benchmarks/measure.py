"""One case: check each contender against float64, and race those that pass."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness.cases import WITHOUT_RIVALS, Case
from benchmarks.harness.isolation import first_line, suspect
from benchmarks.harness.work import Function, Route, Work, on_sets, tidied
from benchmarks.report.results import INVARIANT, OURS, Result
from benchmarks.rivals import dense as rivals
from benchmarks.workloads.floor import floor_microseconds
from benchmarks.workloads.kinds import KINDS
from torch_gemm.tuning.timing import Replay, input_sets, race, size_of
from torch_gemm.tuning.tuning_file import use_plans

PEER_TOLERANCE = 8e-2  # only to see that it does the same work


@dataclass(frozen=True)
class Field:
    """Who races beside the op and PyTorch."""

    rivals: Path | None = None  # the unpacked archive
    batch_invariant: Container[str] = ()  # the groups that are also timed with this option
    extra: Mapping[str, Function] = field(default_factory=dict)  # with gemm's signature, for cases of one such call

    def routes(self, case: Case, work: Work) -> dict[str, Route]:
        use_plans({})  # the bars are for the planner's choice
        hint = {"plan": case.plan} if case.plan else {}
        routes = dict(work.peers)
        if self.rivals and case.group not in WITHOUT_RIVALS:
            rivals.find_in(self.rivals)
            routes |= work.rivals
        if work.is_one_gemm:
            routes |= {name: work.through(gemm, **hint) for name, gemm in self.extra.items()}
        routes[OURS] = work.ours(**hint)
        if case.group in self.batch_invariant:
            routes[INVARIANT] = work.ours(**hint, batch_invariant=True)
        return routes


@contextmanager
def on_trial(name: str, result: Result) -> Iterator[None]:
    """An error counts against this contender alone, unless it leaves CUDA unusable."""
    suspect(name)
    try:
        yield
    except Exception as error:
        result.failures[name] = first_line(error)
    torch.cuda.synchronize()
    suspect("")


def check(output: Tensor, exact: Tensor, tolerance: float) -> None:
    error = ((output.double() - exact).norm() / exact.norm()).item()
    if output.shape != exact.shape or not error <= tolerance:
        raise ValueError(f"WRONG, by {error:.1e}")


@torch.no_grad()
def compile_contenders(case: Case, field: Field, failures: dict[str, str]) -> Result:
    """Fill each contender's cache on disk. The result has no times."""
    result, work = Result.of(case, failures), KINDS[case.kind](case.shape)
    inputs = work.inputs()
    for name, route in field.routes(case, work).items():
        if name not in failures:
            with on_trial(name, result):
                on_sets(route, [inputs])(*inputs)
    del inputs
    torch.cuda.empty_cache()
    return result


@torch.no_grad()
def race_contenders(case: Case, field: Field, failures: dict[str, str]) -> Result:
    """The contenders that `failures` names are left out."""
    result, work = Result.of(case, failures), KINDS[case.kind](case.shape)
    torch.manual_seed(0)
    sets = input_sets(work.inputs, work.weight_bytes)
    exact = work.exact(*sets[0])
    contenders, bytes_moved = {}, 0
    for name, route in field.routes(case, work).items():
        if name in failures:
            continue
        with on_trial(name, result):
            contender = on_sets(route, sets)
            output = tidied(route, contender(*sets[0]), sets[0])
            tolerance = work.tolerance if name in (OURS, INVARIANT) else PEER_TOLERANCE
            check(output, work.answers[name](*sets[0]) if name in work.answers else exact, tolerance)
            Replay(contender, sets, 1).microseconds()  # a failure to capture shows here, and not in the race
            contenders[name], bytes_moved = contender, size_of(*sets[0], output) + work.weight_bytes
    if not contenders:
        return result

    times = {name: round(time, 2) for name, time in race(contenders, sets, case.rounds).items()}
    result.ours_us, result.invariant_us = times.get(OURS, 0), times.get(INVARIANT, 0)
    result.peers, result.rivals, result.extra = (
        {name: times[name] for name in names if name in times} for names in (work.peers, work.rivals, field.extra)
    )
    if result.ours_us:
        with on_trial("explain", result):
            result.plan = work.plan(*sets[0], plan=case.plan)
    if "floor" not in failures:
        with on_trial("floor", result):
            operations = work.operations(case.shape)
            result.floor_us = round(floor_microseconds(case.kind, operations, bytes_moved), 2)
    return result


Stage = Callable[[Case, Field, dict[str, str]], Result]


def measure(case: Case, extra: Mapping[str, Function] | None = None, rivals: Path | None = None) -> Result:
    """In this process."""
    return race_contenders(case, Field(rivals, extra=extra or {}), {})
