"""Recognising a decomposed activation by its structure. Whole, it takes half the instructions."""

import math
from itertools import permutations
from typing import Any

import torch
from torch import fx

from torch_gemm.compile.nodes import CASTS, name_of, passes_on, rounded, value_of
from torch_gemm.compile.tails import Tail

# A formula is _X, a number, or an operation's name and its operands.
_X = "x"
_HALF_X = ("mul", _X, 0.5)
_ROOT = math.sqrt(2 / math.pi)
_CUBES = ("pow", _X, 3), ("mul", ("mul", _X, _X), _X)
_ERF_OF = ("mul", _X, math.sqrt(0.5)), ("div", _X, math.sqrt(2))
_TANH_OF = (
    *(("mul", ("add", _X, ("mul", cube, 0.044715)), _ROOT) for cube in _CUBES),
    ("mul", ("mul", _X, _ROOT), ("add", ("mul", ("mul", _X, 0.044715), _X), 1)),
)
# As PyTorch decomposes them, and as transformers writes them.
_FORMULAS = (
    *(("gelu", ("mul", _HALF_X, ("add", ("erf", inner), 1))) for inner in _ERF_OF),
    *(("gelu_tanh", ("mul", _HALF_X, ("add", ("tanh", inner), 1))) for inner in _TANH_OF),
    ("silu", ("mul", _X, ("sigmoid", _X))),
    ("silu", ("div", _X, ("add", ("exp", ("neg", _X)), 1))),
)


def activations_in(tail: Tail) -> dict[fx.Node, tuple[str, fx.Node]]:
    """For each node that ends one: its name, and the node that it is applied to."""
    found = {}
    # Where a formula cancels to 0, a whole activation gives a tiny number, which a division or a log would magnify.
    magnified: set[fx.Node] = set()
    for node in reversed(tail.behind):
        if node in magnified or not (passes_on(node) or name_of(node) in (*CASTS, "mul", "add", "sub")):
            magnified.update(node.all_input_nodes)
        for name, formula in () if node in magnified else _FORMULAS:
            sources = _sources(formula, node, value_of(tail.nodes[0]).dtype == torch.float64, tail)
            if sources is not None and len(sources) == 1:
                found[node] = name, sources.pop()
    return found


def _sources(formula: Any, given: Any, is_double: bool, tail: Tail) -> set[fx.Node] | None:
    """The nodes that stand for x, if `given` has the formula's structure."""
    if not isinstance(formula, (str, tuple)):
        dtype = torch.float64 if is_double else torch.float32
        return set() if isinstance(given, (int, float)) and rounded(given, dtype) == rounded(formula, dtype) else None
    if given not in tail.nodes:
        return None
    while given in tail.behind and passes_on(given):
        given = given.args[0]
    if formula == _X:
        return {given}
    name, operands = formula[0], formula[1:]
    if name_of(given) != name or given.kwargs or len(given.args) != len(operands):
        return None
    for order in permutations(given.args) if name in ("add", "mul") else [given.args]:
        parts: list[Any] = [_sources(*pair, is_double, tail) for pair in zip(operands, order, strict=True)]
        if None not in parts and len(sources := set().union(*parts)) <= 1:
            return sources
    return None
