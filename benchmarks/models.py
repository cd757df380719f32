"""Race models, converted or under our back end, against the originals, all compiled and in CUDA graphs.

Each contender has a process of its own, so that several compile at once. They are then timed in turns.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch
from torch import Tensor

import torch_gemm
from benchmarks.workloads.experts import with_grouped_mm
from benchmarks.workloads.models import BOTH, CASES, Case, new_input, new_model, step_of
from torch_gemm.formats import PRECISIONS
from torch_gemm.tuning.timing import Replay, size_of

ROUNDS = 9
MOST_AT_ONCE = 12  # contenders, for the memory of an 80 GB card
# Of the last hidden state, against the original's. Random weights amplify rounding more than trained ones.
TOLERANCES = {"bfloat16": 0.05, "backend": 0.05, "fp8": 0.4, "fp8_block": 0.4, "int8": 0.1}
# These are held against their own weights' values in PyTorch's matmul, since 4 bits' error would hide a kernel's.
LOW_BIT_TOLERANCES = {precision: 0.05 for precision in PRECISIONS if precision.endswith("_weight")}
LOW_BIT_TOLERANCES |= {"int4_fp8": 0.4, "mxfp4_fp8": 0.4}
TOLERANCES |= LOW_BIT_TOLERANCES
LOW_BIT_RUN = ["decode_1", "decode_16", "prefill"], ["int4_weight", "int4_fp8"]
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
            torch_gemm.convert(model, None if variant == "bfloat16" else variant)
        if variant == "int8":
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
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            cls.replay.microseconds()
        events = sorted(trace.key_averages(), key=lambda event: -event.device_time_total)[:14]
        calls = cls.replay.calls
        return "\n".join(f"{e.device_time_total / calls:10.1f} us {e.count // calls:4} x {e.key[:90]}" for e in events)


def report(name: str, workers: dict[str, ProcessPoolExecutor], prepared: dict[str, Prepared]) -> None:
    times: dict[str, list[float]] = {variant: [] for variant in workers}
    for turn in range(ROUNDS):
        for variant in list(workers)[:: 1 if turn % 2 else -1]:
            times[variant].append(workers[variant].submit(Contender.microseconds).result())
    original = min(statistics.median(times.pop(each)) for each in CASES[name].originals)
    for variant, measured in times.items():
        share = prepared[variant].layer_bytes / prepared["original"].layer_bytes
        error = distance(prepared[variant].sample, prepared[variant].expected or prepared["original"].sample)
        ours, bar = statistics.median(measured), CASES[name].bars.get(variant)
        verdict = "" if bar is None else f"{'holds' if original / ours >= bar else 'SHORT'} (bar {bar})"
        if variant == "backend":
            verdict += f"  warm compile x{prepared[variant].compile_seconds / prepared['original'].compile_seconds:.2f}"
        if exact := prepared["original"].exact:
            errors = (f"{distance(prepared[each].sample, exact):.2e}" for each in (variant, "original"))
            verdict += "  from {}: {}, and the original {}".format(CASES[name].wider, *errors)
        tolerance = max(
            TOLERANCES[variant.removesuffix("+backend")], ROUTED_TOLERANCE if CASES[name].model == "qwen3_moe" else 0
        )
        print(
            f"{name:20}{variant:21}original {original:8.1f} us  ours {ours:8.1f} us  x{original / ours:.3f}  weights "
            f"{share:6.2%}  error {error:.3f}  {verdict if error <= tolerance else 'WRONG'}",
            flush=True,
        )


def profile(workers: dict[str, ProcessPoolExecutor]) -> None:
    wait([worker.submit(Contender.kernels) for worker in workers.values()])  # a profiler takes seconds to start
    for name, worker in workers.items():
        print(name, worker.submit(Contender.kernels).result(), sep="\n", flush=True)


def race(variants: dict[str, list[str]], profiles: bool) -> None:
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
                report(name, {each: workers[name][each] for each in prepared}, prepared)
        if failures:
            raise failures[0]
        if profiles:
            profile({f"{name} {each}": worker for name in workers for each, worker in workers[name].items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=f"of {', '.join(CASES)}")
    parser.add_argument("--variants", nargs="+", choices=[*TOLERANCES, *BOTH], help="instead of those that have a bar")
    parser.add_argument("--low-bit", action="store_true", help="Llama in int4_weight and int4_fp8 alone")
    parser.add_argument("--backend", action="store_true", help="the unconverted models under our back end alone")
    parser.add_argument("--profile", action="store_true", help="list each contender's kernels")
    args = parser.parse_args()
    if args.low_bit:
        args.cases, args.variants = LOW_BIT_RUN
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")

    variants = {name: [*CASES[name].originals, *(args.variants or CASES[name].bars)] for name in args.cases}
    if args.backend:
        variants = {name: ["original", "backend"] for name, case in CASES.items() if "backend" in case.bars}
    batch: dict[str, list[str]] = {}
    for name, own in variants.items():
        if batch and sum(map(len, batch.values())) + len(own) > MOST_AT_ONCE:
            race(batch, args.profile)
            batch = {}
        batch[name] = own
    race(batch, args.profile)


if __name__ == "__main__":
    main()
