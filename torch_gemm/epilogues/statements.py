"""An epilogue's text as it is written. docs/epilogues.md defines it. torch.compile traces all of this."""

from typing import Any

import torch
from torch import Tensor

MAX_TENSORS, MAX_NUMBERS, MAX_OPERATIONS = 8, 16, 256


class UnsupportedError(RuntimeError):
    """The function does something that no epilogue can."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"tgemm: the epilogue {what}, expected the pointwise code that docs/epilogues.md lists")


class Statements:
    """`real` is the type that the kernel computes in."""

    def __init__(self, real: torch.dtype) -> None:
        self.real = real
        self.lines: list[str] = []
        self.tensors: list[Any] = []
        self.numbers: list[float] = []
        self.operations = 0
        self.halving: str | None = None

    def leaf(self, line: str) -> int:
        self.lines.append(line)
        return len(self.lines) - 1

    def operation(self, name: str, operands: list[int]) -> int:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise UnsupportedError(f"tgemm: the epilogue has more than {MAX_OPERATIONS} operations, expected fewer")
        return self.leaf(" ".join([name] + [str(operand) for operand in operands]))

    def tensor(self, tensor: Tensor | Any, shares: bool = True) -> int:
        for index, known in enumerate(self.tensors):
            if shares and known is tensor:
                return self.leaf(f"tensor {index}")
        if len(self.tensors) == MAX_TENSORS:
            raise UnsupportedError(f"tgemm: the epilogue has more than {MAX_TENSORS} tensors, expected fewer")
        self.tensors.append(tensor)
        return self.leaf(f"tensor {len(self.tensors) - 1}")

    def number(self, number: float) -> int:
        """The first few reach the kernel as it runs, so that another value needs no other kernel."""
        number = _guarded(float(number))
        if len(self.numbers) == MAX_NUMBERS:
            return self.leaf(f"constant {number}")
        self.numbers.append(number)
        return self.leaf(f"number {len(self.numbers) - 1}")

    def text(self, result: int) -> str:
        """The last statement is the result, so an earlier one is said again."""
        return ";".join(["v1", *self.lines, *([] if result == len(self.lines) - 1 else [self.lines[result]])])

    def text_with_sinks(self, sinks: list[str]) -> str:
        return ";".join(["v2", *self.lines, *sinks])


def _guarded(number: float) -> float:
    """A symbolic float as its value, on which Dynamo then guards: the text may hold it."""
    if torch.compiler.is_compiling() and isinstance(number, (float, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # it imports sympy

        return guard_scalar(number)
    return number
