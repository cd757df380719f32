"""What a module's own code does with its children, read from the source of its methods."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from torch_gemm.convert.source import attribute_of_self, body_of, names_in
from torch_gemm.nn import adapters

# Methods that run while a model is built, and never for a request.
_SET_UP = re.compile(r"(^|_)(init|initialize|reset|tie|resize|prune)(_|$)")


class Read(NamedTuple):
    """`owner.attribute` in a method. `owner` is "self", the attribute before it, or None for any other value."""

    owner: str | None
    attribute: str
    then: str | None  # the attribute that is read from the result


@cache
def _reads_by_method(kind: type) -> dict[str, list[Read]]:
    """Base classes count up to the last one that has a `forward`. Those beyond hold a framework's services."""
    bases = [base for base in kind.__mro__ if base is not torch.nn.Module]
    count = max((i + 1 for i, base in enumerate(bases) if "forward" in vars(base)), default=0)
    reads: dict[str, list[Read]] = defaultdict(list)
    for base in bases[:count]:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if inspect.isfunction(function) and not _SET_UP.search(name):
                # Its callers spell a private name without the class's.
                reads[re.sub(rf"^_+{base.__name__.lstrip('_')}(?=__)", "", name)] += _reads_in(function)
    return dict(reads)


@cache
def _reads_of(kind: type, in_any_method: bool) -> list[Read]:
    by_method = _reads_by_method(kind)
    # A method whose name has "forward" in it may be chosen by that name, or be stored in an attribute.
    methods = [name for name in by_method if in_any_method or "forward" in name or name == "__call__"]
    for method in methods:
        called = dict.fromkeys(read.attribute for read in by_method[method] if read.attribute in by_method)
        methods += [name for name in called if name not in methods]
    return [read for method in methods for read in by_method[method]]


def _reads_in(method: Callable[..., object]) -> list[Read]:
    nodes = body_of(method)
    if nodes is None:  # then any of its names may be read from any other
        names = names_in(getattr(inspect.unwrap(method), "__code__", method.__code__))
        return [Read(None, name, None) for name in names] + [
            Read(name, "weight", None) for name in names if "weight" in names
        ]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    then = {node.value: node.attr for node in attributes}
    owners = ["self" if attribute_of_self(node) else getattr(node.value, "attr", None) for node in attributes]
    return [Read(owner, node.attr, then.get(node)) for owner, node in zip(owners, attributes, strict=True)]


def ancestors(model: torch.nn.Module, path: str) -> Iterator[tuple[torch.nn.Module, list[str]]]:
    """Each module above `path`, with the names that lead from it to there."""
    names = path.split(".") if path else []
    for depth in range(len(names)):
        yield model.get_submodule(".".join(names[:depth])), names[depth:]


def weight_reader(model: torch.nn.Module, path: str, in_any_method: bool = False) -> str | None:
    """The class of a module above `path` whose `forward` may use that layer's weight without calling the layer."""
    containers = torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict
    above = list(ancestors(model, path))
    for depth, (module, names) in enumerate(above):
        if adapters.calls_its_base(module) and not in_any_method:
            continue
        # `layer.weight` on a variable may be that of any child, or of any element of a container.
        within_reach = all(isinstance(between, containers) for between, _ in above[depth + 1 :])
        kind: type = type(module)
        for read in _reads_of(kind, in_any_method):
            if read.attribute != "weight" or read.then == "device":
                continue
            if read.owner == names[-1] or (read.owner is None and within_reach):
                return type(module).__name__
    return None
