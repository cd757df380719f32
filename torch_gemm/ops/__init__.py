"""The ops as Python sees them. `library` loads and registers them, and `calls` has their typed wrappers.

The library comes first, so that the wrong PyTorch is named before any other module trips over it.
"""

from torch_gemm.ops import library  # noqa: F401
