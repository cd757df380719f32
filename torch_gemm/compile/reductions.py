"""Reductions along the rows of a product's tail, as sinks of its epilogue."""

import math
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_gemm.compile import routing
from torch_gemm.compile.nodes import (
    add_call,
    adding_before,
    arguments_of,
    aten,
    is_along_columns,
    is_contiguous,
    is_tensor,
    name_of,
    passes_a_write,
    passes_on,
    replace,
    same,
    value_of,
)
from torch_gemm.compile.products import Product, add_product, add_reshape
from torch_gemm.compile.steps import keeps_steps
from torch_gemm.compile.tail_programs import Writer
from torch_gemm.compile.tails import Tail, leading_to, reach
from torch_gemm.epilogues.results import Layout, Result

_SINKS: dict[Any, str] = {
    aten.sum.dim_IntList: "sum",
    aten.mean.dim: "mean",
    aten.amax.default: "amax",
    aten.amin.default: "amin",
    aten.max.dim: "max",
    aten.min.dim: "min",
    aten.argmax.default: "argmax",
    aten.argmin.default: "argmin",
}


class Reduction(NamedTuple):
    sink: str
    source: fx.Node
    results: list[fx.Node]
    nodes: list[fx.Node]  # all that it is decomposed into


def fuse_reductions(product: Product, rounds_each_step: bool) -> str | None:
    """Says what it fused, if it could. One value of the tail may be needed elsewhere, and is then stored too."""
    if not product.takes_tail or "offsets" in product.arguments:
        return None
    reached = reach([product.node], past_shared=True)
    reductions = _reductions_of(reached)
    fused = [node for each in reductions for node in each.nodes]
    tail = Tail(leading_to([each.source for each in reductions], reached))
    shared = {_stored_for(node, tail) for node in tail.nodes if node.users.keys() - {*tail.nodes, *fused}}
    # Inductor would read the rows again for any other arithmetic on them, as in a softmax or a norm.
    is_all = all(node in tail.nodes or node in fused or passes_on(node) for node in reached)
    if not reductions or not is_all or len(shared) > 1 or not all(map(_can_be_stored, shared)):
        return None
    results = [result for each in reductions for result in each.results]
    position = min([*results, *(node.next for node in shared)])
    if not keeps_steps(tail, fused) or passes_a_write(product.node, max(results)):
        return None
    outcome = ", ".join(filter(None, [str(tail), *(each.sink for each in reductions)]))
    for old, new in _add_call(Writer(product, tail, rounds_each_step), reductions, next(iter(shared), None), position):
        replace(old, new)
    return outcome


def _add_call(
    writer: Writer, reductions: list[Reduction], stored: fx.Node | None, position: fx.Node
) -> list[tuple[fx.Node, fx.Node]]:
    """Gives each node that it stands for, with the new one."""
    product, nodes = writer.product, writer.tail.nodes
    sources = [each.source for each in reductions] + ([] if stored is None else [stored])
    statements = {node: value.index for node, value in zip(sources, writer.write(sources, stored), strict=True)}
    wanted = {
        node: (Result(each.sink, statements[each.source], _is_second(node)), each.source)
        for each in reductions
        for node in each.results
    }
    if stored is not None:
        wanted[stored] = Result("store", statements[stored]), stored
    layout = Layout([result for result, _ in wanted.values()], is_tuple=True)
    writer.hoist_inputs(position)
    with adding_before(position):
        arguments = writer.arguments(writer.statements.text_with_sinks(list(layout.first_tensors)))
        arguments["out_dtype"] = None if stored is None else value_of(stored).dtype
        routing.require_quicker(arguments, [product.arguments], [product.node])
        tensors = layout.arranged(add_product(position.graph, arguments))  # type: ignore[arg-type]
        return [
            (node, _like(node, tensor, nodes[: nodes.index(source) + 1]))
            for (node, (_, source)), tensor in zip(wanted.items(), tensors, strict=True)
        ]


def _is_second(result: fx.Node) -> bool:
    return result.target is getitem and result.args[1:] == (1,)


def _like(old: fx.Node, new: fx.Node, covered: list[fx.Node]) -> fx.Node:
    keeps_columns = value_of(old).dim() == value_of(covered[-1]).dim()
    with old.graph.inserting_before(max(old, new).next):  # where the sizes are known
        new = add_reshape(new, covered, value_of(old).shape[-1:] if keeps_columns else ())
        if value_of(new).dtype == value_of(old).dtype:
            return new
        return add_call(new.graph, torch.ops.prims.convert_element_type.default, new, value_of(old).dtype)


def _stored_for(node: Any, tail: Tail) -> Any:
    while node in tail.behind and passes_on(node):
        node = node.args[0]
    return node


def _can_be_stored(node: fx.Node) -> bool:
    value = node.meta["val"]
    return is_tensor(node) and value.is_floating_point() and value.itemsize > 1 and is_contiguous(value)


def _reductions_of(reached: list[fx.Node]) -> list[Reduction]:
    found: list[Reduction] = []
    for source in reached:
        if not is_tensor(source) or not value_of(source).is_floating_point() or any(source in x.nodes for x in found):
            continue
        for node in (user for user in source.users if user.target in _SINKS and is_along_columns(user)):
            results = list(node.users) if name_of(node) in ("max", "min") else [node]
            dtype = arguments_of(node).get("dtype")
            if dtype in (None, value_of(source).dtype) or (dtype == torch.float32 and value_of(source).itemsize < 4):
                found.append(_logsumexp_at(node) or Reduction(_SINKS[node.target], source, results, [node, *results]))
    return found


def _logsumexp_at(largest: fx.Node) -> Reduction | None:
    """As PyTorch decomposes it: `log(sum(exp(x - shift))) + shift`, with x's largest as the shift if it is finite."""
    source: Any = largest.args[0]
    nodes = [largest]

    def then(before: fx.Node | None, name: str, *args: Any) -> Any:
        users = [] if before is None else [user for user in before.users if name_of(user) == name and not user.kwargs]
        found = next((user for user in users if not args or user.args == args), None)
        nodes.extend([] if found is None else [found])
        return found

    magnitude = then(largest, "abs")
    shift = then(is_infinite := then(magnitude, "eq", magnitude, math.inf), "where")
    total = then(then(then(shift, "sub", source, shift), "exp"), "sum")
    logarithm = then(total, "log")
    if name_of(largest) != "amax" or logarithm is None or not is_along_columns(total):
        return None
    added = shift if arguments_of(total).get("keepdim") else then(shift, "squeeze")
    result, zero = then(logarithm, "add", logarithm, added), shift.args[1]
    is_zero = name_of(zero) in ("full", "scalar_tensor") and zero.args[name_of(zero) == "full"] == 0
    if result is None or not is_zero or shift.args != (is_infinite, zero, largest):
        return None
    by_row = same(value_of(shift).shape, (*value_of(source).shape[:-1], 1))
    is_closed = all(user in nodes for node in nodes[:-1] for user in node.users)
    has_its_shape = same(value_of(added).shape, value_of(logarithm).shape)
    return Reduction("logsumexp", source, [result], nodes) if by_row and is_closed and has_its_shape else None
