"""Layers on the op. docs/models.md is the full reference."""

from torch_gemm.formats.base import Quantized
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.linear import Linear

__all__ = ["Experts", "Linear", "Quantized"]
