"""Which products we would make slower, or could give other values."""

from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torch_gemm.compile.nodes import CASTS, VIEWS, likely, name_of, same, value_of
from torch_gemm.compile.products import Product
from torch_gemm.compile.steps import reaches_a_step
from torch_gemm.epilogues.statements import UnsupportedError
from torch_gemm.ops.calls import Arguments

_VECTOR_BYTES = 16
# So few rows are bound by memory in the thin kernel, which reads a weight at any pitch.
_THIN_ROWS = 8
# With fewer rows, a product takes no longer than copying its weight.
_ROWS_THAT_HIDE_A_COPY = 256
_READ_BY_INDUCTOR = (*CASTS, "amax", "amin", "argmax", "argmin", "gather", "max", "mean", "min", "sum", "var_mean")
# Of one of Inductor's kernels, on an H100. Its launch also keeps the next of ours from starting early.
_LAUNCH_MICROSECONDS, _BYTES_PER_MICROSECOND = 4, 2.5e6


def reason_to_leave(product: Product) -> str | None:
    a, b = (value_of(product.arguments[name]) for name in "ab")
    *batch, m, k = map(likely, a.shape)
    n = likely(b.size(-1))
    if is_on_another_gpu(a):
        return "cuBLAS is faster on any GPU but Hopper"
    if 0 in (*batch, m, n, k):
        return "it is empty"
    if m < _ROWS_THAT_HIDE_A_COPY and k * n >= 1 << 18 and not _is_read_in_place(b, m):
        return "its weight would be copied on each call"
    sums = [user for user in product.node.users if name_of(user) == "add"] if name_of(product.node) == "mm" else []
    if value_of(product.node).itemsize == 2 and reaches_a_step(sums):
        return "a step reads its sum with another tensor, which Inductor may round once or twice"
    return None


def wants_padded_rows(product: Product, end: fx.Node) -> bool:
    """Unaligned rows are slow to write. Inductor's own code reads any pitch, but another reader would need a copy."""
    result = value_of(end)
    if product.is_ours or "offsets" in product.arguments or not isinstance(result.size(-1), int):
        return False
    is_large = min(likely(result.numel()) // result.size(-1), result.size(-1)) >= _ROWS_THAT_HIDE_A_COPY
    return is_large and result.size(-1) * result.itemsize % _VECTOR_BYTES != 0 and _only_inductor_reads(end)


def _only_inductor_reads(node: fx.Node) -> bool:
    def reads(user: Any) -> bool:
        if user.target in VIEWS:
            return same(value_of(user).shape[-1:], value_of(node).shape[-1:]) and _only_inductor_reads(user)
        return name_of(user) in _READ_BY_INDUCTOR or (bool(name_of(user)) and torch.Tag.pointwise in user.target.tags)

    return all(map(reads, node.users))


def is_on_another_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device) != (9, 0)


def require_quicker(call: Arguments, replaced: list[Arguments], spared: list[fx.Node]) -> None:
    """By the planner's models, than those calls and a kernel of Inductor's that reads or writes `spared`."""
    moved = sum(likely(value_of(node).numel()) * value_of(node).itemsize for node in spared)
    of_inductor = _LAUNCH_MICROSECONDS + moved / _BYTES_PER_MICROSECOND if spared else 0
    if _microseconds(call) > sum(map(_microseconds, replaced)) + of_inductor:
        raise UnsupportedError


def _microseconds(call: Arguments) -> float:
    def on_meta(node: fx.Node) -> Tensor:
        like = value_of(node)
        sizes, strides = ([likely(each) for each in numbers] for numbers in (like.shape, like.stride()))
        return torch.empty(0, dtype=like.dtype, device="meta").as_strided(sizes, strides, likely(like.storage_offset()))

    with unset_fake_temporarily():
        # The output's type may be a name, for AOTInductor.
        arguments = {name: fx.node.map_arg(value, on_meta) for name, value in call.items() if value is not None}
        if isinstance(dtype := arguments.get("out_dtype"), str):
            arguments["out_dtype"] = getattr(torch, dtype)
        times: list[float] = torch.ops.tgemm._candidates.default(**arguments | {"autocast": False}, arch="sm_90")[2]
    return min(times)


def is_k_major(b: Tensor) -> bool:
    return likely(b.stride(-2)) == 1 or likely(b.size(-2)) == 1


def _is_read_in_place(b: Tensor, rows: int) -> bool:
    is_scalar = b.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    if is_scalar or b.dtype == torch.float64 or (rows <= _THIN_ROWS and b.itemsize > 1):
        return 1 in map(likely, b.stride()[-2:])
    pitch = b.stride(-1) if is_k_major(b) else b.stride(-2) if b.itemsize > 1 and likely(b.stride(-1)) == 1 else 1
    return likely(pitch) * b.itemsize % _VECTOR_BYTES == 0
