"""A module's traced code, with each MLP's activation moved into its first layer.

The module's children keep their meaning, so its own code is always right. A program stands in for that code only while
nothing could tell them apart. Pickles hold these classes.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.nn import Dropout, Identity, Module

from torch_gemm.convert.hooks import are_all_watched, has_hooks, is_watched
from torch_gemm.nn.linear import Linear


@dataclass(frozen=True)
class Result:
    """Among a step's arguments: what an earlier step gave. The program's input is number 0."""

    number: int


@dataclass(frozen=True)
class Step:
    """`kind` is "call_module", "call_function" or "call_method", as in `torch.fx`."""

    kind: str
    target: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    # The results that no later step needs.
    frees: tuple[int, ...] = ()

    def run(self, owner: Module, results: list[Any]) -> Any:
        arguments = [_filled(value, results) for value in self.arguments]
        options = self.options and _filled(self.options, results)
        if self.kind == "call_method":
            return getattr(arguments[0], self.target)(*arguments[1:], **options)
        return (_child(owner, self.target) if self.kind == "call_module" else self.target)(*arguments, **options)


@dataclass(frozen=True)
class Activate:
    """Calls an MLP's first layer, for the activated result, and the dropouts after it."""

    first: str
    activation: str
    input: Result
    dropouts: tuple[str, ...]
    second: str | None
    # Whether `first` is a gate joined to its up layer. It then activates by itself, so anything may wrap it.
    joined: bool
    frees: tuple[int, ...] = ()

    def holds(self, owner: Module) -> bool:
        first = _child(owner, self.first)
        return type(first) is Linear and first.activation == self.activation and not is_watched(first)

    def is_whole(self, owner: Module) -> bool:
        """Whether it hands on 8 bits, if its precision does."""
        first, dropouts = _child(owner, self.first), [_child(owner, name) for name in self.dropouts]
        return type(first) is Linear and (first.fed is None or self._can_feed(owner, first, dropouts))

    def run(self, owner: Module, results: list[Any]) -> Any:
        first, x = _child(owner, self.first), results[self.input.number]
        dropouts = [_child(owner, name) for name in self.dropouts]
        if type(first) is not Linear:
            y = first(x)
        elif self._can_feed(owner, first, dropouts):
            return first(x, activate=True, feed=True)
        else:
            y = first(x) if self.joined else first(x, activate=True)
        for dropout in dropouts:
            y = dropout(y)
        return y

    def _can_feed(self, owner: Module, first: Linear, dropouts: list[Any]) -> bool:
        """Only the second layer itself knows what to do with 8 bits."""
        second = first.fed
        if second is None or self.second is None or _child(owner, self.second) is not second:
            return False
        return all(map(_does_nothing, dropouts)) and not any(map(has_hooks, [first, second, *dropouts]))


@dataclass(frozen=True)
class Skipped:
    """A module whose work the program does without calling it, as it was when it was traced."""

    path: str
    kind: type[Module]
    settings: dict[str, Any]
    # Its hooks may place tensors for code that is inlined, so none can be left out.
    inlined: bool = False

    @classmethod
    def of(cls, path: str, module: Module) -> "Skipped":
        return cls(path, type(module), {name: value for name, value in vars(module).items() if name == "approximate"})

    def holds(self, owner: Module) -> bool:
        module = _child(owner, self.path)
        hooked = has_hooks if self.inlined else is_watched
        return isinstance(module, self.kind) and not hooked(module) and _has_settings(module, self.settings)


@dataclass(frozen=True)
class Program:
    steps: tuple[Step | Activate, ...]
    result: Any
    checks: tuple[Skipped | Activate, ...]
    # The owner's attributes that its code reads, and its children's names, by which a Sequential's goes.
    settings: dict[str, Any]
    # None if the owner's own code cannot run, as in a pickle of release 0.1.0.
    children: tuple[str, ...] | None

    def is_valid(self, owner: Module) -> bool:
        if self.children is None:
            return True
        if tuple(owner._modules) != self.children or are_all_watched() or not _has_settings(owner, self.settings):
            return False
        for check in self.checks:  # noqa: SIM110  (a generator would cost each call a microsecond)
            if not check.holds(owner):
                return False
        return True

    def run(self, owner: Module, x: Any) -> Any:
        results = [x]
        for step in self.steps:
            results.append(step.run(owner, results))
            for number in step.frees:
                results[number] = None
        return _filled(self.result, results)


@dataclass(frozen=True)
class OwnCode(Program):
    """It has no steps. The owner's own code runs, on a stand-in for `self` whose first layers activate."""

    # Each first layer's name, and its activation's.
    pairs: tuple[tuple[str, str], ...] = ()


class StandIn:
    def __init__(self, owner: Module, program: OwnCode) -> None:
        self._owner, self._pairs = owner, program.pairs

    def __getattr__(self, name: str) -> Any:
        for first, activation in self._pairs:
            if name == first:
                return partial(getattr(self._owner, name), activate=True)
            if name == activation:
                return _unchanged
        return getattr(self._owner, name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """transformers' wrappers look it up on the class."""
        return self._owner.forward(*arguments, **options)


def _unchanged(value: Any) -> Any:
    return value


def _child(owner: Module, path: str) -> Any:
    if path in owner._modules:
        return owner._modules[path]
    for name in path.split("."):
        if name not in owner._modules:
            return None
        owner = owner._modules[name]  # type: ignore[assignment]
    return owner


def _has_settings(module: Module, settings: dict[str, Any]) -> bool:
    return not settings or all(
        type(now := getattr(module, name)) is type(then) and now == then for name, then in settings.items()
    )


def _does_nothing(dropout: Any) -> bool:
    return type(dropout) is Identity or (type(dropout) is Dropout and not (dropout.training and dropout.p))


def _filled(value: Any, results: list[Any]) -> Any:
    if isinstance(value, Result):
        return results[value.number]
    if type(value) in (tuple, list):
        return type(value)([_filled(each, results) for each in value])
    if type(value) is dict:
        return {name: _filled(each, results) for name, each in value.items()}
    if type(value) is slice:
        return slice(*_filled((value.start, value.stop, value.step), results))
    return value
