"""Looking at what a call would run, and at the kernel cache."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_gemm.epilogues.tracing import arguments_and_layout
from torch_gemm.ops.calls import Arguments


@dataclass(frozen=True)
class CompiledKernel:
    """A plan's main kernel. `log` is the compiler's report."""

    cubin: bytes = field(repr=False)
    registers: int
    spill_bytes: int
    log: str = field(repr=False)
    shared_bytes: int = 0


@dataclass(frozen=True)
class Plan:
    """How a call runs. `tile` is (M, N, K), and `str()` gives text for `plan=`."""

    text: str
    family: str
    tile: tuple[int, ...]
    split_k: int
    split_k_mode: str | None
    _compile: Callable[[], tuple[Tensor, str, int]] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.text

    def compile(self) -> CompiledKernel:
        """Compile the main kernel into the cache, or load it from there. Needs no GPU."""
        cubin, log, shared_bytes = self._compile()
        (registers,) = re.findall(r"Used (\d+) registers", log)
        spill_bytes = sum(int(count) for count in re.findall(r"(\d+) bytes spill stores", log))
        return CompiledKernel(bytes(cubin.tolist()), int(registers), spill_bytes, log, shared_bytes)


@dataclass(frozen=True)
class CacheInfo:
    """Where kernels are cached, and how many this process has compiled and loaded from there."""

    directory: str
    compiled: int
    loaded: int


def explain(a: Tensor, b: Tensor, arch: str | None = None, **gemm_arguments: Any) -> Plan:
    """The plan of `gemm(a, b, **gemm_arguments)`. With an `arch` such as "sm_90" it takes meta tensors too.

    `block_quantized=True` gives the plan of `gemm_quant` instead, and `offsets` that of `grouped_gemm`.
    """
    if callable(gemm_arguments.get("epilogue")):
        args = gemm_arguments.get("epilogue_args", ())
        gemm_arguments |= arguments_and_layout(gemm_arguments["epilogue"], args, a.dtype)[0]
    arguments = {"a": a, "b": b, "arch": arch, **gemm_arguments}
    text, family, tile, split_k, split_k_mode = torch.ops.tgemm._explain(**arguments)
    return Plan(text, family, tuple(tile), split_k, split_k_mode, partial(torch.ops.tgemm._compile, **arguments))


def candidates(arguments: Arguments) -> tuple[str, dict[str, float]]:
    """The problem's text, and the modelled microseconds of each plan that the planner weighs, its choice first."""
    problem, plans, times = torch.ops.tgemm._candidates(**arguments)
    return problem, dict(sorted(zip(plans, times, strict=True), key=lambda entry: entry[1]))


def cache_info() -> CacheInfo:
    """The state of the kernel cache. `TGEMM_CACHE_DIR` moves it."""
    return CacheInfo(*torch.ops.tgemm._cache_info())
