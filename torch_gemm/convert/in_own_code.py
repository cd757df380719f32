"""Fusing an activation in a `forward` that cannot be traced, as in Whisper's, BART's and T5's layers."""

import ast
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any

from torch.nn import Module

from torch_gemm.convert import hooks
from torch_gemm.convert.fused import FusedMlp, give_program
from torch_gemm.convert.mlps import activation_of_module
from torch_gemm.convert.program import Activate, OwnCode, Result, Skipped
from torch_gemm.convert.source import attribute_of_self, body_of, definition_of
from torch_gemm.convert.tracing import traced_method


def fuse_in_own_code(owner: Any, layers: Collection[Module]) -> set[Module]:
    """Returns the layers that now start an MLP."""
    kind: Any = type(owner)
    if isinstance(owner, FusedMlp) or traced_method(kind) != "forward" or hooks.has_foreign_forward(owner):
        return set()
    pairs: list[tuple[str, str]] = []
    checks: list[Skipped | Activate] = []
    for first, name in _activated_layers(kind.forward):
        layer, module = owner._modules.get(first), owner._modules.get(name)
        if layer in layers and module is not None and (activation := activation_of_module(module)):
            layer.activate_on_request(activation)
            pairs.append((first, name))
            checks += [Activate(first, activation, Result(0), (), None, False), Skipped.of(name, module)]
    if pairs:
        give_program(owner, OwnCode((), None, tuple(checks), {}, tuple(owner._modules), tuple(pairs)), None)
    return {owner._modules[first] for first, _ in pairs}


def _activated_layers(forward: Callable[..., Any]) -> Iterator[tuple[str, str]]:
    """Pairs of children, of which the second takes the first's result. The code uses neither for anything else."""
    nodes = body_of(forward) or []
    names = Counter(node.id for node in nodes if isinstance(node, ast.Name))
    reads = Counter(attribute_of_self(node) for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    del reads[None]
    # Then a stand-in for `self` can only be asked for attributes.
    if names["super"] or names["self"] != reads.total():
        return
    nested = [(node.args[0], node) for node in nodes if isinstance(node, ast.Call) and node.args]
    definition = definition_of(forward)
    blocks = [getattr(node, part, None) for node in (definition, *nodes) for part in ("body", "orelse")]
    statements = (pair for block in blocks if isinstance(block, list) for pair in pairwise(block))
    in_turn = [(one.value, two.value) for one, two in statements if _overwrites(one, two)]
    for inner, outer in (*nested, *in_turn):
        first, second = _child_called(inner), _child_called(outer)
        if first and second and reads[first] == reads[second] == 1:
            yield first, second


def _child_called(node: Any) -> str | None:
    """With one argument."""
    is_plain = isinstance(node, ast.Call) and len(node.args) == 1 and not node.keywords
    return attribute_of_self(node.func) if is_plain and not isinstance(node.args[0], ast.Starred) else None


def _overwrites(one: Any, two: Any) -> bool:
    """`x = ...` and then `x = f(x)`."""
    if not (isinstance(one, ast.Assign) and isinstance(two, ast.Assign) and isinstance(two.value, ast.Call)):
        return False
    variables = [getattr(node, "id", None) for node in (*one.targets, *two.targets, *two.value.args)]
    return len(variables) == 3 and variables[0] is not None and len(set(variables)) == 1
