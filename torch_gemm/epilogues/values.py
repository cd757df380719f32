"""What a caller's function gets in place of tensors. It is plain Python, so torch.compile traces it as it is."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_gemm.epilogues.pointwise import ALIASES, ARITHMETIC, BITWISE, COMPARISONS
from torch_gemm.epilogues.results import REDUCTIONS, Result, reduction
from torch_gemm.epilogues.statements import Statements, unsupported

_ROUNDINGS = {
    torch.float32: "to_f32",
    torch.float16: "to_f16",
    torch.bfloat16: "to_bf16",
    torch.float8_e4m3fn: "to_e4m3",
    torch.float8_e5m2: "to_e5m2",
}
# From which magnitude PyTorch's cast to fp8 overflows, and a factor that gives its result. Whether e4m3 saturates
# depends on the release.
_OVERFLOWS = {torch.float8_e5m2: ("le", 61440, "inf")}
if torch.tensor(480.0, device="cpu").to(torch.float8_e4m3fn).float().isnan():
    _OVERFLOWS[torch.float8_e4m3fn] = ("lt", 464, "nan")
_CASTS = {"double": torch.float64, "float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# Under torch.compile, `tensor * value` arrives as one of these, whose names it cannot read.
_OPERATORS = {
    getattr(operator, name): name.rstrip("_")
    for name in ("add", "sub", "mul", "truediv", "pow", "and_", "or_", "xor", "lt", "le", "gt", "ge", "eq", "ne")
}
_SAME = ("contiguous", "detach", "positive")
_FILLS = {"zeros_like": 0, "ones_like": 1}


class Value:
    """A statement's result. A `weak` one, like a number or a tensor without dimensions, takes its partner's type."""

    def __init__(self, statements: Statements, index: int, dtype: torch.dtype, weak: bool = False) -> None:
        self.statements, self.index, self.dtype, self.weak = statements, index, dtype, weak
        # Writing to an argument, or to a value that shares memory with another, would change more than this value.
        self.writable = True

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _OPERATORS.get(function) or function.__name__
        if name == "where" and function is Tensor.where:
            return call("where", args[1], args[0], *args[2:], **(kwargs or {}))
        return call(name, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("shape", "device", "ndim", "T", "mT", "data"):
            raise unsupported(f"reads {name}")
        if name == "where":
            return lambda condition, other: call("where", condition, self, other)
        return lambda *args, **kwargs: call(name, self, *args, **kwargs)

    def __getitem__(self, key: Any) -> "Value":
        if isinstance(key, tuple) and len(key) == 2 and key[0] is Ellipsis and isinstance(key[1], slice):
            columns = key[1]
            if columns.start in (None, 0, 1) and columns.stop is None and columns.step == 2:
                return self.half_of_columns("odd" if columns.start == 1 else "even")
        raise unsupported("indexes in another way than [..., ::2] and [..., 1::2]")

    def __bool__(self) -> NoReturn:
        raise unsupported("branches on a value. Use torch.where")

    def __float__(self) -> NoReturn:
        raise unsupported("turns a value into a Python number")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise unsupported("assigns to some elements of a value. Use torch.where")

    def half_of_columns(self, which: str) -> "Value":
        self.statements.halving = "chunks" if which in ("first", "second") else "alternating"
        half = Value(self.statements, self.statements.operation(which, [self.index]), self.dtype)
        self.writable = half.writable = False
        return half

    def cast(self, dtype: Any) -> "Value":
        if dtype == self.dtype:
            return self
        if dtype != torch.float64 and dtype not in _ROUNDINGS:
            raise unsupported(f"casts to {dtype}")
        index = self.rounded_to(dtype)
        if dtype in _OVERFLOWS and index != self.index:
            comparison, limit, factor = _OVERFLOWS[dtype]
            write, leaf = self.statements.operation, self.statements.leaf
            overflows = write(comparison, [leaf(f"constant {limit}"), write("abs", [self.index])])
            index = write("where", [overflows, write("mul", [self.index, leaf(f"constant {factor}")]), index])
        return Value(self.statements, index, dtype, self.weak)

    def rounded_to(self, dtype: torch.dtype) -> int:
        """The statement's index. To fp8 it saturates."""
        widens = self.dtype == torch.bool or dtype.itemsize >= self.statements.real.itemsize
        return self.index if widens else self.statements.operation(_ROUNDINGS[dtype], [self.index])


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: call(name, other, self)
    return lambda self, *others: call(name, self, *others)


