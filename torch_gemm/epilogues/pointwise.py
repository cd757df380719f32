"""PyTorch's pointwise operations, by name, as the operations of an epilogue. Each takes PyTorch's own arguments."""

from collections.abc import Callable
from typing import Any

from torch_gemm.epilogues.statements import unsupported

# `op(name, *operands)` writes one statement. An operand is a Value, a tensor or a number.
Op = Callable[..., Any]

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_MOST_FACTORS = 8


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def _times(op: Op, x: Any, factor: Any) -> Any:
    return x if _is_number(factor) and factor == 1 else op("mul", x, factor)


def _div(op: Op, x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None:
        raise unsupported(f"divides with rounding_mode={rounding_mode!r}")
    # As PyTorch does on CUDA.
    return op("mul", x, 1 / other) if _is_number(other) and 2**-100 < abs(other) < 2**100 else op("div", x, other)


def _pow(op: Op, x: Any, exponent: Any) -> Any:
    if not _is_number(exponent):
        return op("pow", x, exponent)
    if exponent in (0.5, -0.5):
        return op("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in range(-_MOST_FACTORS, _MOST_FACTORS + 1) or exponent in (0, 1):
        return op("pow", x, exponent)
    product = x
    for _ in range(abs(int(exponent)) - 1):
        product = op("mul", product, x)
    return op("div", 1, product) if exponent < 0 else product


def _clamp(op: Op, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else op("maximum", x, min)
    return x if max is None else op("minimum", x, max)


def _round(op: Op, x: Any, decimals: int = 0) -> Any:
    return op("div", op("round", op("mul", x, 10.0**decimals)), 10.0**decimals) if decimals else op("round", x)


def _gelu(op: Op, x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise unsupported(f"calls gelu with approximate={approximate!r}")
    return op("gelu" if approximate == "none" else "gelu_tanh", x)


def _elu(op: Op, x: Any, alpha: Any = 1.0, scale: Any = 1, input_scale: Any = 1) -> Any:
    return _times(op, op("where", op("lt", 0, x), x, _times(op, op("expm1", _times(op, x, input_scale)), alpha)), scale)


def _leaky_relu(op: Op, x: Any, negative_slope: Any = 0.01) -> Any:
    return op("where", op("lt", 0, x), x, op("mul", x, negative_slope))


def _rrelu(op: Op, x: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False) -> Any:
    if training:
        raise unsupported("draws random numbers in rrelu")
    return _leaky_relu(op, x, (lower + upper) / 2)


def _prelu(op: Op, x: Any, weight: Any) -> Any:
    if not hasattr(weight, "numel") or weight.numel() != 1:
        raise unsupported("calls prelu with a weight for each channel")
    return _leaky_relu(op, x, weight)


def _softplus(op: Op, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = _times(op, x, beta)
    return op("where", op("lt", threshold, scaled), x, _div(op, op("log1p", op("exp", scaled)), beta))


def _logsigmoid(op: Op, x: Any) -> Any:
    return op("sub", op("minimum", x, 0), op("log1p", op("exp", op("neg", op("abs", x)))))


def _hardsigmoid(op: Op, x: Any) -> Any:
    return _div(op, _clamp(op, op("add", x, 3), 0, 6), 6)


def _primitive(name: str) -> Op:
    return lambda op, x: op(name, x)


_UNARY = [
    "neg",
    "abs",
    "exp",
    "expm1",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "erf",
    "tanh",
    "sigmoid",
    "relu",
    "silu",
]

ARITHMETIC: dict[str, Op] = {name: _primitive(name) for name in _UNARY} | {
    "add": lambda op, x, other, alpha=1: op("add", x, _times(op, other, alpha)),
    "sub": lambda op, x, other, alpha=1: op("sub", x, _times(op, other, alpha)),
    "rsub": lambda op, x, other, alpha=1: op("sub", other, _times(op, x, alpha)),
    "mul": lambda op, x, other: op("mul", x, other),
    "div": _div,
    "fma": lambda op, x, y, z: op("add", op("mul", x, y), z),
    "addcmul": lambda op, x, tensor1, tensor2, value=1: op("add", x, op("mul", _times(op, tensor1, value), tensor2)),
    "reciprocal": lambda op, x: op("div", 1, x),
    "square": lambda op, x: op("mul", x, x),
    "pow": _pow,
    "round": _round,
    "minimum": lambda op, x, other: op("minimum", x, other),
    "maximum": lambda op, x, other: op("maximum", x, other),
    "clamp": _clamp,
    "clamp_min": lambda op, x, min: _clamp(op, x, min),
    "clamp_max": lambda op, x, max: _clamp(op, x, None, max),
    "where": lambda op, condition, input, other: op("where", condition, input, other),
    "masked_fill": lambda op, x, mask, value: op("where", mask, value, x),
    # The activations of torch.nn.functional
    "gelu": _gelu,
    "elu": _elu,
    "selu": lambda op, x: _elu(op, x, _SELU_ALPHA, _SELU_SCALE),
    "celu": lambda op, x, alpha=1.0: _elu(op, x, alpha, 1, 1 / alpha),
    "leaky_relu": _leaky_relu,
    "rrelu": _rrelu,
    "prelu": _prelu,
    "relu6": lambda op, x: _clamp(op, x, 0, 6),
    "hardtanh": lambda op, x, min_val=-1.0, max_val=1.0: _clamp(op, x, min_val, max_val),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda op, x: op("mul", x, _hardsigmoid(op, x)),
    "hardshrink": lambda op, x, lambd=0.5: op("where", op("le", op("abs", x), lambd), 0, x),
    "softshrink": lambda op, x, lambd=0.5: op("sub", x, _clamp(op, x, -lambd, lambd)),
    "tanhshrink": lambda op, x: op("sub", x, op("tanh", x)),
    "softsign": lambda op, x: op("div", x, op("add", op("abs", x), 1)),
    "softplus": _softplus,
    "mish": lambda op, x: op("mul", x, op("tanh", _softplus(op, x))),
    "log_sigmoid": _logsigmoid,
    "threshold": lambda op, x, threshold, value: op("where", op("le", x, threshold), value, x),
}

# Their results are bool, which a kernel holds as 0 or 1.
COMPARISONS: dict[str, Op] = {
    "lt": lambda op, x, other: op("lt", x, other),
    "le": lambda op, x, other: op("le", x, other),
    "gt": lambda op, x, other: op("lt", other, x),
    "ge": lambda op, x, other: op("le", other, x),
    "eq": lambda op, x, other: op("eq", x, other),
    "ne": lambda op, x, other: op("ne", x, other),
    "isnan": lambda op, x: op("ne", x, x),
    "logical_not": lambda op, x: op("eq", x, 0),
    "logical_and": lambda op, x, other: op("mul", op("ne", x, 0), op("ne", other, 0)),
    "logical_or": lambda op, x, other: op("maximum", op("ne", x, 0), op("ne", other, 0)),
    "logical_xor": lambda op, x, other: op("ne", op("ne", x, 0), op("ne", other, 0)),
}

ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "divide": "div",
    "expit": "sigmoid",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "logsigmoid": "log_sigmoid",
    "max": "maximum",
    "min": "minimum",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "special_erf": "erf",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "true_divide": "div",
    "truediv": "div",
}

# These mean a logical operation only on bool.
BITWISE = {
    **{name: f"logical_{name}" for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")},
}
