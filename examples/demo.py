"""A transformer's layers through tgemm, with error and time beside PyTorch's own."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gemm

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Llama-3-8B's sizes on a GPU, and an eighth of each on the CPU.
HIDDEN, QKV, MLP = (4096, 6144, 14336) if ON_GPU else (512, 768, 1792)
TOKENS = (16, 4096) if ON_GPU else (16, 128)
LAYERS = {"qkv": (QKV, HIDDEN), "attention out": (HIDDEN, HIDDEN), "gate, up": (2 * MLP, HIDDEN), "down": (HIDDEN, MLP)}


def random(rows: int, columns: int, scale: float = 1) -> Tensor:
    return (torch.randn(rows, columns, device=DEVICE) * scale).bfloat16()


def microseconds(call: Callable[[], Tensor]) -> float:
    calls = 10
    rounds = []
    for _ in range(7):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if ON_GPU:
            torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(rounds)


def compare(name: str, tokens: int, ours: Callable[[], Tensor], theirs: Callable[[], Tensor], exact: Tensor) -> None:
    line = f"{name:20}{tokens:6}"
    for call in (ours, theirs):
        error = (call().double() - exact).norm() / exact.norm()
        line += f"{error:16.1e}{microseconds(call):9.0f} us"
    print(line)


def dense_layer(name: str, tokens: int, n: int, k: int) -> None:
    x, weight = random(tokens, k), random(n, k, k**-0.5)
    exact = x.double() @ weight.double().t()
    compare(name, tokens, lambda: torch.ops.tgemm.gemm(x, weight.t()), lambda: torch.matmul(x, weight.t()), exact)


def int8_layer(tokens: int, n: int, k: int) -> None:
    x, x_scale = torch_gemm.quantize(random(tokens, k), torch.int8)
    weight, weight_scale = torch_gemm.quantize(random(n, k, k**-0.5), torch.int8)
    bias, out_scale = torch.randn(n, device=DEVICE), torch.tensor(0.05, device=DEVICE)

    def one_call() -> Tensor:
        return torch_gemm.gemm(
            x,
            weight.t(),
            bias=bias,
            scale_a=x_scale,
            scale_b=weight_scale.t(),
            activation="gelu_tanh",
            out_scale=out_scale,
            out_dtype=torch.int8,
        )

    def chain(sums: Tensor) -> Tensor:
        y = F.gelu(sums * x_scale * weight_scale.t() + bias, approximate="tanh")
        return (y / out_scale).round().clamp(-128, 127).to(torch.int8)

    exact = chain(x.double() @ weight.double().t()).double()
    compare("int8, gelu, int8", tokens, one_call, lambda: chain(torch._int_mm(x, weight.t())), exact)


def compile_for_hopper() -> None:
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    plan = torch_gemm.explain(a, a.t(), arch="sm_90")
    kernel = plan.compile()
    print(f"\nCompiled, but did not run, the Hopper kernel for 4096x4096x4096: {plan}")
    print(f"{len(kernel.cubin)} bytes, {kernel.registers} registers, {kernel.spill_bytes} bytes spilled")


def main() -> None:
    if ON_GPU:
        print(f"On {torch.cuda.get_device_name()}, in eager mode. Errors are relative to float64.\n")
    else:
        print("No GPU: this runs the CPU implementation, which is there for testing and not for speed.\n")
    print(f"{'layer':20}{'tokens':>6}{'tgemm: error':>16}{'time':>12}{'PyTorch: error':>16}{'time':>12}")
    for tokens in TOKENS:
        for name, (n, k) in LAYERS.items():
            dense_layer(name, tokens, n, k)
    int8_layer(TOKENS[-1], MLP, HIDDEN)
    if not ON_GPU:
        compile_for_hopper()


if __name__ == "__main__":
    main()
