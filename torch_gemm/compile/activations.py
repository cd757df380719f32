"""Recognising an activation that has been taken apart, however it is spelt. Whole, it takes half the instructions.

Formulas without a branch that agree at many points, near and far, are one function. So this evaluates them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from torch_gemm.compile.nodes import VIEWS, name_of, value_of
from torch_gemm.compile.tails import CASTS, COPIES, Tail

_POINTS = [
    sign * size for sign in (-1, 1) for size in (0.01, 0.13, 0.4, 0.77, 1.1, 1.6, 2.3, 3.1, 4.5, 7.0, 19.0, 300.0)
]
# Constants are often written with few digits.
_TOLERANCE = 2e-7

_SMOOTH: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": math.pow,
    "reciprocal": lambda x: 1 / x,
    "exp": math.exp,
    "erf": math.erf,
    "tanh": math.tanh,
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}
_ACTIVATIONS: dict[str, Callable[[float], float]] = {
    "gelu": lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + math.exp(-x)),
}


def activations_in(tail: Tail) -> dict[fx.Node, tuple[str, fx.Node]]:
    """For each node that ends one: its name, and the node that it is applied to."""
    curves: dict[fx.Node, tuple[fx.Node, list[float]]] = {}
    found = {}
    for node in tail.nodes:
        source, values = curves[node] = _curve_of(node, curves) or (node, _POINTS)
        for name, function in _ACTIVATIONS.items():
            if name_of(node) in _SMOOTH and all(
                abs(y - function(x)) <= _TOLERANCE * max(1, abs(x)) for x, y in zip(_POINTS, values, strict=True)
            ):
                found[node] = name, source
    return found


def _curve_of(node: fx.Node, curves: dict[fx.Node, tuple[fx.Node, list[float]]]) -> tuple[fx.Node, list[float]] | None:
    """The one earlier node that this is a smooth function of, and its values at the points."""
    name = name_of(node)
    first: Any = node.args[0]
    if node.target in VIEWS or name in COPIES or (name in CASTS and value_of(node).itemsize > value_of(first).itemsize):
        return curves[first]
    operands: list[Any] = list(node.args)
    if name not in _SMOOTH or node.kwargs or not all(isinstance(x, (int, float)) or x in curves for x in operands):
        return None
    sources = {curves[each][0] for each in node.all_input_nodes}
    columns = [curves[each][1] if isinstance(each, fx.Node) else [each] * len(_POINTS) for each in operands]
    try:
        return (sources.pop(), list(map(_SMOOTH[name], *columns))) if len(sources) == 1 else None
    except (ArithmeticError, ValueError):  # no activation leaves its domain
        return None
