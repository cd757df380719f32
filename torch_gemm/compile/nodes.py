"""What the pass asks of a graph's nodes. Sizes may be symbolic, and no question adds a guard."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
VIEWS = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)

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


def add_call(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """With the value that Inductor expects on every node."""
    node = graph.call_function(op, args, kwargs)
    fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda each: each.meta["val"])
    first: Any = fake_args[0]
    with first.fake_mode, torch.no_grad(), torch.autocast(first.device.type, enabled=False):
        node.meta["val"] = op(*fake_args, **fake_kwargs)
    return node
