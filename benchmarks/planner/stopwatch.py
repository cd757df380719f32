"""Times many plans in little GPU time.

As in the suite, a plan is a graph of calls that each follow a tiny kernel, and the plans of a shape alternate. But the
operands are views that rotate through a pool of random values, and the host captures the next shape's graphs while the
GPU works through the queue. A full queue also hides each launch, so that a short graph is enough.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.work import rand
from benchmarks.planner.groups import routing
from torch_gemm.tuning.timing import ROTATE_BYTES, input_sets, race

ROUNDS = 5  # after one that uploads the graphs
GRAPH_MICROSECONDS, MOST_CALLS = 250, 20
SUSTAINED_ROUNDS, SUSTAINED_MICROSECONDS = 12, 2000
ALIGNMENT = 512  # as PyTorch's allocator gives
RESERVED_BYTES = 4 << 30  # for results and workspaces


class Layout(NamedTuple):
    """Of a tensor without gaps."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    bytes: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.nbytes)


class Heat(NamedTuple):
    """The plans of one call."""

    tensors: dict[str, Layout]
    options: dict[str, Any]
    tf32: bool
    plans: list[str]
    expected_microseconds: float

    def call(self, plan: str, **tensors: Tensor) -> Any:
        options, ops = dict(self.options), torch.ops.tgemm
        grouped = ops._grouped_gemm_quant if options.pop("block_quantized", False) else ops.grouped_gemm
        return (grouped if "offsets" in tensors else ops.gemm).default(**tensors, **options, plan=plan)

    def indices(self) -> dict[str, Tensor]:
        """The tensors that cannot be random values."""
        if "offsets" not in self.tensors:
            return {}
        (experts,), (rows, *_) = self.tensors["offsets"].size, self.tensors.get("a_rows", self.tensors["a"]).size
        return {name: tensor for name, tensor in routing(experts, rows).items() if name in self.tensors}


class Pool:
    """Random values of one type. A tensor of up to `rotate_bytes` fits wherever it starts."""

    def __init__(self, dtype: torch.dtype, device: str, rotate_bytes: int = ROTATE_BYTES) -> None:
        count = rotate_bytes // dtype.itemsize // 8
        if dtype == torch.float8_e8m0fnu:
            part = torch.randint(120, 122, (count,), dtype=torch.uint8, device=device)
        else:
            part = rand(count, dtype=dtype, device=device).view(torch.uint8)
        self.values = part.repeat(16).view(dtype)
        self.rotate_bytes, self.position = rotate_bytes, 0

    def take(self, layout: Layout) -> Tensor:
        view = self.values.as_strided(layout.size, layout.stride, self.position // layout.dtype.itemsize)
        self.position = (self.position + -(-layout.bytes // ALIGNMENT) * ALIGNMENT) % self.rotate_bytes
        return view


class Stopwatch:
    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.pool = cache(partial(Pool, device="cuda"))
        self.graph_memory = torch.cuda.graph_pool_handle()
        with torch.cuda.stream(self.stream):
            self.spacer = torch.zeros(4096, device="cuda").add_(1)
            # It has what every graph has besides its calls. It also holds the memory that they all share.
            self.blank = self.capture([partial(torch.empty, RESERVED_BYTES, dtype=torch.uint8, device="cuda")], False)

    def capture(self, calls: Sequence[Callable[[], Tensor]], spaced: bool = True) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.graph_memory)
        for call in calls:
            if spaced:
                self.spacer.add_(1)
            call()
        self.spacer.add_(1)
        graph.capture_end()
        return graph

    def inputs(self, heat: Heat, indices: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: indices[name] if name in indices else self.pool(layout.dtype).take(layout)
            for name, layout in heat.tensors.items()
        }

    def enqueue(self, heat: Heat) -> Callable[[], dict[str, float]]:
        """Gives the function that reads the times, once the GPU is done."""
        torch.backends.cuda.matmul.allow_tf32 = heat.tf32
        count = max(1, min(MOST_CALLS, round(GRAPH_MICROSECONDS / heat.expected_microseconds)))
        routings = [heat.indices() for _ in range(count)]
        calls = {
            plan: [partial(heat.call, plan, **self.inputs(heat, each)) for each in routings] for plan in heat.plans
        }
        graphs = {plan: self.capture(own) for plan, own in calls.items()}
        # The blank graph is too short to hide a launch, so it runs where the queue is longest.
        order = [plan for turn in range(ROUNDS + 1) for plan in heat.plans[:: 1 if turn % 2 else -1]] + [""] * ROUNDS
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        events[0].record()
        for plan, event in zip(order, events[1:], strict=True):
            graphs.get(plan, self.blank).replay()
            event.record()

        def read() -> dict[str, float]:
            spans: dict[str, list[float]] = {name: [] for name in ("", *graphs)}
            for plan, (start, end) in zip(order, pairwise(events), strict=True):
                spans[plan].append(1e3 * start.elapsed_time(end))
            blank = min(spans[""])
            return {plan: (statistics.median(spans[plan][1:]) - blank) / count for plan in graphs}

        return read

    def sustain(self, heat: Heat) -> dict[str, float]:
        torch.backends.cuda.matmul.allow_tf32 = heat.tf32

        def call(plan: str, *tensors: Tensor) -> object:
            return heat.call(plan, **dict(zip(heat.tensors, tensors, strict=True)))

        sets = input_sets(lambda: tuple(self.inputs(heat, heat.indices()).values()))
        return race({plan: partial(call, plan) for plan in heat.plans}, sets, SUSTAINED_ROUNDS, SUSTAINED_MICROSECONDS)


_stopwatch = cache(Stopwatch)


def time_heats(heats: list[Heat], sustained: bool = False) -> list[dict[str, float]]:
    """Median microseconds of a call with each plan. `sustained` rounds are long enough to meet the power limit."""
    stopwatch = _stopwatch()
    if sustained:
        return [stopwatch.sustain(heat) for heat in heats]
    with torch.cuda.stream(stopwatch.stream):
        readers = [stopwatch.enqueue(heat) for heat in heats]
    torch.cuda.synchronize()
    return [read() for read in readers]