for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor", "floordiv", "mod", "matmul"):
    setattr(Value, f"__{_name}__", _operator(_name))
    setattr(Value, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(Value, f"__i{_name}__", _operator(f"{_name}_"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "round"):
    setattr(Value, f"__{_name}__", _operator(_name))
for _name, _meaning in (("pos", "positive"), ("invert", "bitwise_not"), ("len", "len"), ("iter", "iter")):
    setattr(Value, f"__{_name}__", _operator(_meaning))


def value_of(statements: Statements, operand: Any, shares: bool = True) -> Value:
    """Tensors arrive in the type that the kernel computes in."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Result):
        operand.refuse()
    if isinstance(operand, Tensor):
        dtype = torch.bool if operand.dtype == torch.bool else statements.real
        value = Value(statements, statements.tensor(operand, shares), dtype, weak=operand.dim() == 0)
    elif isinstance(operand, (int, float, torch.SymInt, torch.SymFloat)):
        value = Value(statements, statements.number(float(operand)), statements.real, weak=True)
    else:
        raise unsupported(f"has a {type(operand).__name__} where a tensor or a number belongs")
    value.writable = False
    return value


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's function or method of this name, where some argument is a `Value`."""
    in_place = bool(kwargs.pop("inplace", False)) or (name.endswith("_") and not name.endswith("__"))
    name = name.strip("_")
    if "input" in kwargs and name != "where":
        args = (kwargs.pop("input"), *args)
    is_pairwise = name in ("max", "min") and any(isinstance(x, (Value, Tensor)) for x in (*args[1:], *kwargs.values()))
    if name in REDUCTIONS and not is_pairwise and isinstance(args[0], Value):
        return reduction(name, args[0].index, args[1:], kwargs)
    name = ALIASES.get(name, name)
    result = _pointwise(name, args, kwargs) if is_pointwise(name) else _structural(name, args, kwargs)
    if not in_place:
        return result
    target = args[0]
    if not isinstance(target, Value) or not target.writable:
        raise unsupported(f"calls {name} in place on an argument or on columns that are halved")
    target.index = result.cast(target.dtype).index
    return target


def is_pointwise(name: str) -> bool:
    return name in ARITHMETIC or name in COMPARISONS or name in BITWISE


def _pointwise(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    given = [*args, *kwargs.values()]
    statements = [each for each in given if isinstance(each, Value)][0].statements  # noqa: RUF015
    if "out" in kwargs:
        raise unsupported(f"calls {name} with out")
    dtype = _promoted(statements, given[1:] if name == "where" else given)
    if name in BITWISE or (name == "add" and dtype == torch.bool):
        if dtype != torch.bool:
            raise unsupported(f"calls {name} on numbers")
        name = BITWISE.get(name, "logical_or")

    def op(opcode: str, *operands: Any) -> Value:
        indices = [value_of(statements, operand).index for operand in operands]
        return Value(statements, statements.operation(opcode, indices), statements.real)

    if name in COMPARISONS:
        if (
            dtype.itemsize < statements.real.itemsize and dtype != torch.bool
        ):  # a number is rounded to its partner's type
            args = tuple(value_of(statements, each).cast(dtype) for each in args)
        return Value(statements, COMPARISONS[name](op, *args, **kwargs).index, torch.bool)
    weak = all(each.weak for each in given if isinstance(each, Value)) and not any(
        isinstance(each, Tensor) for each in given
    )
    result = Value(statements, ARITHMETIC[name](op, *args, **kwargs).index, statements.real, weak)
    if dtype != torch.bool:
        return result.cast(dtype)
    return Value(statements, result.index, dtype) if name in ("mul", "where", "minimum", "maximum") else result


def _promoted(statements: Statements, operands: list[Any]) -> torch.dtype:
    """The result's type, by PyTorch's rules. An operation on 16-bit values rounds to 16 bits."""
    strong, any_float = [], False
    for operand in operands:
        if isinstance(operand, (Value, Tensor)):
            is_float = operand.dtype != torch.bool
            if is_float and not (operand.weak if isinstance(operand, Value) else operand.dim() == 0):
                strong.append(operand.dtype if isinstance(operand, Value) else statements.real)
            any_float = any_float or is_float
        elif isinstance(operand, (int, float)) and not isinstance(operand, bool):
            any_float = True
    if not strong:
        return statements.real if any_float else torch.bool
    if all(dtype == strong[0] for dtype in strong):
        return strong[0]
    return torch.float64 if torch.float64 in strong else torch.float32


def _structural(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    rest: list[Any] = [*args[1:], *kwargs.values()]
    if name in ("to", "type", "type_as") and len(rest) == 1 and isinstance(rest[0], (Value, Tensor, torch.dtype)):
        statements = (args[0] if isinstance(args[0], Value) else rest[-1]).statements
        return value_of(statements, args[0]).cast(rest[0] if isinstance(rest[0], torch.dtype) else rest[0].dtype)
    x = args[0] if args else None
    if not isinstance(x, Value):
        raise unsupported(f"calls {name}")
    if name in _CASTS and not rest:
        return x.cast(_CASTS[name])
    if name in _SAME:
        return x
    if name == "clone":
        return Value(x.statements, x.index, x.dtype, x.weak)
    if (name in _FILLS and not rest) or (name == "full_like" and len(rest) == 1):
        filling = value_of(x.statements, rest[0] if rest else _FILLS[name])
        return Value(x.statements, filling.index, x.statements.real).cast(x.dtype)
    named = {**dict(zip(("chunks", "dim") if name == "chunk" else ("dim",), args[1:], strict=False)), **kwargs}
    if name == "chunk" and named == {"chunks": 2, "dim": -1}:
        return x.half_of_columns("first"), x.half_of_columns("second")
    if name == "glu" and named.get("dim", -1) == -1:
        return call("mul", x.half_of_columns("first"), call("sigmoid", x.half_of_columns("second")))
    raise unsupported("chunks in another way than chunk(2, -1)" if name == "chunk" else f"calls {name}")
