"""What the pass asks of a graph's nodes. Sizes may be symbolic, and no question adds a guard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)
CASTS = ("convert_element_type",)
COPIES = ("clone", "alias")

# For a size that depends on data.
_UNKNOWN_SIZE = 4096


def value_of(node: Any) -> Tensor:
    return cast(Tensor, node.meta["val"])


def is_tensor(argument: Any) -> bool:
    return isinstance(argument, fx.Node) and isinstance(argument.meta.get("val"), Tensor)


def name_of(node: fx.Node) -> str:
    """Of an operator of PyTorch's own, without its overload."""
    target: Any = node.target
    return str(target.overloadpacket.__name__) if getattr(target, "namespace", None) in ("aten", "prims") else ""


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    return source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize


def passes_on(node: fx.Node) -> bool:
    """Whether it has its first operand's values, in their order."""
    if name_of(node) in CASTS:
        return widens(value_of(node.args[0]).dtype, value_of(node).dtype)
    return node.target in VIEWS or name_of(node) in COPIES


def rounded(number: float, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return torch.tensor(float(number), dtype=torch.float64, device="cpu").to(dtype).item()


def same(first: Any, second: Any) -> bool:
    """Of two sizes, or two shapes."""
    if isinstance(first, Sequence):
        return len(first) == len(second) and all(map(same, first, second))
    return statically_known_true(first == second)


def likely(size: Any) -> int:
    """What it was in the call that is being compiled."""
    return size if isinstance(size, int) else size.node.hint or _UNKNOWN_SIZE


def is_contiguous(tensor: Tensor) -> bool:
    pitch: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (same(size, 1) or same(stride, pitch)):
            return False
        pitch = pitch * size
    return True


@contextmanager
def adding_before(end: fx.Node) -> Iterator[None]:
    """An error takes back the nodes that were added."""
    last = end.prev
    try:
        with end.graph.inserting_before(end):
            yield
    except Exception:
        while end.prev is not last:
            end.graph.erase_node(end.prev)
        raise


def add_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """With the value that Inductor expects on every node."""
    node = graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda each: each.meta["val"])
    first: Any = fake_args[0]
    with first.fake_mode, torch.no_grad():
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node
