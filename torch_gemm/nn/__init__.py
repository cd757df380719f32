"""Layers on the op. docs/models.md is the full reference."""

from torch_gemm.nn.linear import Linear, Quantized

__all__ = ["Linear", "Quantized"]
