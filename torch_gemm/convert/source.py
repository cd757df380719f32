"""A method's source as a syntax tree, and what can be said of one that has none."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any


def names_in(code: Any) -> frozenset[str]:
    return frozenset(code.co_names).union(*(names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


_BRANCHES = (ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.Assert, ast.Match)
_QUESTIONS = ("isinstance", "type", "hasattr", "is_")


@cache
def definition_of(method: Callable[..., Any]) -> ast.FunctionDef | None:
    """None for a lambda, and for code that was typed at a prompt or made by `exec`."""
    try:
        source = inspect.getsource(method)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    name = inspect.unwrap(method).__code__.co_name
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == name), None)


def body_of(method: Callable[..., Any]) -> list[ast.AST] | None:
    """Every node in its statements."""
    definition = definition_of(method)
    return [node for statement in definition.body for node in ast.walk(statement)] if definition else None


def may_branch(method: Callable[..., Any]) -> bool:
    """Without its source: whether it asks anything that a trace would not notice."""
    if (nodes := body_of(method)) is not None:
        return any(isinstance(node, _BRANCHES) or (isinstance(node, ast.comprehension) and node.ifs) for node in nodes)
    function = inspect.unwrap(method)
    names = names_in(function.__code__)
    outside = [function.__globals__[name] for name in names & function.__globals__.keys()]
    outside += [cell.cell_contents for cell in function.__closure__ or ()]
    asks = any(name.startswith(_QUESTIONS) for name in names)
    return asks or not all(isinstance(value, ModuleType) or callable(value) for value in outside)


def attribute_of_self(node: Any) -> str | None:
    is_own = isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "self"
    return node.attr if is_own else None
