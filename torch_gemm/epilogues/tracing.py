"""A function and its arguments, as the op's `epilogue`, `epilogue_args` and `epilogue_numbers`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.overrides import TorchFunctionMode

from torch_gemm.epilogues.fingerprint import Fingerprint
from torch_gemm.epilogues.statements import MAX_NUMBERS, Statements, UnsupportedError, unsupported
from torch_gemm.epilogues.values import Value, value_of

Epilogue = Callable[..., Any] | str

_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback

_MOST_REMEMBERED = 1024
_UNREAD_TYPES = (torch.int64, torch.int16)  # by the kernels


class _Trace(NamedTuple):
    """The arguments' tensors and numbers come first. These follow them."""

    text: str
    closure_tensors: list[int]
    own_numbers: list[float]
    casts: bool


_traces: dict[tuple[Any, ...], _Trace] = {}


def epilogue_arguments(epilogue: Epilogue | None, args: Sequence[Any], operand: torch.dtype) -> dict[str, Any]:
    """`operand` is the type of `a`. Text takes its tensors and its numbers in the order of `args`."""
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"tgemm: epilogue_args is a {type(args).__name__}, expected a tuple of tensors and numbers")
    if epilogue is None:
        if args:
            raise RuntimeError("tgemm: epilogue_args is given, expected an epilogue too")
        return {}
    real = torch.float64 if operand == torch.float64 else torch.float32
    if isinstance(epilogue, str):
        tensors = [each for each in args if isinstance(each, Tensor)]
        return _as_arguments(epilogue, tensors, [each for each in args if not isinstance(each, Tensor)])
    if torch.compiler.is_compiling():  # which has its own guards
        statements, text = trace(epilogue, args, real)
        return _as_arguments(text, statements.tensors, statements.numbers)
    # After a graph break, Dynamo would try to compile each function that the look-up calls.
    return (_traced_once if _frame_compiler() is None else _hidden_from_dynamo)(epilogue, args, real)


def _traced_once(epilogue: Callable[..., Any], args: Sequence[Any], real: torch.dtype) -> dict[str, Any]:
    tensors: list[Tensor] = []
    numbers: list[float] = []
    described: list[Any] = [real]
    for each in args:
        if isinstance(each, Tensor):
            tensors.append(each)
            described.append((each.dtype, each.dim() == 0))
        else:
            numbers.append(each)
            described.append(type(each))
    reads, kinds = Fingerprint(epilogue), tuple(described)
    if known := _traces.get((reads.key, kinds)):
        text, closure_tensors, own_numbers, casts = known
        for index in closure_tensors:
            tensors.append(reads.tensors[index])
        return _as_arguments(text, tensors, numbers + own_numbers, casts)
    with _Watch() as watch:
        statements, text = trace(epilogue, args, real)
    reads = Fingerprint(epilogue)  # again, as a function may count its calls
    positions = {id(tensor): index for index, tensor in enumerate(reads.tensors)}
    of_closure = statements.tensors[len(tensors) :]
    if reads.key is not None and not watch.computed and all(id(tensor) in positions for tensor in of_closure):
        if len(_traces) >= _MOST_REMEMBERED:
            _traces.clear()
        closure_tensors = [positions[id(tensor)] for tensor in of_closure]
        casts = any(tensor.dtype in _UNREAD_TYPES for tensor in (*tensors, *reads.tensors))
        _traces[reads.key, kinds] = _Trace(text, closure_tensors, statements.numbers[len(numbers) :], casts)
    return _as_arguments(text, statements.tensors, statements.numbers)


_hidden_from_dynamo = _disable_dynamo(_traced_once)


def trace(function: Callable[..., Any], args: Sequence[Any], real: torch.dtype) -> tuple[Statements, str]:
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
    if not isinstance(result, Value):
        raise unsupported(f"returns a {type(result).__name__} that it did not make from its arguments")
    statements.tensors = given + statements.tensors[len(given) :]
    return statements, statements.text(result.index)


def halving_of(function: Callable[..., Any]) -> str | None:
    """ "chunks", "alternating" or None, for a function of `y` alone."""
    return trace(function, (), torch.float32)[0].halving


def _as_arguments(text: str, tensors: list[Any], numbers: list[float], casts: bool = True) -> dict[str, Any]:
    if casts:
        tensors = [tensor.float() if tensor.dtype in _UNREAD_TYPES else tensor for tensor in tensors]
    return {"epilogue": text, "epilogue_args": tensors or None, "epilogue_numbers": numbers or None}


class _Watch(TorchFunctionMode):
    """Notes whether the function works something out from real tensors. That would be stale in the next call."""

    computed = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        describes = function == Tensor.dtype.__get__ or function is Tensor.dim  # type: ignore[attr-defined]
        self.computed |= Value not in types and not describes
        return function(*args, **(kwargs or {}))
