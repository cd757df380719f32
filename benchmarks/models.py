"""Race models, converted or under our back end, against the originals, all compiled and in CUDA graphs.

Each contender has a process of its own, so that several compile at once. They are then timed in turns.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torch_gemm
from benchmarks.harness.kernels import longest_kernels
from benchmarks.report.models import Speed, write_speeds
from benchmarks.workloads.experts import with_grouped_mm
from benchmarks.workloads.models import BOTH, CASES, Case, new_input, new_model, step_of
from torch_gemm.formats import PRECISIONS
from torch_gemm.tuning.timing import Replay, size_of

ROUNDS = 9
MOST_AT_ONCE = 12  # contenders, for the memory of an 80 GB card
# Of the last hidden state, against the original's. Random weights amplify rounding more than trained ones.
TOLERANCES = {"unquantised": 0.05, "backend": 0.05, "fp8": 0.4, "fp8_block": 0.4, "int8": 0.4, "int8+calibrated": 0.1}
# These are held against their own weights' values in PyTorch's matmul, since 4 bits' error would hide a kernel's.
LOW_BIT_TOLERANCES = {precision: 0.05 for precision in PRECISIONS if precision.endswith("_weight")}
LOW_BIT_TOLERANCES |= {"int4_fp8": 0.4, "mxfp4_fp8": 0.4}
TOLERANCES |= LOW_BIT_TOLERANCES
# A rounding that changes a router's choice changes a token's state far more.
ROUTED_TOLERANCE = 0.2


def in_pytorchs_matmul(model: Any, run: Callable[[], Tensor]) -> Tensor:
    """What `run` gives if each converted layer's result comes from its dequantised weight."""

    def recompute(layer: torch_gemm.nn.Linear, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
        y = torch.nn.functional.linear(inputs[0], layer.weight.clone(), layer.bias)
        if layer.activation:  # under a hook, only a joined layer has one
            gate, up = y.float().chunk(2, -1)
            return (torch.nn.functional.silu(gate) * up).to(y.dtype)
        return y

    def recompute_experts(layer: torch_gemm.nn.Experts, inputs: tuple[Tensor, ...], _: Tensor) -> Tensor:
        gate_up, down = (getattr(layer, name).clone() for name in layer.weight_names)
        return with_grouped_mm(inputs[0], inputs[1], inputs[2], gate_up, down)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch_gemm.nn.Linear):
                hooks.enter_context(layer.register_forward_hook(recompute))
            elif isinstance(layer, torch_gemm.nn.Experts):
                hooks.enter_context(layer.register_forward_hook(recompute_experts))
        return run()


def sample_of(result: Tensor) -> list[float]:
    return result.flatten()[-(1 << 16) :].tolist()


