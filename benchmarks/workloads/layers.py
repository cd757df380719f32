"""Plain PyTorch code around several products, or with a reduction behind one, compiled by Inductor and by us."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.cases import Shape
from benchmarks.harness.work import Kind, Prepared, Route, Work, rand

Chain = Callable[..., tuple[Tensor, ...]]


def at_least_float32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = at_least_float32(x)
    return weight * (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def decoder_layer(attended: Tensor, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """From one attention's result to the next one's inputs."""
    out, mlp_norm, gate, up, down, attention_norm, *qkv = weights
    x = x + F.linear(attended, out)
    normed = rms_norm(x, mlp_norm)
    x = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
    normed = rms_norm(x, attention_norm)
    return x, *(F.linear(normed, weight) for weight in qkv)


def decoder_inputs(shape: Shape) -> tuple[Tensor, ...]:
    """M tokens of K values, and an MLP that is N wide. Keys and values are a quarter of the queries."""
    _, tokens, inner, hidden = shape

    def weight(outputs: int, inputs: int = hidden) -> Tensor:
        return rand(outputs, inputs, scale=inputs**-0.5)

    mlp = 1 + rand(hidden, scale=0.1), weight(inner), weight(inner), weight(hidden, inner)
    qkv = 1 + rand(hidden, scale=0.1), weight(hidden), weight(hidden // 4), weight(hidden // 4)
    return rand(tokens, hidden), rand(tokens, hidden), weight(hidden), *mlp, *qkv


def log_partition(x: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    return (at_least_float32(F.linear(x, head)).logsumexp(-1),)


def token_loss(x: Tensor, head: Tensor) -> tuple[Tensor, ...]:
    """No epilogue has a softmax, so Inductor reads the logits."""
    tokens = torch.arange(len(x), device=x.device) % len(head)
    return (F.cross_entropy(at_least_float32(F.linear(x, head)), tokens, reduction="none"),)


def nearest(x: Tensor, centres: Tensor, norms: Tensor) -> tuple[Tensor, ...]:
    return tuple((norms - 2 * F.linear(x, centres)).min(-1))


def head_inputs(shape: Shape) -> tuple[Tensor, ...]:
    return rand(shape.m, shape.k), rand(shape.n, shape.k, scale=3 * shape.k**-0.5)


def floats_of(results: tuple[Tensor, ...], *_: Tensor) -> Tensor:
    """Indices are left out, as near ties may fall either way."""
    return torch.cat([result.flatten() for result in results if result.is_floating_point()])


def compiled(chain: Chain, backend: str) -> Route:
    function = torch.compile(chain, backend=backend, dynamic=False)
    return Prepared(lambda *inputs: partial(function, *inputs), floats_of)  # type: ignore[arg-type]


@dataclass
class Code(Work):
    chain: Chain = log_partition
    activations: int = 1

    def ours(self, **options: Any) -> Route:
        return compiled(self.chain, "tgemm")

    def plan(self, *inputs: Tensor, **options: Any) -> str:
        return ""

    def operations(self, shape: Shape) -> int:
        return 2 * shape.m * sum(each.numel() for each in self.inputs("meta")[self.activations :] if each.dim() == 2)


def code(chain: Chain, make: Callable[[Shape], tuple[Tensor, ...]], activations: int = 1) -> Kind:
    """The first `activations` inputs are no weights."""

    def exact(*inputs: Tensor) -> Tensor:
        return floats_of(chain(*(each.double() for each in inputs)))

    def work(shape: Shape) -> Work:
        torch.compiler.reset()
        peers = {"compile": compiled(chain, "inductor")}
        return Code(partial(make, shape), peers, exact, 1e-2, is_one_gemm=False, chain=chain, activations=activations)

    return work


KINDS: dict[str, Kind] = {
    "decoder": code(decoder_layer, decoder_inputs, activations=2),
    "log_partition": code(log_partition, head_inputs),
    "token_loss": code(token_loss, head_inputs),
    "nearest": code(nearest, lambda shape: (*head_inputs(shape), rand(shape.n, dtype=torch.float32))),
}
