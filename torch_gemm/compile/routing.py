"""Which products we would make slower, or could give other values."""

import torch
from torch import Tensor

from torch_gemm.compile.nodes import likely, name_of, value_of
from torch_gemm.compile.products import Product
from torch_gemm.compile.steps import reaches_a_step

_VECTOR_BYTES = 16
# So few rows are bound by memory in the thin kernel, which reads a weight at any pitch.
_THIN_ROWS = 8
# With fewer rows, a product takes no longer than copying its weight.
_ROWS_THAT_HIDE_A_COPY = 256


def reason_to_leave(product: Product) -> str | None:
    a, b = (value_of(product.arguments[name]) for name in "ab")
    *batch, m, k = map(likely, a.shape)
    n = likely(b.size(-1))
    if a.is_cuda and torch.cuda.get_device_capability(a.device) != (9, 0):
        return "cuBLAS is faster on any GPU but Hopper"
    if 0 in (*batch, m, n, k):
        return "it is empty"
    if m < _ROWS_THAT_HIDE_A_COPY and k * n >= 1 << 18 and not _is_read_in_place(b, m):
        return "its weight would be copied on each call"
    sums = [user for user in product.node.users if name_of(user) == "add"] if name_of(product.node) == "mm" else []
    if value_of(product.node).itemsize == 2 and reaches_a_step(sums):
        return "a step reads its sum with another tensor, which Inductor may round once or twice"
    return None


def is_k_major(b: Tensor) -> bool:
    return likely(b.stride(-2)) == 1 or likely(b.size(-2)) == 1


def _is_read_in_place(b: Tensor, rows: int) -> bool:
    is_scalar = b.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    if is_scalar or b.dtype == torch.float64 or (rows <= _THIN_ROWS and b.itemsize > 1):
        return 1 in map(likely, b.stride()[-2:])
    pitch = b.stride(-1) if is_k_major(b) else b.stride(-2) if b.itemsize > 1 and likely(b.stride(-1)) == 1 else 1
    return likely(pitch) * b.itemsize % _VECTOR_BYTES == 0
