"""The expressions that a module's whole `forward` must be, for its MLP to be fused.

    c(b(a(x)))                            a chain of children and activations, as in GPT-2, NeoX and CLIP
    chain(act(gate(x)) * up(x))           as in Llama
    chain(act(g) * u)                     with g, u = gate_up(x).chunk(2, -1), as in Phi-3
    norm(drop(dense(x)) + residual)       the second half of BERT's, which `output(intermediate(x), x)` joins

The method is called once on symbols, sealed off from everything but its module's children and PyTorch's activations.
So it can have no effect, and one that asks for anything else is simply not matched.
"""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from itertools import permutations
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F

Children = Mapping[str, Any]

_ACTIVATIONS = {F.relu: "relu", F.gelu: "gelu", F.silu: "silu", F.sigmoid: "sigmoid", F.tanh: "tanh"}
_ACTIVATIONS |= {torch.relu: "relu", torch.sigmoid: "sigmoid", torch.tanh: "tanh"}
_NAMESPACES = (torch, torch.nn, F)
_X = ("input", 0)


class Step(NamedTuple):
    """A child's name, or an activation's."""

    kind: str  # "child" or "function"
    name: str


class Mlp(NamedTuple):
    """`chain` is applied to x, or to the gated product if there is a `gate`. Without `up`, `gate` has both."""

    chain: tuple[Step, ...]
    activation: Step | None = None
    gate: str | None = None
    up: str | None = None


def mlp_of(kind: type, method: str, children: Children) -> Mlp | None:
    expression, chain = _expression_of(kind, method, children), []
    while expression and expression[0] in ("child", "function") and len(expression) == 3:
        chain.append(Step(*expression[:2]))
        expression = expression[2]
    steps = tuple(reversed(chain))
    if expression == _X:
        return Mlp(steps)
    for factors in permutations(expression[1:]) if expression and expression[0] == "mul" else ():
        match factors:
            case (("child" | "function" as how, name, ("child", gate, ("input", 0))), ("child", up, ("input", 0))) if (
                gate != up
            ):
                return Mlp(steps, Step(how, name), gate, up)
            case (
                ("child" | "function" as how, name, ("half", 0, ("child", gate, ("input", 0)) as both)),
                ("half", 1, same),
            ) if both == same:
                return Mlp(steps, Step(how, name), gate)
    return None


def bert_parts_of(kind: type, method: str, children: Children) -> tuple[str, str, str] | None:
    """The names of the intermediate module, of the output module, and of the latter's layer."""
    match _expression_of(kind, method, children):
        case ("child", output, ("child", intermediate, ("input", 0)), ("input", 0)):
            match _expression_of(type(children[output]), "forward", children[output]._modules, inputs=2):
                case ("child", _, ("add", ("child", _, ("child", dense, ("input", 0))), ("input", 1))):
                    return intermediate, output, dense
    return None


def _expression_of(kind: type, method: str, children: Children, inputs: int = 1) -> Any:
    """As nested tuples. None unless the class itself defines the method, and that does nothing else."""
    function = vars(kind).get(method)
    if type(function) is not FunctionType or function.__closure__:
        return None
    run = _Run()
    names = [name for name, child in children.items() if child is not None and not hasattr(kind, name)]
    own = {name: partial(run.apply, ("child", name)) for name in names}
    scope = _Globals(run, function.__globals__)
    with contextlib.suppress(Exception):
        symbols = [_Symbol(run, ("input", i), ()) for i in range(inputs)]
        result = FunctionType(function.__code__, scope)(_Namespace(run, own.get), *symbols)
        if not run.refused and len(scope) == 1 and set(map(id, run.symbols)) <= _sources_of(result):
            return result.expression
    return None


def _sources_of(symbol: "_Symbol") -> set[int]:
    return {id(symbol)}.union(*map(_sources_of, symbol.operands))


class _Run:
    """One call on symbols. A result that goes nowhere was made for its effect, so each is noted."""

    def __init__(self) -> None:
        self.symbols: list[_Symbol] = []
        self.refused = False

    def apply(self, labels: tuple[Any, ...], *operands: Any) -> "_Symbol":
        if not all(isinstance(each, _Symbol) for each in operands):
            self.refuse()
        self.symbols.append(_Symbol(self, (*labels, *(each.expression for each in operands)), operands))
        return self.symbols[-1]

    def activate(self, name: str, x: Any, approximate: str = "none") -> "_Symbol":
        return self.apply(("function", "gelu_tanh" if (name, approximate) == ("gelu", "tanh") else name), x)

    def refuse(self, *_: Any) -> NoReturn:
        self.refused = True  # the method may catch the error
        raise LookupError

    def stand_in(self, value: Any) -> Any:
        """For a global, or for an attribute of one of PyTorch's modules."""
        if any(value is each for each in _NAMESPACES):
            return _Namespace(self, lambda name: self.stand_in(getattr(value, name)))
        return partial(self.activate, _ACTIVATIONS[value]) if value in _ACTIVATIONS else None


class _Symbol:
    __slots__ = ("expression", "operands", "run")

    def __init__(self, run: _Run, expression: tuple[Any, ...], operands: tuple["_Symbol", ...]) -> None:
        self.run, self.expression, self.operands = run, expression, operands

    def __mul__(self, other: Any) -> "_Symbol":
        return self.run.apply(("mul",), self, other)

    def __add__(self, other: Any) -> "_Symbol":
        return self.run.apply(("add",), self, other)

    def chunk(self, chunks: int, dim: int = 0) -> tuple["_Symbol", ...]:
        if (chunks, dim) != (2, -1):
            self.run.refuse()
        return tuple(self.run.apply(("half", i), self) for i in range(2))

    def __getattr__(self, *_: Any) -> NoReturn:
        self.run.refuse()

    __bool__ = __eq__ = __ne__ = __getattr__


class _Namespace:
    """Stands for `self`, or for one of PyTorch's modules."""

    def __init__(self, run: _Run, look_up: Callable[[str], Any]) -> None:
        object.__setattr__(self, "parts", (run, look_up))

    def __getattribute__(self, name: str) -> Any:
        run, look_up = object.__getattribute__(self, "parts")
        return look_up(name) or run.refuse()

    def __setattr__(self, *_: Any) -> None:
        object.__getattribute__(self, "parts")[0].refuse()


class _Globals(dict[str, Any]):
    """It has no builtins either, so nothing can be imported. A function named by the method could be rebound."""

    def __init__(self, run: _Run, real: Mapping[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.run, self.real = run, real

    def __missing__(self, name: str) -> Any:
        is_namespace = any(self.real.get(name) is each for each in _NAMESPACES)
        return self.run.stand_in(self.real[name]) if is_namespace else self.run.refuse()
