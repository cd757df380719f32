"""What a kind of work consists of, and random inputs for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import torch_gemm
from benchmarks.harness.cases import Shape
from torch_gemm.tuning.timing import Inputs

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn

Function = Callable[..., Tensor]
Call = Callable[[], Tensor]


@dataclass(frozen=True)
class Prepared:
    """A contender that may rearrange its inputs before it is timed: `build(*inputs)` gives the call."""

    build: Callable[..., Call]
    # From its result and the inputs to the case's result, untimed.
    tidy: Callable[..., Tensor] = lambda result, *_: result


Route = Function | Prepared


def on_sets(route: Route, sets: list[Inputs]) -> Function:
    """The route as a function of any of these sets of inputs, with all its preparation done."""
    if not isinstance(route, Prepared):
        return route
    calls = {id(inputs[0]): route.build(*inputs) for inputs in sets}
    for call in calls.values():
        call()  # a layer may finish its preparation in its first call
    return lambda first, *_: calls[id(first)]()


def tidied(route: Route, result: Tensor, inputs: Inputs) -> Tensor:
    return route.tidy(result, *inputs) if isinstance(route, Prepared) else result


@dataclass
class Work:
    make: Callable[[], Inputs]  # on the default device
    peers: dict[str, Route]  # PyTorch's own routes
    exact: Function
    tolerance: float
    names: tuple[str, ...] = ()  # of the inputs after a and b, as gemm's arguments
    options: dict[str, Any] = field(default_factory=dict)
    rivals: dict[str, Route] = field(default_factory=dict)
    answers: dict[str, Function] = field(default_factory=dict)  # of the contenders that compute something else
    products: int = 1  # of the case's shape
    is_one_gemm: bool = True
    weight_bytes: int = 0  # that a call reads, of weights that all sets of inputs share

    def inputs(self, device: str = "cuda") -> Inputs:
        with torch.device(device):
            return self.make()

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        """As `explain` takes them."""
        return dict(zip(("a", "b", *self.names), inputs, strict=True)) | self.options

    def plan(self, *inputs: Tensor, **options: Any) -> str:
        return str(torch_gemm.explain(**self.arguments(*inputs) | {k: x for k, x in options.items() if x}))

    def operations(self, shape: Shape) -> int:
        return 2 * self.products * math.prod(shape)

    def through(self, gemm: Function, **options: Any) -> Function:
        return lambda *inputs: gemm(**self.arguments(*inputs), **options)

    def ours(self, **options: Any) -> Route:
        return self.through(torch.ops.tgemm.gemm, **options)


Kind = Callable[[Shape], Work]


def rand(*shape: int, dtype: torch.dtype = BF16, scale: float = 1.0, device: str | None = None) -> Tensor:
    if dtype == torch.int8:
        return torch.randint(-127, 128, shape, device=device, dtype=dtype)
    if dtype == torch.uint8:
        return torch.randint(256, shape, device=device, dtype=dtype)
    return (torch.randn(*shape, device=device) * scale).to(dtype)


def scales(*shape: int, size: float = 1.0) -> Tensor:
    return (torch.rand(*shape) + 0.5) * size


def product(a: Tensor, b: Tensor) -> Tensor:
    return a.double() @ b.double()


def matmul_from(library: str) -> Function:
    def call(a: Tensor, b: Tensor) -> Tensor:
        torch.backends.cuda.preferred_blas_library(library)
        return torch.matmul(a, b)

    return call


def compiled(chain: Function) -> dict[str, Route]:
    torch.compiler.reset()
    return {"compile": torch.compile(chain, dynamic=False)}
