"""GPU timing: graph replays over rotating inputs, contenders interleaved.

Each call follows a tiny elementwise kernel, as in a model, so that a GEMM cannot overlap its own next launch.
Its 1.5 us counts on both sides.
"""

import statistics
from collections.abc import Callable, Mapping
from functools import cache
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
Contender = Callable[..., object]

ROTATE_BYTES = 1 << 30  # 3x the L2 is too little: loads that evict first leave scales and prefetched lines in it
# The clock drops when the card meets its power limit. The median must lie well after that, for every contender.
STEADY_ROUNDS = 25


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """PyTorch's allocator reuses memory within a stream alone."""
    return torch.cuda.Stream(device)


class Replay:
    """A graph of `calls` calls. It shares the memory for its results with the graph `beside`."""

    def __init__(self, contender: Contender, sets: list[Inputs], calls: int, beside: "Replay | None" = None) -> None:
        self.calls = calls
        self.spacer = torch.zeros(4096, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            for _ in range(2):
                contender(*sets[0])
            torch.cuda.synchronize()
            self.graph.capture_begin(beside.graph.pool() if beside else None)
            for i in range(calls):
                self.spacer.add_(1)
                contender(*sets[i % len(sets)])
            self.graph.capture_end()

    def microseconds(self) -> float:
        """Of one call."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / self.calls


class Backlog:
    """Times like a `Replay`, but captures nothing: the calls queue up behind a kernel that waits.

    This is for a user's process. There a capture that is cut short, or that another thread disturbs by synchronising or
    drawing random numbers, leaves CUDA unusable, and a pluggable allocator may have no pools to capture into.
    """

    MOST_CALLS = 64  # the driver's queue holds about a thousand launches
    _CYCLES_PER_CALL = 100_000
    _MOST_CYCLES = 1 << 31

    def __init__(self, contender: Contender, sets: list[Inputs], calls: int, beside: object = None) -> None:
        self.contender, self.calls = contender, min(calls, self.MOST_CALLS)
        self.inputs = cycle(sets)
        self.spacer = torch.zeros(4096, device="cuda")
        torch.cuda.current_stream().synchronize()
        self._round(self._CYCLES_PER_CALL)  # loads the kernels

    def microseconds(self) -> float:
        """Of one call."""
        wait_cycles = self._CYCLES_PER_CALL * (self.calls + 1)
        while wait_cycles <= self._MOST_CYCLES:
            if (microseconds := self._round(wait_cycles)) is not None:
                return microseconds
            wait_cycles *= 4
        raise RuntimeError(
            "tgemm: the calls cannot be timed, because each waits for the GPU, as under CUDA_LAUNCH_BLOCKING or an "
            "allocator that calls cudaFree. Tune in a process without those: its tuning file serves this one too"
        )

    def _round(self, wait_cycles: int) -> float | None:
        """None if the GPU began before the host had finished, so that the host's time may be in the result."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream = _side_stream(torch.cuda.current_device())
        try:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(wait_cycles)
                start.record()
                for _ in range(self.calls):
                    self.spacer.add_(1)
                    self.contender(*next(self.inputs))
                end.record()
                began_early = start.query()
        finally:
            stream.synchronize()  # the inputs belong to another stream, and may be freed next
        return None if began_early else float(start.elapsed_time(end)) * 1e3 / self.calls


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def input_sets(make: Callable[[], Inputs], other_bytes: int = 0) -> list[Inputs]:
    """`other_bytes` are those that a call reads beside its inputs."""
    first = make()
    return [first] + [make() for _ in range(min(64, -(-ROTATE_BYTES // (size_of(*first) + other_bytes))) - 1)]


def race(
    contenders: Mapping[str, Contender],
    sets: list[Inputs],
    rounds: int = 9,
    round_microseconds: int = 4000,
    timer: type[Replay | Backlog] = Replay,
) -> dict[str, float]:
    """Median microseconds per call of each contender."""
    replays: dict[str, Any] = {}
    for name, contender in contenders.items():
        trial: Any = timer(contender, sets, 1, next(iter(replays.values()), None))
        calls = min(200, int(round_microseconds / trial.microseconds()))
        replays[name] = timer(contender, sets, len(sets) * max(1, calls // len(sets)), trial)
    times: dict[str, list[float]] = {name: [] for name in replays}
    for turn in range(rounds + 1):
        for name in list(replays)[:: 1 if turn % 2 else -1]:
            times[name].append(replays[name].microseconds())
    del replays, trial
    torch.cuda.empty_cache()  # nothing else can use the graphs' memory
    return {name: statistics.median(measured[1:]) for name, measured in times.items()}
