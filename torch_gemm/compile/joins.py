"""Products that read one input, as one launch. Each weight stays where it is."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from torch_gemm.compile import routing
from torch_gemm.compile.nodes import (
    COPIES,
    VIEWS,
    adding_before,
    arguments_of,
    hoist,
    is_tensor,
    name_of,
    origin_of,
    passes_a_write,
    replace,
    same,
    value_of,
)
from torch_gemm.compile.products import Product, add_product, product_at
from torch_gemm.epilogues.statements import UnsupportedError
from torch_gemm.ops.calls import Arguments

_MOST_JOINED = 3
# In the order of `other_weights`.
_OF_A_WEIGHT = ("b", "bias", "scale_b", "zero_b", "scale_b2")

_ops = torch.ops.tgemm
_WITH_A_LIST = _ops._gemm_results.default, _ops._gemm_results_by_name.default
_DENSE = (_ops.gemm.default, _ops._gemm_by_name.default, *_WITH_A_LIST)


def later_readers(node: fx.Node) -> list[fx.Node]:
    """The nodes behind a product that use the values of its `a`, as the graph has it."""
    product: Any = product_at(node)
    readers: list[fx.Node] = []
    waiting = [origin_of(product.arguments["a"])]
    while waiting:
        for user in waiting.pop().users:
            (waiting if user.target in VIEWS or name_of(user) in COPIES else readers).append(user)
    return sorted(reader for reader in readers if reader > node)


def joined(first: Arguments, *others: Arguments) -> Arguments | None:
    """The arguments of one call, if theirs differ in the weights alone."""
    if not all(_is_alike(first, other) for other in others) or "offsets" in first or first.get("other_weights"):
        return None
    return first | {"other_weights": [each[name] for each in others for name in _OF_A_WEIGHT if each.get(name)]}


def _is_alike(first: Arguments, second: Arguments) -> bool:
    def is_same(name: str, one: Any, other: Any) -> bool:
        if not is_tensor(one) or not is_tensor(other):
            return bool(one == other)
        if name in _OF_A_WEIGHT:
            return value_of(one).dtype == value_of(other).dtype
        return origin_of(one) is origin_of(other) and same(value_of(one).shape, value_of(other).shape)

    return all(is_same(name, first.get(name), second.get(name)) for name in first.keys() | second.keys())


def join_calls(graph: fx.Graph, devices: tuple[str, ...]) -> Iterator[list[str]]:
    """Of our ops, once they have their tails. It gives the names of those that it made one."""
    waiting = [call for node in graph.nodes if (call := _call_at(node)) and value_of(call.node).device.type in devices]
    while waiting:
        first = waiting.pop(0)
        alike = [call for call in waiting if joined(first.arguments, call.arguments)][: _MOST_JOINED - 1]
        for count in range(len(alike), 0, -1):
            names = [call.node.name for call in (first, *alike[:count])]
            with suppress(Exception):
                _join(first, alike[:count])
                # A joined result may be the next call's `a`.
                waiting = [call for each in waiting if not each.node._erased and (call := _call_at(_call_of(each)))]
                yield names
                break


def _call_at(node: fx.Node) -> Product | None:
    """Its `node` is the one result."""
    if node.target not in _DENSE or not node.users or (node.target in _WITH_A_LIST and len(node.meta["val"]) > 1):
        return None
    result = next(iter(node.users)) if node.target in _WITH_A_LIST else node
    arguments = arguments_of(node) | {"out_dtype": value_of(result).dtype}
    return None if routing.is_on_another_gpu(value_of(result)) else Product(result, arguments, is_ours=True)


def _call_of(call: Product) -> Any:
    return call.node if call.node.target in _DENSE else call.node.args[0]


def _join(first: Product, others: list[Product]) -> None:
    calls, position = [first, *others], _call_of(first)
    arguments: Any = joined(*(call.arguments for call in calls))
    routing.require_quicker(arguments, [call.arguments for call in calls], [])
    if passes_a_write(position, others[-1].node) or not hoist(arguments["other_weights"], position):
        raise UnsupportedError
    with adding_before(position):
        results = list(zip(calls, add_product(position.graph, arguments), strict=True))
    for call, result in results:
        replace(call.node, result)
