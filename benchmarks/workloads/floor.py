"""The least time that a product can take, from two ceilings measured on this GPU."""

import math
import time
from functools import cache, partial

import torch

from benchmarks.harness.cases import Shape
from benchmarks.harness.work import on_sets, rand
from benchmarks.workloads import experts, layers, low_bit, tails
from benchmarks.workloads.kinds import KINDS
from torch_gemm.tuning.timing import Contender, Replay, race

# Deep, and a whole number of waves on 132 SMs.
PEAK_SHAPE = Shape(1, 4224, 4096, 8192)
PEAK_KIND = {"bias_gelu": "bf16", "swiglu": "bf16", "fp8": "fp8_tensor_fast", "int4": "int8"}
PEAK_KIND |= {kind: "fp8_tensor_fast" if kind.endswith("_fp8") else "bf16" for kind in low_bit.KINDS}
PEAK_KIND |= {kind: "fp8_tensor_fast" if "block" in kind else "bf16" for kind in (*experts.KINDS, *tails.KINDS)}
PEAK_KIND |= dict.fromkeys(layers.KINDS, "bf16")
PEAK_KIND["moe_mxfp4_fp8"] = "fp8_tensor_fast"


@cache
def bytes_per_microsecond() -> float:
    """Of a device copy, counting what it reads and what it writes."""
    source, target = rand(256 << 20, device="cuda"), rand(256 << 20, device="cuda")
    # In a graph, copy_ goes to a copy engine, which can be slower than a kernel that moves the same bytes.
    copies: dict[str, Contender] = {"engine": target.copy_, "kernel": partial(torch.neg, out=target)}
    return 2 * source.nbytes / min(race(copies, [(source,)]).values())


@cache
def operations_per_microsecond(kind: str) -> float:
    """Of the fastest contender on a large product, in bursts too short to meet the power limit."""
    work = KINDS[kind](PEAK_SHAPE)
    sets = [work.inputs() for _ in range(4)]
    times = []
    for route in (*work.peers.values(), work.ours()):
        burst = Replay(on_sets(route, sets), sets, len(sets))
        time.sleep(0.3)
        times += [burst.microseconds() for _ in range(4)]
    return 2 * math.prod(PEAK_SHAPE) / min(times)


def peak_kind(kind: str) -> str:
    """The kind whose rate bounds this one's."""
    operands = kind if kind in PEAK_KIND else kind.split("_")[0]
    return PEAK_KIND.get(operands, operands)


def floor_microseconds(kind: str, operations: int, bytes_moved: int) -> float:
    return max(bytes_moved / bytes_per_microsecond(), operations / operations_per_microsecond(peak_kind(kind)))
