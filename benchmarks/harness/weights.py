"""Random low-bit weights, laid out as compressed-tensors publishes them, and their values."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness.work import BF16, FP8, rand, scales
from torch_gemm.tuning.timing import Inputs

FP4_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# The root mean square of each format's random codes
SPREADS = {"int4": 4.6, "mxfp4": 3, "int8": 73, "fp8": 1}


def nibbles(packed: Tensor) -> Tensor:
    """Along the last dimension, the lowest first."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


@dataclass(frozen=True)
class WeightFormat:
    """A weight is a tuple: its codes, their scales and, if it has them, their zero points."""

    name: str
    group: int = 0  # the rows of K that share a scale, or 0 for all
    zero_points: bool = False
    dtype: torch.dtype = BF16  # of the scales, and of the layer's inputs

    def random(self, n: int, k: int) -> Inputs:
        """Its products with inputs of unit size are of about unit size."""
        size = 1 / (SPREADS[self.name] * math.sqrt(k))
        groups = k // (self.group or k)
        if self.name == "mxfp4":
            exponent = 127 + round(math.log2(size))
            exponents = torch.randint(exponent - 1, exponent + 1, (n, groups), dtype=torch.uint8)
            return rand(n, k // 2, dtype=torch.uint8), exponents
        scale = scales(n, groups, size=size).to(self.dtype)
        if self.name != "int4":
            return rand(n, k, dtype=FP8 if self.name == "fp8" else torch.int8), scale
        zeros = [rand(n // 8, 4 * groups, dtype=torch.uint8).view(torch.int32)] if self.zero_points else []
        return rand(n, k // 2, dtype=torch.uint8).view(torch.int32), scale, *zeros

    def published(self, *weight: Tensor) -> dict[str, Tensor]:
        codes = "weight_packed" if self.name in ("int4", "mxfp4") else "weight"
        return dict(zip((codes, "weight_scale", "weight_zero_point"), weight, strict=False))

    def values(self, codes: Tensor, scale: Tensor, zeros: Tensor | None = None) -> Tensor:
        """`[N, K]` in float32, which holds them exactly."""
        if self.name == "mxfp4":
            table = torch.tensor(FP4_MAGNITUDES, device=codes.device)
            codes, scale = torch.cat([table, -table])[nibbles(codes).int()], torch.exp2(scale.float() - 127)
        elif self.name == "int4":
            codes = nibbles(codes).float() - (8 if zeros is None else 0)
        grouped = torch.unflatten(codes.float(), 1, (scale.shape[1], -1))
        if zeros is not None:
            grouped = grouped - nibbles(zeros.T.flatten()).view(scale.T.shape).T[..., None]
        return (grouped * scale[..., None]).flatten(1)
