"""The error of float32 products against float64, relative to `|a| @ |b|`: of cuBLAS, of FMAs and of bfloat16 terms."""

from collections.abc import Callable

import torch
from torch import Tensor

import torch_gemm

Operands = tuple[Tensor, Tensor]


def cancelling(m: int, n: int, k: int) -> Operands:
    """The second half of K takes back all but a thousandth of the first."""
    a, b = torch.rand(m, k // 2), torch.rand(k // 2, n)
    return torch.cat([a, -a * (1 + 1e-3 * torch.randn_like(a))], 1), torch.cat([b, b])


def each_from(draw: Callable[[int, int], Tensor]) -> Callable[[int, int, int], Operands]:
    return lambda m, n, k: (draw(m, k), draw(k, n))


DATA = {
    "normal": each_from(torch.randn),
    "positive": each_from(torch.rand),
    "cancelling": cancelling,
    "spread over 40 binades": each_from(lambda *shape: torch.randn(shape).ldexp(torch.randint(-20, 20, shape))),
    "log-normal": each_from(lambda *shape: (2 * torch.randn(shape)).exp()),
}


def errors(result: Tensor, a: Tensor, b: Tensor) -> tuple[float, float]:
    """The mean and the worst."""
    relative = (result - a.double() @ b.double()).abs() / (a.double().abs() @ b.double().abs())
    return float(relative.mean()), float(relative.max())


def main() -> None:
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print("| Data | K | cuBLAS | `simt` | `sm90` |\n|---|---|---|---|---|")
    for name, draw in DATA.items():
        for k in (64, 256, 4096, 40000):
            a, b = draw(1536, 1536, k)
            results = a @ b, torch_gemm.gemm(a, b, plan="simt"), torch_gemm.gemm(a, b, plan="sm90")
            cells = ("{:.1e} / {:.1e}".format(*errors(result, a, b)) for result in results)
            print(f"| {name} | {k} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
