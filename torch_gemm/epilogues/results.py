"""Several results, and reductions along a row: from what a function returns to sinks, and back from the op."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_gemm.epilogues.statements import UnsupportedError, unsupported

MAX_RESULTS = 4

REDUCTIONS = ("sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp")
_WITH_INDICES = {"max": torch.return_types.max, "min": torch.return_types.min}


class Result:
    """One tensor of a sink, which takes the value of a statement. A function can only return it."""

    def __init__(self, sink: str, statement: int, is_index: bool = False, keepdim: bool = True) -> None:
        self.sink, self.statement, self.is_index, self.keepdim = sink, statement, is_index, keepdim

    @staticmethod
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError("tgemm: the epilogue uses a reduction's result, expected it only to return that")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        cls.refuse()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()


for _name in ("add", "sub", "mul", "truediv", "pow", "floordiv", "mod"):
    setattr(Result, f"__{_name}__", Result.refuse)
    setattr(Result, f"__r{_name}__", Result.refuse)
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "bool", "float", "getitem"):
    setattr(Result, f"__{_name}__", Result.refuse)


class WithIndices(NamedTuple):
    """What `max` and `min` give."""

    values: Result
    indices: Result


def reduction(name: str, statement: int, args: Sequence[Any], kwargs: dict[str, Any]) -> Result | WithIndices:
    """`args` are those behind the value."""
    named = {**dict(zip(("dim", "keepdim"), args, strict=False)), **kwargs}
    dim, keepdim = named.pop("dim", None), bool(named.pop("keepdim", False))
    if named or len(args) > 2 or not isinstance(dim, (int, tuple, list)) or dim not in (-1, (-1,), [-1]):
        raise unsupported(f"calls {name}, a reduction, with other arguments than dim=-1 and keepdim")
    if name in _WITH_INDICES:
        return WithIndices(Result(name, statement, False, keepdim), Result(name, statement, True, keepdim))
    return Result(name, statement, keepdim=keepdim)


class Layout:
    """Where each of a function's results is among the op's tensors."""

    def __init__(self, results: Sequence[Result | WithIndices], is_tuple: bool) -> None:
        if not 0 < len(results) <= MAX_RESULTS:
            raise UnsupportedError(f"tgemm: the epilogue returns {len(results)} results, expected 1 to {MAX_RESULTS}")
        self.results, self.is_tuple = results, is_tuple
        self.first_tensors: dict[str, int] = {}  # by the sink's text, whose stores come first
        each = [result.values if isinstance(result, WithIndices) else result for result in results]
        count = 0
        for result in [x for x in each if x.sink == "store"] + [x for x in each if x.sink != "store"]:
            if _text_of(result) not in self.first_tensors:
                self.first_tensors[_text_of(result)] = count
                count += 2 if result.sink in _WITH_INDICES else 1

    def arranged(self, tensors: Sequence[Tensor]) -> Any:
        arranged = [self._picked(result, tensors) for result in self.results]
        return tuple(arranged) if self.is_tuple else arranged[0]

    def _picked(self, result: Result | WithIndices, tensors: Sequence[Tensor]) -> Any:
        if isinstance(result, WithIndices):
            values, indices = (self._picked(each, tensors) for each in result)
            return _WITH_INDICES[result.values.sink]((values, indices))
        tensor = tensors[self.first_tensors[_text_of(result)] + int(result.is_index)]
        return tensor if result.keepdim else tensor.squeeze(-1)


def _text_of(result: Result) -> str:
    return f"{result.sink} {result.statement}"