def built(case: Case, variant: str, dtype: torch.dtype) -> tuple[Any, Callable[[Tensor], Tensor], Tensor]:
    """The model, its step and its input, with the same random values each time."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, ids, calibration = new_model(case, variant), new_input(case), new_input(case)
        if dtype != case.dtype:
            model, ids = model.to(dtype), ids.to(dtype) if ids.is_floating_point() else ids
        if variant not in (*case.originals, "backend"):
            torch_gemm.convert(model, None if variant == "unquantised" else variant.removesuffix("+calibrated"))
        if variant.endswith("+calibrated"):
            torch_gemm.calibrate(model, [calibration])
        return model, step_of(model, case), ids


def exact_sample(case: Case) -> list[float] | None:
    if case.wider is None:
        return None
    _, step, ids = built(case, "original", case.wider)
    return sample_of(step(ids))


def distance(sample: list[float], expected: list[float]) -> float:
    return math.dist(sample, expected) / math.hypot(*expected)


@dataclass(frozen=True)
class Prepared:
    sample: list[float]
    # None where the original's sample is the one to meet.
    expected: list[float] | None
    # Of the model in a wider type, from the original alone.
    exact: list[float] | None
    layer_bytes: int
    # Of a second torch.compile, which finds Inductor's caches warm.
    compile_seconds: float


class Contender:
    """The one in this process."""

    replay: Replay
    # The graph reads their memory.
    step: Callable[[Tensor], Tensor]
    ids: Tensor

    @classmethod
    def prepare(cls, case: Case, variant: str) -> Prepared:
        torch.set_grad_enabled(False)
        exact, precision = exact_sample(case) if variant == "original" else None, variant.removesuffix("+backend")
        model, step, cls.ids = built(case, precision, case.dtype)
        low_bit = precision in LOW_BIT_TOLERANCES
        expected = sample_of(in_pytorchs_matmul(model, lambda: step(cls.ids))) if low_bit else None
        for _ in range(2 if "backend" in case.bars and variant in ("original", "backend") else 1):
            torch.compiler.reset()
            start = time.process_time()  # the other contenders share the host
            backend = "tgemm" if variant.endswith("backend") else "inductor"
            cls.step = torch.compile(step, fullgraph=True, dynamic=False, backend=backend)
            sample = sample_of(cls.step(cls.ids))
            seconds = time.process_time() - start
        torch.cuda.empty_cache()
        cls.replay = Replay(cls.step, [(cls.ids,)], 20 if case.cached else 4)
        layers = [
            layer
            for layer in model.modules()
            if isinstance(layer, (torch.nn.Linear, torch_gemm.nn.Linear))
            or hasattr(layer, "nf")
            or isinstance(getattr(layer, "down_proj", None), Tensor)
        ]
        layer_bytes = sum(size_of(*layer.state_dict().values()) for layer in layers or [model])
        return Prepared(sample, expected, exact, layer_bytes, seconds)

    @classmethod
    def microseconds(cls) -> float:
        cls.replay.microseconds()  # the GPU comes from another process
        return cls.replay.microseconds()

    @classmethod
    def kernels(cls) -> str:
        return longest_kernels(cls.replay.microseconds, cls.replay.calls)


def report(name: str, workers: dict[str, ProcessPoolExecutor], prepared: dict[str, Prepared]) -> Iterator[Speed]:
    times: dict[str, list[float]] = {variant: [] for variant in workers}
    for turn in range(ROUNDS):
        for variant in list(workers)[:: 1 if turn % 2 else -1]:
            times[variant].append(workers[variant].submit(Contender.microseconds).result())
    original = min(statistics.median(times.pop(each)) for each in CASES[name].originals)
    theirs = prepared["original"]
    for variant, measured in times.items():
        ours = prepared[variant]
        error = distance(ours.sample, ours.expected or theirs.sample)
        tolerance = TOLERANCES[variant.removesuffix("+backend")]
        yield Speed(
            name,
            variant,
            original,
            statistics.median(measured),
            ours.layer_bytes / theirs.layer_bytes,
            ours.compile_seconds / theirs.compile_seconds,
            error,
            error <= max(tolerance, ROUTED_TOLERANCE if CASES[name].model == "qwen3_moe" else 0),
            theirs.exact and [distance(each.sample, theirs.exact) for each in (theirs, ours)],
        )


def line_of(speed: Speed) -> str:
    case = CASES[speed.case]
    bar = case.bars.get(speed.variant)
    verdict = "" if bar is None else f"{'holds' if speed.speed_up >= bar else 'SHORT'} (bar {bar})"
    if speed.variant == "backend":
        verdict += f"  warm compile x{speed.warm_compile:.2f}"
    if speed.wider_errors:
        verdict += "  from {0}: {2:.2e}, and the original {1:.2e}".format(case.wider, *speed.wider_errors)
    return (
        f"{speed.case:20}{speed.variant:21}original {speed.original_us:8.1f} us  ours {speed.ours_us:8.1f} us  "
        f"x{speed.speed_up:.3f}  weights {speed.weight_share:6.2%}  error {speed.error:.3f}  "
        f"{verdict if speed.is_right else 'WRONG'}"
    )


def profile(workers: dict[str, ProcessPoolExecutor]) -> None:
    wait([worker.submit(Contender.kernels) for worker in workers.values()])  # a profiler takes seconds to start
    for name, worker in workers.items():
        print(name, worker.submit(Contender.kernels).result(), sep="\n", flush=True)


def race(variants: dict[str, list[str]], profiles: bool) -> Iterator[Speed]:
    with ExitStack() as pools:
        workers = {
            name: {each: pools.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for each in own}
            for name, own in variants.items()
        }
        pending = {
            name: {each: worker.submit(Contender.prepare, CASES[name], each) for each, worker in own.items()}
            for name, own in workers.items()
        }
        # A contender that fails does not cost the others their compile.
        failures = [error for own in pending.values() for future in own.values() if (error := future.exception())]
        for name, own in pending.items():
            prepared = {each: future.result() for each, future in own.items() if not future.exception()}
            if all(each in prepared for each in CASES[name].originals):
                yield from report(name, {each: workers[name][each] for each in prepared}, prepared)
        if failures:
            raise failures[0]
        if profiles:
            profile({f"{name} {each}": worker for name in workers for each, worker in workers[name].items()})


def in_batches(variants: dict[str, list[str]]) -> Iterator[dict[str, list[str]]]:
    batch: dict[str, list[str]] = {}
    for name, own in variants.items():
        if batch and sum(map(len, batch.values())) + len(own) > MOST_AT_ONCE:
            yield batch
            batch = {}
        batch[name] = own
    yield batch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--variants", nargs="+", choices=[*TOLERANCES, *BOTH], help="instead of each case's own")
    parser.add_argument("--backend", action="store_true", help="the unconverted models under our back end alone")
    parser.add_argument("--profile", action="store_true", help="list each contender's kernels")
    parser.add_argument("--out", type=Path, help="write the results here, as docs/model_speeds.json has them")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")

    variants = {name: [*CASES[name].originals, *(args.variants or CASES[name].bars)] for name in args.cases}
    if args.backend:
        variants = {name: ["original", "backend"] for name, case in CASES.items() if "backend" in case.bars}
    speeds = []
    for batch in in_batches(variants):
        for speed in race(batch, args.profile):
            print(line_of(speed), flush=True)
            speeds.append(speed)
            if args.out:
                write_speeds(args.out, speeds)


if __name__ == "__main__":
    main()
