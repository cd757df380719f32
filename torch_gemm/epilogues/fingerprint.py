"""All that a function can read, so that its trace is used again only while none of it has changed."""

import sys
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

_PLAIN = {int, float, bool, str, type(None), torch.dtype}
# Their functions depend on their arguments alone, or make a call that the trace notices.
_PURE = {"torch", "math", "operator", "_operator", "builtins"}
# With these, a function reads what its code does not name.
_OPAQUE_NAMES = frozenset({"getattr", "eval", "exec", "vars", "globals", "next", "open", "input", "__import__"})
_OPAQUE_METHODS = ("__getitem__", "__iter__", "__float__", "__index__")
_CALLED = frozenset({"__call__"})
_MOST_ENTRIES = 512


class _OpaqueError(Exception):
    pass


class Fingerprint:
    """`key` is None if the function may read something that this cannot see. Tensors count by position alone."""

    __slots__ = ("_entries", "_names", "_objects", "_seen", "key", "tensors")

    def __init__(self, function: Any) -> None:
        self.tensors: list[Tensor] = []
        self._entries: list[Any] = []
        # It keeps each alive, so that no id is used twice.
        self._seen: dict[int, tuple[int, Any]] = {id(function): (0, function)}
        self._names = [_CALLED]
        self._objects: list[Any] = []
        try:
            self._note_contents(function, type(function))
            if self._objects:
                self._note_attributes()
            self.key: tuple[Any, ...] | None = tuple(self._entries)
        except _OpaqueError:
            self.key = None

    def _note(self, *values: Any) -> None:
        entries = self._entries
        for value in values:
            kind = type(value)
            if kind in _PLAIN:
                entries.append(value if value else repr(value))  # -0.0 equals 0.0
            elif kind is ModuleType and _is_pure(value.__name__):
                entries.append(value)
            elif id(value) in self._seen:
                entries.append(self._seen[id(value)][:1])
            elif len(entries) > _MOST_ENTRIES:
                raise _OpaqueError
            else:
                self._seen[id(value)] = len(entries), value
                self._note_contents(value, kind)

    def _note_contents(self, value: Any, kind: type) -> None:
        entries = self._entries
        if kind is FunctionType and not _is_pure(value.__module__):
            self._note_function(value)
        elif kind in (FunctionType, BuiltinFunctionType, type) and _is_pure(value.__module__):
            entries.append(value)
        elif isinstance(value, Tensor):
            entries.append((value.dtype, value.dim()))
            self.tensors.append(value)
        elif kind in (tuple, list, dict):
            entries.append((kind, len(value)))
            if len(value) > _MOST_ENTRIES:
                raise _OpaqueError
            self._note(*value, *(value.values() if kind is dict else ()))
        elif kind is MethodType:
            self._note(value.__func__, value.__self__)
        elif kind is partial:
            self._note(value.func, value.args, value.keywords)
        elif kind in (property, staticmethod, classmethod):
            self._note(value.fget if kind is property else value.__func__)
        elif hasattr(value, "__dict__") and _has_plain_attributes(kind):
            entries.append(kind)
            self._objects.append(value)
            if isinstance(value, torch.nn.Module) and isinstance(forward := type(value).forward, FunctionType):
                self._note_function(forward)
        else:
            raise _OpaqueError

    def _note_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._entries.append(code)
        names = _transparent_names(code)
        self._names.append(names)
        values = []
        for name in names:  # comprehensions would cost a warm call a microsecond
            if name in scope:
                values.append(scope[name])
            elif name in sys.modules:  # the function may import it
                values.append(sys.modules[name])
        try:
            for cell in function.__closure__ or ():
                values.append(cell.cell_contents)
        except ValueError:  # a variable that has no value yet
            raise _OpaqueError from None
        if function.__defaults__ or function.__kwdefaults__:
            values += function.__defaults__, function.__kwdefaults__
        self._note(*values)

    def _note_attributes(self) -> None:
        """Any function may be handed any object, and an attribute may be a function that names more."""
        looked_up: dict[int, int] = {}  # how many of the sets of names
        while behind := [each for each in self._objects if looked_up.get(id(each)) != len(self._names)]:
            for owner in behind:
                done = looked_up.get(id(owner), 0)
                new = frozenset().union(*self._names[done:]).difference(*self._names[:done])
                looked_up[id(owner)] = len(self._names)
                for scope in _scopes_of(owner):
                    for name in sorted(filter(scope.__contains__, new)):
                        self._entries.append(name)
                        self._note(scope[name])


def names_in(code: CodeType) -> frozenset[str]:
    """Of the globals and attributes that it uses."""
    return frozenset(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@lru_cache(maxsize=1024)
def _is_pure(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _PURE


@lru_cache(maxsize=1024)
def _transparent_names(code: CodeType) -> frozenset[str]:
    names = names_in(code)
    if names & _OPAQUE_NAMES:
        raise _OpaqueError
    return names


@lru_cache(maxsize=1024)
def _has_plain_attributes(kind: type) -> bool:
    own_lookup = getattr(kind, "__getattr__", torch.nn.Module.__getattr__) is not torch.nn.Module.__getattr__
    own_lookup |= isinstance(kind.__getattribute__, FunctionType)
    compiled_call = (
        not issubclass(kind, type) and "__call__" in dir(kind) and not isinstance(kind.__call__, FunctionType)
    )
    return not (own_lookup or compiled_call or any(name in dir(kind) for name in _OPAQUE_METHODS))


def _scopes_of(value: Any) -> list[Any]:
    own = vars(value)
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    members = (
        [own[name] for name in ("_parameters", "_buffers", "_modules")] if isinstance(value, torch.nn.Module) else []
    )
    return [own, *members, *(vars(kind) for kind in classes if not _is_pure(kind.__module__))]
