"""Layers on the op. docs/layers.md is the reference.

`functional` leads from a format and its tensors to the op. `linear` and `experts` are the layers, `module` is what they
share, and `weight` is the parameter that holds a quantised weight. `mlp` runs several layers as one.
"""

from torch_gemm.formats.base import Quantized
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.linear import Linear

__all__ = ["Experts", "Linear", "Quantized"]
