"""Which products we would make slower. docs/performance.md has the thin cases behind these rules."""

import math

import torch
from torch import Tensor

from torch_gemm.compile.nodes import likely, value_of
from torch_gemm.compile.products import Product

_VECTOR_BYTES = 16
# With fewer rows, a product takes no longer than copying its weight.
_ROWS_THAT_HIDE_A_COPY = 256


def reason_to_leave(product: Product) -> str | None:
    a, b = (value_of(product.arguments[name]) for name in "ab")
    *batch, m, k = map(likely, a.shape)
    n, matrices = likely(b.size(-1)), math.prod(batch)
    if a.is_cuda and torch.cuda.get_device_capability(a.device) != (9, 0):
        return "cuBLAS is faster on any GPU but Hopper"
    if 0 in (matrices, m, n, k):
        return "it is empty"
    if m < _ROWS_THAT_HIDE_A_COPY and k * n >= 1 << 18 and not _is_read_in_place(b):
        return "its weight would be copied on each call"
    if a.itemsize >= 4 and m <= 16 and k * n >= 1 << 20:
        return "it has few rows of 32 bits or more"
    if min(m, n) <= 8 and max(m, n) <= 64 and k >= 1 << 16:
        return "it is a few dot products"
    if matrices >= 256 and m * n <= 1024:
        return "it is a large batch of tiny matrices"
    if n == 1 and m * k >= 1 << 20:
        return "it has a single column"
    return None


def is_k_major(b: Tensor) -> bool:
    return likely(b.stride(-2)) == 1 or likely(b.size(-2)) == 1


def _is_read_in_place(b: Tensor) -> bool:
    if b.dtype == torch.float64 or (b.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"):
        return 1 in map(likely, b.stride()[-2:])
    pitch = b.stride(-1) if is_k_major(b) else b.stride(-2) if b.itemsize == 2 and likely(b.stride(-1)) == 1 else 1
    return likely(pitch) * b.itemsize % _VECTOR_BYTES == 0
