"""Finding the pointwise nodes behind a product that nothing else needs."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from torch_gemm.compile.nodes import (
    CASTS,
    COPIES,
    VIEWS,
    aten,
    is_contiguous,
    is_tensor,
    name_of,
    passes_a_write,
    same,
    value_of,
)
from torch_gemm.compile.products import Product
from torch_gemm.epilogues.values import is_pointwise

_MOST_NODES = 200
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)
_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2}


@dataclass(frozen=True)
class Tail:
    nodes: list[fx.Node]  # the products first, and the one whose value others use last
    products: int = 1  # two are a gate and its up layer

    @property
    def behind(self) -> list[fx.Node]:
        return self.nodes[self.products :]

    def __str__(self) -> str:
        names = (name_of(node) if _computes(node) else half_taken_by(node) for node in self.behind)
        return ", ".join(filter(None, names))


def tails_of(*products: Product) -> Iterator[Tail]:
    """Those that take all of the products, the longest first."""
    if not all(product.takes_tail for product in products):
        return
    starts = [product.node for product in products]
    reached = reach(starts)
    for end in reversed(reached[len(starts) :]):
        nodes = leading_to([end], reached, len(starts))
        inside = set(nodes)
        is_closed = inside.issuperset(starts) and all(user in inside for node in nodes[:-1] for user in node.users)
        if is_closed and _pays(nodes) and not passes_a_write(nodes[0], end):
            yield Tail(nodes, len(starts))


def half_taken_by(node: fx.Node) -> str | None:
    """The halving's name in a program, if the node is one."""
    source: Any = node.args[0] if node.args else None
    if node.target is getitem and source.target in _SPLITS:
        return "second" if node.args[1] == 1 else "first"
    if node.target is not aten.slice.Tensor:
        return None
    columns = value_of(source).size(-1)
    given: list[Any] = [*node.args[1:], *(0, None, None, 1)[len(node.args) - 1 :]]
    dim, start, end, step = given
    if not isinstance(columns, int) or columns % 2 or columns == 2 or dim not in (-1, value_of(source).dim() - 1):
        return None
    if any(isinstance(each, fx.Node) for each in (start, end, step)):
        return None
    taken, everything = range(columns)[start:end:step], range(columns)
    halves = {
        "first": everything[: columns // 2],
        "second": everything[columns // 2 :],
        "even": everything[::2],
        "odd": everything[1::2],
    }
    return next((name for name, half in halves.items() if half == taken), None)


def reach(starts: list[fx.Node], past_shared: bool = False) -> list[fx.Node]:
    """The starts, and then what continues them, in the graph's order.

    Nothing behind a value that others need can end a tail of one result, so by default the search stops there.
    """
    reached: list[fx.Node] = []
    waiting, seen = sorted(starts), set(starts)
    while waiting and len(reached) < _MOST_NODES:
        node = heapq.heappop(waiting)
        reached.append(node)
        users = {user for user in node.users if _continues(node, user)}
        if past_shared or len(users) == len(node.users):
            for user in users - seen:
                seen.add(user)
                heapq.heappush(waiting, user)
    return starts + [node for node in reached if node not in starts]


def _continues(source: fx.Node, node: fx.Node) -> bool:
    """Whether the node has an element for each of the source's, in the same order, or takes half of its columns."""
    if node.op != "call_function":
        return False
    if node.target in _SPLITS:
        parts, whole = node.meta["val"], value_of(source).shape
        is_even = isinstance(whole[-1], int) and whole[-1] > 2 and whole[-1] % 2 == 0
        return is_even and len(parts) == 2 and all(same(part.shape, (*whole[:-1], whole[-1] // 2)) for part in parts)
    if half_taken_by(node):
        return True
    if not is_tensor(node) or not is_tensor(source) or value_of(node).dtype not in (*_FLOATS, torch.bool):
        return node.target in VIEWS and _keeps_columns(source, node)
    if node.target in VIEWS:
        return _keeps_columns(source, node)
    name = name_of(node)
    return (name in CASTS + COPIES or is_pointwise(name)) and same(value_of(node).shape, value_of(source).shape)


def _keeps_columns(source: fx.Node, view: fx.Node) -> bool:
    return value_of(view).dim() > 0 and same(value_of(view).size(-1), value_of(source).size(-1))


def leading_to(ends: list[fx.Node], reached: list[fx.Node], starts: int = 1) -> list[fx.Node]:
    needed = set(ends)
    for node in reversed(reached[starts:]):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in reached if node in needed]


def _computes(node: fx.Node) -> bool:
    return name_of(node) in CASTS or is_pointwise(name_of(node))


def _pays(nodes: list[fx.Node]) -> bool:
    """A wider result takes longer to write and read than whatever kernel follows takes to work it out."""
    product, end = value_of(nodes[0]), nodes[-1].meta.get("val")
    if not isinstance(end, Tensor) or end.dtype not in _FLOATS or not is_contiguous(end) or not _computes(nodes[-1]):
        return False
    is_needed_so = all(user.op == "output" for user in nodes[-1].users)
    return end.itemsize <= product.itemsize or is_needed_so
