"""A graph's matrix products, as arguments of our ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_gemm.compile.nodes import (
    VIEWS,
    add_call,
    add_items,
    arguments_of,
    aten,
    is_contiguous,
    likely,
    same,
    value_of,
)
from torch_gemm.compile.traced_calls import as_compiled
from torch_gemm.ops.calls import SCALE_BLOCK, Arguments

_ops = torch.ops.tgemm

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# After these, a further function of the result is no epilogue.
_CLOSING = ("epilogue", "out_scale", "out_zero", "out_format", "interleave")


@dataclass
class Product:
    node: fx.Node
    arguments: Arguments  # of `gemm` or `_gemm_results`, or with `offsets` of `grouped_gemm`
    is_ours: bool = False

    @property
    def takes_tail(self) -> bool:
        has_a_vector = any(value_of(self.arguments[name]).dim() < 2 for name in "ab")
        is_closed = has_a_vector or any(self.arguments.get(name) for name in _CLOSING)
        dtype = value_of(self.node).dtype
        return not is_closed and (dtype in _FLOATS or (dtype == torch.int32 and not self.is_ours))

    def add_call(self, arguments: Arguments, covered: Sequence[fx.Node]) -> fx.Node:
        """In place of `covered`, which is the product and its tail in the graph's order."""
        (call,) = add_product(self.node.graph, arguments | {"out_dtype": value_of(covered[-1]).dtype})
        return add_reshape(call, covered, value_of(covered[-1]).shape[-1:])

    def __str__(self) -> str:
        a, b = (value_of(self.arguments[name]) for name in "ab")
        return f"{self.node.name} ({str(a.dtype).removeprefix('torch.')} {list(a.shape)} @ {list(b.shape)})"


def add_product(graph: fx.Graph, arguments: Arguments) -> list[fx.Node]:
    """Gives the call's results."""
    is_private = (
        arguments.get("other_weights") or arguments.get("pads_rows") or arguments.get("rms_epsilon") is not None
    )
    has_a_list = is_private or (arguments.get("epilogue") or "").startswith("v2")
    op = (_ops._gemm_results if has_a_list else _ops.grouped_gemm if "offsets" in arguments else _ops.gemm).default
    op, args, kwargs = as_compiled(op, *_positional(op, arguments))
    call = add_call(graph, op, *args, **kwargs)
    return add_items(call) if has_a_list else [call]


def add_reshape(node: fx.Node, covered: Sequence[fx.Node], columns: Sequence[Any]) -> fx.Node:
    """To the rows of the last of `covered`, a product and its tail. Its views have symbolic sizes as nodes."""
    rows = value_of(covered[-1]).shape[:-1]
    if same(value_of(node).shape, (*rows, *columns)):
        return node
    if not columns and same(value_of(node).shape[:-1], rows):
        return add_call(node.graph, aten.squeeze.dim, node, -1)
    sizes: Any = [*rows, *columns]
    if not all(isinstance(size, int) for size in sizes):
        views = (each for each in reversed(covered) if each.target in VIEWS and same(value_of(each).shape[:-1], rows))
        given: Any = next(views).args[1]
        sizes = [*given[:-1], *(size if isinstance(size, int) else given[-1] for size in columns)]
    return add_call(node.graph, aten.reshape.default, node, sizes)


def _positional(op: Any, arguments: Arguments) -> tuple[tuple[Any, ...], Arguments]:
    """As the dispatcher would record the call."""
    given = {name: value for name, value in arguments.items() if value is not None}
    args = [given.pop(each.name, None) for each in op._schema.arguments if not each.kwarg_only]
    while args[-1] is None:
        args.pop()
    return tuple(args), given


def product_at(node: fx.Node) -> Product | str | None:
    """A reason, for a product that our ops cannot take. None for any other node."""
    if node.op != "call_function":
        return None
    if node.target in (_ops.gemm.default, _ops._gemm_by_name.default):
        return Product(node, arguments_of(node), is_ours=True)
    if node.target not in _READERS:
        return None
    arguments = _READERS[node.target](**arguments_of(node))
    if isinstance(arguments, str):
        return arguments
    return Product(node, arguments) if is_contiguous(value_of(node)) else "its result is not contiguous"


