"""GPU timing: graph replays over rotating inputs, contenders interleaved.

Each call follows a tiny elementwise kernel, as in a model, so that a GEMM cannot overlap its own next launch.
Its 1.5 us counts on both sides.
"""

import statistics
from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

Inputs = tuple[Tensor, ...]
Contender = Callable[..., object]

ROTATE_BYTES = 160 << 20  # over 3x the L2, so operands come from device memory
# The clock drops when the card meets its power limit. The median must lie well after that, for every contender.
STEADY_ROUNDS = 25


@cache
def _capturing_stream(device: int) -> torch.cuda.Stream:
    """PyTorch's allocator reuses memory within a stream alone."""
    return torch.cuda.Stream(device)


class Replay:
    """A graph of `calls` calls. It shares the memory for its results with the graph `beside`."""

    def __init__(self, contender: Contender, sets: list[Inputs], calls: int, beside: "Replay | None" = None) -> None:
        self.calls = calls
        self.spacer = torch.zeros(4096, device="cuda")
        self.graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capturing_stream(torch.cuda.current_device())):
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


def size_of(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def input_sets(make: Callable[[], Inputs]) -> list[Inputs]:
    first = make()
    return [first] + [make() for _ in range(min(64, -(-ROTATE_BYTES // size_of(*first))) - 1)]


def race(
    contenders: Mapping[str, Contender], sets: list[Inputs], rounds: int = 9, round_microseconds: int = 4000
) -> dict[str, float]:
    """Median microseconds per call of each contender."""
    replays: dict[str, Replay] = {}
    for name, contender in contenders.items():
        trial = Replay(contender, sets, 1, next(iter(replays.values()), None))
        calls = min(200, int(round_microseconds / trial.microseconds()))
        replays[name] = Replay(contender, sets, len(sets) * max(1, calls // len(sets)), trial)
    times: dict[str, list[float]] = {name: [] for name in replays}
    for turn in range(rounds + 1):
        for name in list(replays)[:: 1 if turn % 2 else -1]:
            times[name].append(replays[name].microseconds())
    del replays, trial
    torch.cuda.empty_cache()  # nothing else can use the graphs' memory
    return {name: statistics.median(measured[1:]) for name, measured in times.items()}
