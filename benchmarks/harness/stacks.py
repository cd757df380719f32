"""Random weights of experts, and random routings."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from benchmarks.harness.weights import WeightFormat
from benchmarks.harness.work import BF16, FP8, rand, scales

BLOCK = 128
LOW_BIT = {"int4": WeightFormat("int4", 128), "mxfp4": WeightFormat("mxfp4", 32)}
# How many experts a token takes, in the models that have so many.
TOP_K = {8: 2, 16: 2, 32: 4, 64: 6, 128: 8, 256: 8}


def top_k_of(experts: int) -> int:
    return TOP_K.get(experts, min(experts, 2))


def route(tokens: int, experts: int) -> tuple[Tensor, Tensor]:
    """Ids and weights. Some experts are a few times more popular than others, as in trained models."""
    scores, ids = (torch.randn(tokens, experts) + 0.3 * torch.randn(experts)).topk(top_k_of(experts))
    return ids, scores.softmax(-1)


def ends_of(ids: Tensor, experts: int) -> Tensor:
    return torch.histc(ids.flatten().float(), experts, 0, experts - 1).cumsum(0).int()


@dataclass(frozen=True)
class Stack:
    """`[E, N, K]` in "bf16", "fp8_block", "int4" or "mxfp4". It is made on first use, on the default device."""

    format: str
    experts: int
    n: int
    k: int

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The codes, and their scales if they have any."""
        rows, size = self.experts * self.n, self.k**-0.5
        if self.format in LOW_BIT:
            flat = LOW_BIT[self.format].random(rows, self.k)
        elif self.format == "bf16":
            flat = (torch.empty(rows, self.k, dtype=BF16).normal_(0, size),)
        else:
            flat = rand(rows, self.k, dtype=FP8), scales(rows // BLOCK, self.k // BLOCK, size=size)
        return tuple(each.view(self.experts, -1, each.size(1)) for each in flat)

    @cached_property
    def unquantized(self) -> Tensor:
        if self.format == "bf16":
            return self.tensors[0]
        return torch.stack([self.values(expert).to(BF16) for expert in range(self.experts)])

    def published(self) -> dict[str, Tensor]:
        if self.format in LOW_BIT:
            return LOW_BIT[self.format].published(*self.tensors)
        return dict(zip(("weight", "weight_scale"), self.tensors, strict=False))

    def values(self, expert: int) -> Tensor:
        """In float32, which holds them exactly or nearly so."""
        codes, *scale = (each[expert] for each in self.tensors)
        if self.format in LOW_BIT:
            return LOW_BIT[self.format].values(codes, *scale)
        return codes.float() * (scale[0].repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1) if scale else 1)

    def bytes_read_by(self, rows: int) -> int:
        """If each row took an expert at random."""
        bits = {"bf16": 16, "fp8_block": 8, "int4": 4.125, "mxfp4": 4.25}[self.format]
        return int(self.experts * self.n * self.k * bits / 8 * (1 - (1 - 1 / self.experts) ** rows))
