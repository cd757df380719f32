"""What surrounds a product: the host's time, the first call, and the bandwidth of quantize and reduce."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torch_gemm
from benchmarks.harness import work
from benchmarks.harness.work import FP8
from benchmarks.workloads.floor import bytes_per_microsecond
from torch_gemm.tuning.timing import input_sets, race, size_of

ops = torch.ops.tgemm
rand = partial(work.rand, device="cuda")

FIRST_CALL = """
import time, torch, torch_gemm
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
torch.ops.tgemm.gemm(a, a.t())
print(time.perf_counter() - start)
"""


def host_microseconds(call: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    calls = 200  # too few to fill the launch queue, so the host never waits for the GPU
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call(a, b)
    return (time.perf_counter() - start) / calls * 1e6


def report_host_time() -> None:
    for m, n, k in [(256, 256, 256), (16, 4096, 4096), (2048, 2048, 2048), (16, 256, 7168)]:
        a, b = rand(m, k), rand(n, k).T
        rounds = [[host_microseconds(call, a, b) for call in (ops.gemm, torch.mm)] for _ in range(25)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"host time of a warm call, {m}x{n}x{k}: {ours:.1f} us, torch.mm {theirs:.1f} us")


def report_host_time_of_an_epilogue() -> None:
    a, b, gate, cap = rand(256, 256), rand(256, 256).T, rand(256), 30.0

    def gated(y: Tensor, gate: Tensor) -> Tensor:
        return cap * torch.tanh(gate * y / cap)

    traced = torch_gemm.Epilogue(gated)
    calls: list[Callable[[Tensor, Tensor], Tensor]] = [
        lambda a, b: torch_gemm.gemm(a, b, epilogue=traced, epilogue_args=(gate,)),
        lambda a, b: torch_gemm.gemm(a, b, epilogue=gated, epilogue_args=(gate,)),
        lambda a, b: torch_gemm.gemm(a, b),
    ]
    rounds = [[host_microseconds(call, a, b) for call in calls] for _ in range(25)]
    kept, bare, plain = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(
        f"host time of a warm call with an Epilogue: {kept:.1f} us, a bare function {bare:.1f} us, none {plain:.1f} us"
    )


def report_first_call() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for source in ("compiling", "loading from the cache"):
            environment = os.environ | {"TGEMM_CACHE_DIR": cache}
            seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment))
            print(f"first call of a process, {source}: {seconds * 1e3:.0f} ms")


def report_bandwidth(name: str, call: Callable[[Tensor], tuple[Tensor, ...]], make: Callable[[], Tensor]) -> None:
    sets = input_sets(lambda: (make(),))
    speed = size_of(*sets[0], *call(*sets[0])) / race({name: call}, sets)[name]
    copy = bytes_per_microsecond()
    print(f"{name}: {speed / 1e6:.2f} TB/s, {speed / copy:.0%} of a copy's {copy / 1e6:.2f} TB/s")


def main() -> None:
    report_host_time()
    report_host_time_of_an_epilogue()
    report_first_call()
    for dtype in (torch.int8, FP8):
        quantize = partial(ops.quantize, dtype=dtype)
        report_bandwidth(f"quantize by row, 16384x4096 bfloat16 to {dtype}", quantize, partial(rand, 16384, 4096))
    for shape in [(1 << 20, 64), (1 << 18, 384), (1 << 16, 1024), (1024, 1 << 16), (64, 1 << 20), (4, 1 << 24)]:
        report_bandwidth(f"quantize by row, {shape[0]}x{shape[1]} bfloat16 to fp8", quantize, partial(rand, *shape))
    partials = partial(rand, 8, 4096, 4096, dtype=torch.float32)
    report_bandwidth("reduce, 8x4096x4096 float32", lambda x: (ops.reduce(x),), partials)


if __name__ == "__main__":
    main()
