"""A tail as an epilogue: its program, and its other tensors in the shape of the product."""

import math
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import unset_fake_temporarily

from torch_gemm.compile import routing
from torch_gemm.compile.activations import activations_in
from torch_gemm.compile.nodes import (
    CASTS,
    COPIES,
    VIEWS,
    add_call,
    aten,
    hoist,
    is_contiguous,
    is_tensor,
    likely,
    name_of,
    same,
    value_of,
    widens,
)
from torch_gemm.compile.products import Product
from torch_gemm.compile.tails import Tail, half_taken_by
from torch_gemm.epilogues.statements import Statements, UnsupportedError
from torch_gemm.epilogues.values import Value, call
from torch_gemm.ops.calls import GATED, Arguments

_STORED = {torch.bool, torch.int8, torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Fewer rows would leave most of each matrix's tiles empty.
_ROWS_OF_A_MATRIX = 128


def arguments_with(product: Product, tail: Tail, rounds_each_step: bool) -> Arguments:
    """Those of one call for both. It adds the views that they need to the graph, or raises `UnsupportedError`."""
    writer, end = Writer(product, tail, rounds_each_step), tail.nodes[-1]
    (result,) = writer.write([before_rounding(end)])
    text = writer.statements.text(result.index)
    if "offsets" in product.arguments and (writer.statements.tensors or not _keeps_zero(text, writer.statements)):
        raise UnsupportedError  # rows past the last offset are zeroed, and pass through no epilogue
    named = {f"v1;y;{name} 0": name for name in ("relu", "gelu", "gelu_tanh", "silu")}
    if value_of(end).dtype == writer.result.dtype:  # rounding and relu commute
        named |= {f"v1;y;{rounding} 0;relu 1": "relu" for rounding in ("to_f16", "to_bf16")}
    if text in named and not product.arguments.get("activation"):
        return product.arguments | {"activation": named[text]}
    if text == "v1;y" and writer.result.is_floating_point():
        return product.arguments
    return writer.arguments(text)


def before_rounding(stored: fx.Node) -> Any:
    """The op itself rounds what it stores."""
    return stored.args[0] if name_of(stored) in CASTS else stored


def _keeps_zero(text: str, statements: Statements) -> bool:
    with unset_fake_temporarily():
        zeros = torch.zeros(1, 1, 2, dtype=statements.real, device="cpu")
        return not torch.ops.tgemm.reduce(zeros, epilogue=text, epilogue_numbers=statements.numbers).any()


class Writer:
    """As in Inductor's code, the product is rounded to its type, and operations on 16 bits are not."""

    def __init__(self, product: Product, tail: Tail, rounds_each_step: bool) -> None:
        self.product, self.tail, self.rounds_each_step = product, tail, rounds_each_step
        self.result = value_of(product.node)
        is_double = value_of(product.arguments["a"]).dtype == torch.float64
        self.statements = Statements(torch.float64 if is_double else torch.float32)
        self.activations = {} if rounds_each_step else activations_in(tail)
        self.values: dict[fx.Node, Value] = {}
        self.meets: dict[fx.Node, fx.Node] = {}  # a node of the tail for each other tensor

    def write(self, ends: list[fx.Node], stored: fx.Node | None = None) -> list[Value]:
        """Gives the values of `ends`. What follows `stored` sees it rounded."""
        nodes, real = self.tail.behind, self.statements.real
        if real != torch.float64 and any(is_tensor(node) and value_of(node).itemsize == 8 for node in nodes):
            raise UnsupportedError
        needed = set(ends)
        for node in reversed(nodes):
            if node in needed:
                needed.update([self.activations[node][1]] if node in self.activations else node.all_input_nodes)
        y = Value(self.statements, self.statements.leaf("y"), real)
        sums = [y] if self.tail.products == 1 else [y.half_of_columns(half) for half in ("first", "second")]
        for start, value in zip(self.tail.nodes, sums, strict=False):
            self.values[start] = self._rounded(value, start)
        for node in filter(needed.__contains__, nodes):
            value = self._written(node)
            self.values[node] = self._rounded(value, node) if node is stored else value
        return [self.values[end] for end in ends]

    def hoist_inputs(self, position: fx.Node) -> None:
        """For a call that goes before the end of its tail."""
        frame = self._frame()
        if not hoist([*self.statements.tensors, *(frame.all_input_nodes[1:] if frame else ())], position):
            raise UnsupportedError

    def arguments(self, text: str) -> Arguments:
        """The product's, with this text of the statements. It adds the views that they need to the graph."""
        arguments, frame = dict(self.product.arguments), self._frame()
        if frame is not None:
            sizes: Any = frame.args[1]
            a = arguments["a"]
            arguments["a"] = add_call(frame.graph, aten.reshape.default, a, [*sizes[:-1], value_of(a).size(-1)])
        tensors = [self._in_frame(node, frame) for node in self.statements.tensors]
        numbers = self.statements.numbers
        return arguments | {"epilogue": text, "epilogue_args": tensors or None, "epilogue_numbers": numbers or None}

    def _frame(self) -> fx.Node | None:
        """The tail's view whose shape the product must have, if some tensor changes along only part of its rows."""
        shapes = [value_of(self.meets[node]).shape[:-1] for node in self.meets if self._needs_frame(node)]
        if not shapes:
            return None
        others = self.product.arguments.keys() - {"a", "b", "bias", "alpha", "activation", "out_dtype", "other_weights"}
        has_rows = any(is_tensor(self.product.arguments[name]) for name in others)
        inner = value_of(self.product.arguments["a"]).size(-1)
        if (
            has_rows
            or self.result.dim() != 2
            or not isinstance(inner, int)
            or likely(shapes[0][-1]) < _ROWS_OF_A_MATRIX
        ):
            raise UnsupportedError
        if not all(
            same(value_of(node).shape[:-1], shapes[0]) for tensor, node in self.meets.items() if self._has_rows(tensor)
        ):
            raise UnsupportedError
        return next(
            node for node in self.tail.nodes if node.target in VIEWS and same(value_of(node).shape[:-1], shapes[0])
        )

    def _in_frame(self, node: fx.Node, frame: fx.Node | None) -> fx.Node:
        tensor = value_of(node)
        if frame is not None and self._has_rows(node):
            return node
        if not self._has_rows(node):
            return node if tensor.dim() <= 1 else add_call(node.graph, aten.reshape.default, node, [-1])
        if same(value_of(self.meets[node]).shape[:-1], self.result.shape[:-1]):
            return node
        return add_call(node.graph, aten.reshape.default, node, [-1, tensor.size(-1)])

    def _has_rows(self, node: fx.Node) -> bool:
        return not all(same(size, 1) for size in value_of(node).shape[:-1])

    def _needs_frame(self, node: fx.Node) -> bool:
        tensor, met = value_of(node), value_of(self.meets[node])
        if not self._has_rows(node) or same(met.shape[:-1], self.result.shape[:-1]):
            return False
        flattens = same(math.prod(tensor.shape[:-1]), math.prod(met.shape[:-1])) and is_contiguous(tensor)
        return not (flattens and self.result.dim() == 2 and isinstance(tensor.size(-1), int))

    def _written(self, node: fx.Node) -> Value:
        name, statements = name_of(node), self.statements
        if node in self.activations:
            activation, source = self.activations[node]
            return Value(statements, statements.operation(activation, [self.values[source].index]), statements.real)
        first: Any = node.args[0]
        if half := half_taken_by(node):
            return self._halved(first if name else first.args[0], half)
        if node.target in VIEWS or name in COPIES or not is_tensor(node):
            return self.values[first]
        if name in CASTS:
            return self._rounded(self.values[first], node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: self._operand(operand, node))
        return self._stored(call(name, *args, **kwargs), node)

    def _halved(self, source: fx.Node, half: str) -> Value:
        before, alternates = self.statements.halving, half in ("even", "odd")
        value = self.values[source].half_of_columns(half)
        is_first = same(value_of(source).size(-1), self.result.size(-1)) and before in (None, self.statements.halving)
        copies_weight = alternates and not routing.is_k_major(value_of(self.product.arguments["b"]))
        if (
            not is_first
            or copies_weight
            or self.tail.products > 1
            or self.product.arguments.get("activation") in GATED.values()
        ):
            raise UnsupportedError
        return value

    def _operand(self, operand: fx.Node, user: fx.Node) -> Any:
        return self.values[operand] if operand in self.values else self.other(operand, user)

    def other(self, node: fx.Node, user: fx.Node) -> Any:
        """A value from outside the tail, which meets `user`."""
        if not is_tensor(node):
            raise UnsupportedError
        tensor, name = value_of(node), name_of(node)
        filling = node.args[1] if name == "full" else node.args[0] if name == "scalar_tensor" else None
        if (
            isinstance(filling, (int, float))
            and (tensor.itemsize >= 4 or filling in (0, 1))
            and tensor.is_floating_point()
        ):
            return filling
        source: Any = node.args[0] if name in (*CASTS, "expand") else None
        if (
            source is not None
            and value_of(source).dtype in _STORED
            and (name == "expand" or widens(value_of(source).dtype, tensor.dtype))
        ):
            return self.other(source, user)  # a kernel casts and broadcasts by itself
        is_strided = (
            tensor.dim() > 1 and self._has_rows(node) and likely(tensor.size(-1)) > 1 and likely(tensor.stride(-1)) > 1
        )
        met = self.meets.setdefault(node, user)
        if tensor.dtype not in _STORED or tensor.device != self.result.device or is_strided:
            raise UnsupportedError
        if self._has_rows(node) and not same(value_of(met).shape[:-1], value_of(user).shape[:-1]):
            raise UnsupportedError
        dtype = torch.bool if tensor.dtype == torch.bool else self.statements.real
        return Value(self.statements, self.statements.tensor(node), dtype)

    def _stored(self, value: Value, node: fx.Node) -> Value:
        if self.rounds_each_step:
            return self._rounded(value, node)
        is_single = self.statements.real == torch.float64 and value_of(node).dtype not in (torch.float64, torch.bool)
        return Value(self.statements, value.rounded_to(torch.float32), torch.float64) if is_single else value

    def _rounded(self, value: Value, node: fx.Node) -> Value:
        dtype = value_of(node).dtype
        if dtype == torch.bool:
            return value if value.dtype == torch.bool else call("ne", value, 0)
        index = value.rounded_to(dtype) if dtype.is_floating_point else value.index
        return Value(self.statements, index, self.statements.real)
