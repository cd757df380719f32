"""Chooses the candidates of each shape, compiles them on all cores without the GPU, and has them timed."""

import os
import random
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, TimeoutError, as_completed
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice

import torch

import torch_gemm
from benchmarks.harness.isolation import Crash, Worker, first_line, in_parallel
from benchmarks.planner.samples import Sample, SampleFile
from benchmarks.planner.stopwatch import Heat, Layout, time_heats
from torch_gemm.tuning.timing import ROTATE_BYTES

BEST_FEW, AT_RANDOM, MOST_CANDIDATES = 5, 2, 16
REACH = 3  # a candidate that the model puts this far behind its choice is not timed
LONGEST_MICROSECONDS = 3000
SHAPES_AT_ONCE = 8  # which a crash loses
PATIENCE_TO_COMPILE, PATIENCE_TO_TIME = 120, 25
JOBS = max(1, len(os.sched_getaffinity(0)) - 1)


def worth_timing(sample: Sample, modelled: dict[str, float]) -> list[str]:
    """The model's best few, its best of each design, and a few others, since the model may be wrong."""
    near = sorted(
        (plan for plan in modelled if modelled[plan] < REACH * min(modelled.values())), key=modelled.__getitem__
    )
    designs: dict[object, str] = {}
    for plan in near:
        tile = torch_gemm.explain(**sample.arguments(plan)).tile
        designs.setdefault((tile, re.sub(r"\d", "", plan)), plan)
    chosen = list(dict.fromkeys([*near[:BEST_FEW], *designs.values()]))[: MOST_CANDIDATES - AT_RANDOM]
    others = [plan for plan in near if plan not in chosen][: 2 * MOST_CANDIDATES]
    return chosen + random.Random(str(sample)).sample(others, min(AT_RANDOM, len(others)))


def prepare(kernel_kind: str, sample: Sample) -> Heat | None:
    """None for a call that is another kernel kind's, is too large, or leaves no choice."""
    modelled = sample.modelled()
    options = {name: value for name, value in sample.arguments().items() if name not in ("arch", "plan")}
    tensors = {name: Layout.of(options.pop(name)) for name, value in list(options.items()) if torch.is_tensor(value)}
    choice = min(modelled, key=modelled.__getitem__)
    too_large = modelled[choice] > LONGEST_MICROSECONDS or any(each.bytes > ROTATE_BYTES for each in tensors.values())
    if sample.kernel_kind != kernel_kind or too_large or len(modelled) < 2:
        return None
    plans = worth_timing(sample, modelled)
    # In an order of its own, so that two processes seldom compile one kernel.
    for plan in random.Random(str(sample)).sample(plans, len(plans)):
        try:
            torch.ops.tgemm._compile(**sample.arguments(plan))
        except RuntimeError as error:
            print(f"{sample}: {plan} does not compile: {first_line(error)}", flush=True)
            plans.remove(plan)
    return Heat(tensors, options, sample.tf32, plans, modelled[choice]) if len(plans) > 1 else None


def prepared_by(kernel_kind: str, sample: Sample, worker: Worker) -> tuple[Sample, Heat | None]:
    try:
        return sample, worker.run(partial(prepare, kernel_kind, sample))
    except Crash as crash:
        print(f"{sample}: {crash}", flush=True)
        return sample, None


def ready(futures: list[Future[tuple[Sample, Heat | None]]], deadline: float) -> Iterator[tuple[Sample, Heat]]:
    with suppress(TimeoutError):
        for future in as_completed(futures, deadline - time.monotonic()):
            sample, heat = future.result()
            if time.monotonic() > deadline:
                break
            if heat:
                yield sample, heat
    for future in futures:
        future.cancel()


def take_samples(
    wanted: dict[str, list[Sample]],
    files: dict[str, SampleFile],
    jobs: int,
    seconds: float,
    sustained: bool = False,
) -> None:
    """One kernel kind after another, each in its share of the time that is left. Later kinds compile meanwhile."""
    start = time.monotonic()
    tasks = [[partial(prepared_by, kind, sample) for sample in samples] for kind, samples in wanted.items()]
    with in_parallel(chain(*tasks), jobs, PATIENCE_TO_COMPILE) as futures, closing(Worker(PATIENCE_TO_TIME)) as gpu:
        gpu.run(partial(time_heats, []))
        for kind, samples in wanted.items():
            deadline = (now := time.monotonic()) + (start + seconds - now) * len(samples) / len(futures)
            queue, futures = ready(futures[: len(samples)], deadline), futures[len(samples) :]
            while batch := list(islice(queue, SHAPES_AT_ONCE)):
                try:
                    timed = gpu.run(partial(time_heats, [heat for _, heat in batch], sustained))
                except Crash as crash:
                    print(f"{crash}, on one of: {', '.join(str(sample) for sample, _ in batch)}", flush=True)
                    continue
                for (sample, _), times in zip(batch, timed, strict=True):
                    files[kind].append(Sample(sample.kind, sample.shape, sample.family, times))
            print(f"{kind}: {len(files[kind].samples)} shapes, after {time.monotonic() - start:.0f} s", flush=True)