def _mm(self: fx.Node, mat2: fx.Node, out_dtype: torch.dtype | None = None) -> Arguments | str:
    return {"a": self, "b": mat2} if value_of(self).dtype in _FLOATS else f"its operands are {value_of(self).dtype}"


def _addmm(
    self: fx.Node, beta: Any = 1, alpha: Any = 1, out_dtype: torch.dtype | None = None, **operands: fx.Node
) -> Arguments | str:
    a, b = operands.values()
    arguments = _mm(a, b)
    if isinstance(arguments, str):
        return arguments
    if not isinstance(alpha, (int, float)) or not isinstance(beta, (int, float)):
        return "alpha or beta is symbolic"
    if alpha == 0:
        return "alpha is 0, so that its operands are not read"
    shape, columns = value_of(self).shape, value_of(arguments["b"]).size(-1)
    is_bias = beta == 1 and len(shape) >= 1 and same(shape[-1], columns) and (len(shape) == 1 or same(shape[-2], 1))
    return (
        arguments
        | ({} if alpha == 1 else {"alpha": alpha})
        | ({"bias": self} if is_bias else {"c": self, "beta": beta})
    )


def _int_mm(self: fx.Node, mat2: fx.Node) -> Arguments | str:
    return {"a": self, "b": mat2}


def _scaled_mm(
    self: fx.Node,
    mat2: fx.Node,
    scale_a: fx.Node,
    scale_b: fx.Node,
    bias: fx.Node | None = None,
    scale_result: fx.Node | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Arguments | str:
    a, b, of_a, of_b = map(value_of, (self, mat2, scale_a, scale_b))
    (m, k), n = a.shape, b.size(1)
    if (
        a.dtype not in _FP8
        or b.dtype not in _FP8
        or {of_a.dtype, of_b.dtype} != {torch.float32}
        or scale_result is not None
    ):
        return "it has a scale_result, or types other than fp8 with float32 scales"
    if (out_dtype or a.dtype) in _FP8:
        return "its result is fp8"
    if bias is not None and not same(value_of(bias).shape, (n,)):
        return "its bias is no vector"
    arguments = {
        "a": self,
        "b": mat2,
        "scale_a": scale_a,
        "scale_b": scale_b,
        "bias": bias,
        "fast_accum": use_fast_accum,
    }
    if (same(of_a.numel(), 1) or same(of_a.shape, (m, 1))) and (same(of_b.numel(), 1) or same(of_b.shape, (1, n))):
        return arguments
    k_blocks, n_blocks = (-(-likely(size) // SCALE_BLOCK) for size in (k, n))
    if same(of_a.shape, (m, k_blocks)) and any(same(of_b.shape, (k_blocks, columns)) for columns in (n_blocks, n)):
        return arguments | {"scale_block": SCALE_BLOCK}
    return "its scales are neither by tensor, by row, nor by blocks of 128"


def _grouped_mm(
    self: fx.Node,
    mat2: fx.Node,
    offs: fx.Node | None = None,
    bias: fx.Node | None = None,
    out_dtype: torch.dtype | None = None,
) -> Arguments | str:
    dims = value_of(self).dim(), value_of(mat2).dim()
    if bias is not None or dims != (3 if offs is None else 2, 3):
        return "it has a bias, or its groups divide K or N"
    return {"a": self, "b": mat2} | ({} if offs is None else {"offsets": offs})


_READERS: dict[Any, Callable[..., Arguments | str]] = {
    **dict.fromkeys((aten.mm.default, aten.mm.dtype, aten.bmm.default, aten.bmm.dtype), _mm),
    **dict.fromkeys((aten.addmm.default, aten.addmm.dtype, aten.baddbmm.default, aten.baddbmm.dtype), _addmm),
    aten._int_mm.default: _int_mm,
    aten._scaled_mm.default: _scaled_mm,
    aten._grouped_mm.default: _grouped_mm,
}
