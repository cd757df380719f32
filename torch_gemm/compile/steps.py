"""Steps: comparisons, casts to whole numbers, and all else that can turn a difference in the last bit into a large one.

Inductor rounds only what it stores, contracts products and sums, and has special functions of its own. Which value a
step sees behind any of those cannot be foretold, so no tail computes what a step reads.
"""

import math
from collections.abc import Collection, Iterable
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves

from torch_gemm.compile.nodes import CASTS, is_tensor, name_of, passes_on, rounded, value_of
from torch_gemm.compile.tails import Tail, half_taken_by

_JUMPS = {"ceil", "copysign", "floor", "floor_divide", "fmod", "frac", "remainder", "round", "sgn", "sign", "trunc"}
_WITH_INDICES = {"argmax", "argmin", "max", "min"}
# Each gives one of its operands, or that with another sign.
_SELECTIONS = {"abs", "clamp", "clamp_max", "clamp_min", "masked_fill", "maximum", "minimum", "neg", "relu", "where"}


def keeps_steps(tail: Tail, fused: Collection[fx.Node] = ()) -> bool:
    """Whether every step in the tail or behind it sees the value that it would see in Inductor's code.

    `fused` are nodes behind it that the same kernel computes.
    """
    if any(name_of(node) in _WITH_INDICES for node in fused) and not _rounds_as_inductor(tail):
        return False
    steps = [node for node in tail.behind if _is_step(node)]
    if any(_is_fp8_cast(step) or not _has_exact_operands(step, tail) for step in steps):
        return False
    return not reaches_a_step((node for node in tail.behind if node not in steps and not _is_exact(node, tail)), fused)


def reaches_a_step(nodes: Iterable[fx.Node], ignored: Collection[fx.Node] = ()) -> bool:
    """Through code that Inductor may generate as one kernel."""
    waiting = list(nodes)
    seen = set(waiting)
    while waiting:
        for user in filter(_is_inlined, waiting.pop().users):
            if user in ignored:
                continue
            if _is_step(user):
                return True
            if user not in seen and name_of(user) not in _WITH_INDICES:
                seen.add(user)
                waiting.append(user)
    return False


def _rounds_as_inductor(tail: Tail) -> bool:
    """Each operation is IEEE's, and contracting a product with a sum would change nothing."""
    has_rounded_product = False
    for node in tail.behind:
        name = name_of(node)
        if _is_exact(node, tail) or _is_step(node) or name in (*CASTS, "sqrt") or _scales_exactly(node):
            continue
        has_rounded_product |= name == "mul"
        if name != "mul" and (name not in ("add", "sub") or has_rounded_product or node.kwargs):
            return False
    return True


def _scales_exactly(node: fx.Node) -> bool:
    factor = node.args[1] if name_of(node) in ("mul", "div") and not node.kwargs else None
    return isinstance(factor, (int, float)) and abs(math.frexp(factor)[0]) == 0.5


def _is_inlined(node: fx.Node) -> bool:
    target: Any = node.target
    if target is getitem or name_of(node) in (*CASTS, "cat", *_JUMPS, *_WITH_INDICES):
        return True
    return bool(name_of(node)) and (target.is_view or passes_on(node) or torch.Tag.pointwise in target.tags)


def _is_step(node: fx.Node) -> bool:
    if _is_fp8_cast(node):
        return not _is_clamped(node.args[0], torch.finfo(value_of(node).dtype).max)
    results = [value for value in tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    reads_floats = any(is_tensor(each) and value_of(each).dtype != torch.bool for each in node.all_input_nodes)
    jumps = name_of(node) in _JUMPS or node.kwargs.get("rounding_mode") is not None
    return jumps or (reads_floats and not passes_on(node) and not all(map(Tensor.is_floating_point, results)))


def _is_fp8_cast(node: fx.Node) -> bool:
    """Out of range, PyTorch's back ends saturate or give infinity or NaN, each in its own way."""
    return name_of(node) in CASTS and value_of(node).is_floating_point() and value_of(node).itemsize == 1


def _is_clamped(node: Any, largest: float) -> bool:
    sides = set()
    while name_of(node) in ("clamp_min", "clamp_max", *CASTS) or passes_on(node):
        if name_of(node).startswith("clamp"):
            if not isinstance(node.args[1], (int, float)) or abs(node.args[1]) > largest:
                break
            sides.add(name_of(node))
        node = node.args[0]
    return len(sides) == 2


def _is_exact(node: fx.Node, tail: Tail) -> bool:
    if not is_tensor(node) or passes_on(node) or half_taken_by(node) or value_of(node).dtype == torch.bool:
        return True
    if name_of(node) in CASTS:
        return value_of(node.args[0]).dtype == torch.bool
    return name_of(node) in _SELECTIONS and _has_exact_operands(node, tail)


def _has_exact_operands(node: fx.Node, tail: Tail) -> bool:
    """They have one float type, and whatever comes from outside the tail is a value of that type."""
    tensors = [each for each in node.all_input_nodes if is_tensor(each) and value_of(each).dtype != torch.bool]
    dtypes = {value_of(each).dtype for each in tensors}
    if len(dtypes) != 1 or not (dtype := dtypes.pop()).is_floating_point:
        return False
    numbers = [each for each in (*node.args, *node.kwargs.values()) if isinstance(each, (int, float))]
    return dtype.itemsize > 2 or (
        all(rounded(number, dtype) == number for number in numbers)
        and all(each in tail.nodes or _is_stored(each) for each in tensors)
    )


def _is_stored(node: Any) -> bool:
    while name_of(node) and (node.target.is_view or passes_on(node)):
        node = node.args[0]
    if name_of(node) in ("full", "scalar_tensor"):
        return node.args[name_of(node) == "full"] in (0, 1)
    return not _is_inlined(node) and (node.op != "call_function" or node.target.namespace == "tgemm")
