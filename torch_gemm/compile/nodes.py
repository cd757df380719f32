"""What the pass asks of a graph's nodes. Sizes may be symbolic, and no question adds a guard."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any, cast

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_gemm.ops.calls import arguments_by_name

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


def origin_of(node: Any) -> Any:
    """The first node with these values, in this order and type."""
    while isinstance(node, fx.Node) and (node.target in VIEWS or name_of(node) in COPIES):
        node = node.args[0]
    return node


def arguments_of(node: fx.Node) -> dict[str, Any]:
    return arguments_by_name(node.target, node.args, dict(node.kwargs))


def is_along_columns(reduction: fx.Node) -> bool:
    dim, last = arguments_of(reduction).get("dim"), value_of(reduction.args[0]).dim() - 1
    return (list(dim) if isinstance(dim, Sequence) else [dim]) in ([-1], [last])


def passes_a_write(node: fx.Node, end: fx.Node) -> bool:
    """A product that moves between the two must still find its operands as they were."""
    while node is not end:
        node = node.next
        if getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            return True
    return False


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


def hoist(nodes: Iterable[fx.Node], position: fx.Node) -> bool:
    """Moves them before `position`, with what they are made from, if all that is views and pointwise code."""
    late, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) >= position and node not in late:
            late.add(node)
            waiting += node.all_input_nodes
    if position in late or not all(map(_is_movable, late)) or (late and passes_a_write(position, max(late))):
        return False
    for node in sorted(late):
        position.prepend(node)
    return True


def _is_movable(node: fx.Node) -> bool:
    target: Any = node.target
    if node.op == "get_attr" or isinstance(node.meta.get("val"), torch.SymInt):
        return not node.meta.get("unbacked_bindings")
    if not name_of(node) or node.is_impure():
        return False
    return target.is_view or torch.Tag.pointwise in target.tags or name_of(node) in (*CASTS, "full", "scalar_tensor")


def erase_unused(node: fx.Node) -> None:
    """With all that only it needed."""
    unused = [] if node.users or node._erased else [node]
    while unused:
        node = unused.pop()
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        unused += [each for each in inputs if not each.users and not each.is_impure()]


def replace(node: fx.Node, new: fx.Node) -> None:
    node.replace_all_uses_with(new)
    erase_unused(node)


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


def add_items(call: fx.Node) -> list[fx.Node]:
    """A node for each tensor of a call that gives a list."""
    items = [call.graph.call_function(getitem, (call, index)) for index in range(len(call.meta["val"]))]
    for item, value in zip(items, call.meta["val"], strict=True):
        item.meta["val"] = value
    return items
