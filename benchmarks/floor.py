"""The least time that a product can take, from two ceilings measured on this GPU."""

import math
import time
from functools import cache, partial

import torch

from benchmarks.timing import Contender, Replay, input_sets, race
from benchmarks.workloads import KINDS, Shape, rand

# Deep, and a whole number of waves on 132 SMs.
PEAK_SHAPE = Shape(1, 4224, 4096, 8192)
PEAK_KIND = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8_tensor_fast", torch.int8: "int8"}
PEAK_KIND |= {torch.float32: "fp32", torch.float64: "fp64"}


@cache
def bytes_per_microsecond() -> float:
    """Of a device copy, counting what it reads and what it writes."""
    source, target = rand(256 << 20), rand(256 << 20)
    # In a graph, copy_ goes to a copy engine, which can be slower than a kernel that moves the same bytes.
    copies: dict[str, Contender] = {"engine": target.copy_, "kernel": partial(torch.neg, out=target)}
    return 2 * source.nbytes / min(race(copies, [(source,)]).values())


@cache
def operations_per_microsecond(kind: str) -> float:
    """Of the fastest contender on a large product, in bursts too short to meet the power limit."""
    work = KINDS[kind](PEAK_SHAPE)
    sets = input_sets(work.make)
    times = []
    for contender in (*work.peers.values(), work.ours):
        burst = Replay(contender, sets, 4)
        time.sleep(0.3)
        times += [burst.microseconds() for _ in range(4)]
    return 2 * math.prod(PEAK_SHAPE) / min(times)


def floor_microseconds(kind: str, shape: Shape, dtype: torch.dtype, bytes_moved: int) -> float:
    peak = operations_per_microsecond(kind if kind == "tf32" else PEAK_KIND[dtype])
    return max(bytes_moved / bytes_per_microsecond(), 2 * math.prod(shape) / peak)
