"""A linear layer and its pointwise tail in plain PyTorch, compiled by Inductor and by our back end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.cases import Shape
from benchmarks.harness.work import Function, Kind, Route, Work, compiled, rand


def soft_cap(y: Tensor) -> Tensor:
    return 30 * torch.tanh(y / 30)


def clamped_swiglu(y: Tensor) -> Tensor:
    gate, up = y[..., ::2].clamp(max=7), y[..., 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


@dataclass
class Tail(Work):
    chain: Function = F.linear

    def ours(self, **options: Any) -> Route:
        return torch.compile(self.chain, backend="tgemm", dynamic=False)

    def plan(self, *inputs: Tensor, **options: Any) -> str:
        return ""


def tail(function: Function, bias: bool, others: Callable[[Shape], list[tuple[int, ...]]] = lambda _: []) -> Kind:
    """`others` gives the shapes of the function's further arguments."""

    def chain(x: Tensor, weight: Tensor, *rest: Tensor) -> Tensor:
        return function(F.linear(x, weight, *rest[:bias]), *rest[bias:])

    def make(shape: Shape) -> tuple[Tensor, ...]:
        _, m, n, k = shape
        return rand(m, k), rand(n, k, scale=k**-0.5), *(rand(*each) for each in [(n,)] * bias + others(shape))

    def exact(*inputs: Tensor) -> Tensor:
        return chain(*(each.double() for each in inputs))

    return lambda shape: Tail(partial(make, shape), compiled(chain), exact, 6e-3, is_one_gemm=False, chain=chain)


KINDS: dict[str, Kind] = {
    "squared_relu": tail(lambda y: F.relu(y).square(), bias=False),
    "quick_gelu": tail(lambda y: y * torch.sigmoid(1.702 * y), bias=True),
    "gated_residual": tail(lambda y, gate, x: x + gate * y, True, lambda shape: [(shape.n,), (shape.m, shape.n)]),
    "soft_cap": tail(soft_cap, bias=False),
    "clamped_swiglu": tail(clamped_swiglu, bias=True),
}
