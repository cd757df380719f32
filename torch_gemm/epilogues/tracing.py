"""A function and its arguments, as the op's `epilogue`, `epilogue_args` and `epilogue_numbers`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, float64
from torch import bool as boolean
from torch._compile import _disable_dynamo
from torch.compiler import is_dynamo_compiling

from torch_gemm.epilogues.results import Layout, Result, WithIndices
from torch_gemm.epilogues.statements import MAX_NUMBERS, Statements, UnsupportedError, unsupported
from torch_gemm.epilogues.values import Value, value_of

EpilogueLike = Callable[..., Any] | str

_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback

_UNREAD_TYPES = (torch.int64, torch.int16)  # by the kernels


class _Trace(NamedTuple):
    """The tensors and numbers that the function read by itself. They follow those of its arguments."""

    text: str
    tensors: list[Tensor]
    numbers: list[float]
    layout: Layout | None


class Epilogue:
    """A function for `epilogue=` that is traced once for each kind of arguments, and not at each call.

    It keeps the numbers and the tensors that the function read then. Pass whatever changes in `epilogue_args`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"tgemm: Epilogue was given a {type(function).__name__}, expected a function")
        self.function = function
        self._traces: dict[tuple[Any, ...], _Trace] = {}

    def __call__(self, y: Any, *args: Any) -> Any:
        return self.function(y, *args)

    def __repr__(self) -> str:
        return f"Epilogue({getattr(self.function, '__name__', self.function)})"


def epilogue_arguments(epilogue: EpilogueLike | None, args: Sequence[Any], operand: torch.dtype) -> dict[str, Any]:
    """`operand` is the type of `a`. Text takes its tensors and its numbers in the order of `args`."""
    arguments, layout = arguments_and_layout(epilogue, args, operand)
    _check_has_one_result(layout)
    return arguments


def _check_has_one_result(layout: Layout | None) -> None:
    if layout is not None:
        raise unsupported("returns a tuple or a reduction, as it may only for torch_gemm.gemm")


def arguments_and_layout(
    epilogue: EpilogueLike | None, args: Sequence[Any], operand: torch.dtype
) -> tuple[dict[str, Any], Layout | None]:
    """A function has a layout if it returns a tuple or a reduction."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"tgemm: epilogue_args is a {type(args).__name__}, expected a tuple of tensors and numbers")
    if epilogue is None:
        if args:
            raise RuntimeError("tgemm: epilogue_args is given, expected an epilogue too")
        return {}, None
    # After a graph break, Dynamo would try to compile each function that tracing calls.
    is_hidden = not is_dynamo_compiling() and _frame_compiler() is not None
    real = float64 if operand is float64 else float32
    return (_hidden_from_dynamo if is_hidden else _arguments)(epilogue, args, real)


def _arguments(epilogue: EpilogueLike, args: Sequence[Any], real: torch.dtype) -> tuple[dict[str, Any], Layout | None]:
    layout = None
    tensors: list[Tensor] = []
    numbers: list[float] = []
    kinds: list[Any] = [real]
    for each in args:
        if isinstance(each, Tensor):
            dtype = each.dtype
            tensors.append(each.to(real) if dtype in _UNREAD_TYPES else each)
            kinds.append((dtype is boolean, each.ndim == 0))
        else:
            numbers.append(each)
            kinds.append(isinstance(each, (int, float, torch.SymInt, torch.SymFloat)))
    if not isinstance(epilogue, str):
        traces = epilogue._traces if isinstance(epilogue, Epilogue) else {}
        if (known := traces.get(tuple(kinds))) is None:
            statements, text, layout = _trace(epilogue, args, real)
            known = _Trace(text, statements.tensors[len(tensors) :], statements.numbers[len(numbers) :], layout)
            if is_dynamo_compiling() or not torch.compiler.is_exporting():  # or its tensors are fake
                traces[tuple(kinds)] = known
        epilogue, own_tensors, own_numbers, layout = known
        numbers += own_numbers
        for tensor in own_tensors:
            tensors.append(tensor.to(real) if tensor.dtype in _UNREAD_TYPES else tensor)
    return {"epilogue": epilogue, "epilogue_args": tensors or None, "epilogue_numbers": numbers or None}, layout


_hidden_from_dynamo = _disable_dynamo(_arguments)


def trace(function: Callable[..., Any], args: Sequence[Any], real: torch.dtype) -> tuple[Statements, str]:
    """Of a function that must have one pointwise result."""
    statements, text, layout = _trace(function, args, real)
    _check_has_one_result(layout)
    return statements, text


def _trace(
    function: Callable[..., Any], args: Sequence[Any], real: torch.dtype
) -> tuple[Statements, str, Layout | None]:
    if not callable(function):
        raise TypeError(f"tgemm: epilogue is a {type(function).__name__}, expected a function")
    if len([each for each in args if not isinstance(each, Tensor)]) > MAX_NUMBERS:
        raise UnsupportedError(f"tgemm: epilogue_args has more than {MAX_NUMBERS} numbers, expected fewer")
    statements = Statements(real)
    y = Value(statements, statements.leaf("y"), real)
    values = [value_of(statements, each, shares=False) for each in args]
    # A tensor of the closure must not pass for an argument that happens to be the same this time.
    given, statements.tensors = statements.tensors, [None] * len(statements.tensors)
    result = function(y, *values)
    statements.tensors = given + statements.tensors[len(given) :]
    if isinstance(result, Value):
        return statements, statements.text(result.index), None
    is_tuple = isinstance(result, tuple) and not isinstance(result, WithIndices)
    layout = Layout([_as_result(each) for each in (result if is_tuple else [result])], is_tuple)
    return statements, statements.text_with_sinks(list(layout.first_tensors)), layout


def _as_result(returned: Any) -> Result | WithIndices:
    if isinstance(returned, Value):
        return Result("store", returned.index)
    if not isinstance(returned, (Result, WithIndices)):
        raise unsupported(f"returns a {type(returned).__name__} that it did not make from its arguments")
    return returned


def halving_of(function: Callable[..., Any]) -> str | None:
    """ "chunks", "alternating" or None, for a function of `y` alone."""
    return trace(function, (), torch.float32)[0].halving
