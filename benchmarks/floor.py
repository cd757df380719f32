"""The least time that a product can take, from two ceilings measured on this GPU."""

import math
from functools import cache

import torch

from benchmarks.timing import input_sets, race
from benchmarks.workloads import KINDS, Shape, rand

# Deep, and a whole number of waves on 132 SMs.
PEAK_SHAPE = Shape(1, 4224, 4096, 8192)
PEAK_KIND = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8_tensor_fast", torch.int8: "int8"}


@cache
def bytes_per_microsecond() -> float:
    """Of a device copy, counting what it reads and what it writes."""
    source, target = rand(256 << 20), rand(256 << 20)
    return 2 * source.nbytes / race({"copy": torch.Tensor.copy_}, [(target, source)])["copy"]


@cache
def operations_per_microsecond(dtype: torch.dtype) -> float:
    """Of the fastest contender on a large product."""
    work = KINDS[PEAK_KIND[dtype]](PEAK_SHAPE)
    return 2 * math.prod(PEAK_SHAPE) / min(race(work.peers | {"tgemm": work.ours}, input_sets(work.make)).values())


def floor_microseconds(shape: Shape, dtype: torch.dtype, bytes_moved: int) -> float:
    return max(bytes_moved / bytes_per_microsecond(), 2 * math.prod(shape) / operations_per_microsecond(dtype))
