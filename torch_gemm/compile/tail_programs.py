"""A tail as an epilogue: its program, and its other tensors in the shape of the product."""

import math
from typing import Any

import torch
from torch import fx

from torch_gemm._ops import GATED
from torch_gemm.compile import routing
from torch_gemm.compile.activations import activations_in
from torch_gemm.compile.nodes import VIEWS, add_call, aten, is_contiguous, is_tensor, likely, name_of, same, value_of
from torch_gemm.compile.products import Product
from torch_gemm.compile.tails import CASTS, COPIES, Tail, half_taken_by
from torch_gemm.epilogues.pointwise import COMPARISONS
from torch_gemm.epilogues.statements import Statements, UnsupportedError
from torch_gemm.epilogues.values import Value, call

_STORED = {torch.bool, torch.int8, torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64}
# Fewer rows would leave most of each matrix's tiles empty.
_ROWS_OF_A_MATRIX = 128


def fused(product: Product, tail: Tail, rounds_each_step: bool) -> bool:
    """Replaces both by one call, if it can."""
    try:
        writer = _Writer(product, tail, rounds_each_step)
        text = writer.text()
        frame = writer.frame()
    except UnsupportedError:
        return False
    end, statements = tail.nodes[-1], writer.statements
    with end.graph.inserting_before(end):
        arguments = dict(product.arguments)
        if frame is not None:
            sizes: Any = frame.args[1]
            a = arguments["a"]
            arguments["a"] = add_call(end.graph, aten.reshape.default, a, [*sizes[:-1], value_of(a).size(-1)])
        tensors = [writer.in_frame(node, frame) for node in statements.tensors]
    plain = next((name for name in ("relu", "gelu", "gelu_tanh", "silu") if text == f"v1;y;{name} 0"), None)
    if plain and not arguments.get("activation"):
        arguments["activation"] = plain
    elif text != "v1;y" or not value_of(product.node).is_floating_point():
        arguments |= {
            "epilogue": text,
            "epilogue_args": tensors or None,
            "epilogue_numbers": statements.numbers or None,
        }
    product.replace(end, arguments, tail.nodes)
    for node in writer.passed_over:
        if not node.users:
            node.graph.erase_node(node)
    return True


class _Writer:
    """Like Inductor, it rounds where the graph casts, and not after each operation on 16 bits."""

    def __init__(self, product: Product, tail: Tail, rounds_each_step: bool) -> None:
        self.product, self.tail, self.rounds_each_step = product, tail, rounds_each_step
        self.result = value_of(product.node)
        is_double = value_of(product.arguments["a"]).dtype == torch.float64
        self.statements = Statements(torch.float64 if is_double else torch.float32)
        self.activations = {} if rounds_each_step else activations_in(tail)
        self.values = {
            product.node: self._stored(
                Value(self.statements, self.statements.leaf("y"), self.statements.real), product.node
            )
        }
        self.passed_over: dict[fx.Node, None] = {}  # casts and broadcasts of other tensors, which a kernel does itself
        self.meets: dict[fx.Node, fx.Node] = {}  # a node of the tail for each other tensor

    def text(self) -> str:
        end = self.tail.nodes[-1]
        # The op itself rounds to the result's type.
        last: Any = end.args[0] if name_of(end) in CASTS else end
        return self.statements.text(self._value(last).index)

    def frame(self) -> fx.Node | None:
        """The tail's view whose shape the product must have, if some tensor changes along only part of its rows."""
        shapes = [value_of(self.meets[node]).shape[:-1] for node in self.meets if self._needs_frame(node)]
        if not shapes:
            return None
        others = self.product.arguments.keys() - {"a", "b", "bias", "alpha", "activation", "out_dtype"}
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

    def in_frame(self, node: fx.Node, frame: fx.Node | None) -> fx.Node:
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

    def _value(self, node: fx.Node) -> Value:
        if node not in self.values:
            if value_of(node).dtype == torch.float64 and self.statements.real != torch.float64:
                raise UnsupportedError
            self.values[node] = self._written(node)
        return self.values[node]

    def _written(self, node: fx.Node) -> Value:
        name, statements = name_of(node), self.statements
        first: Any = node.args[0]
        if node in self.activations:
            activation, source = self.activations[node]
            return Value(statements, statements.operation(activation, [self._value(source).index]), statements.real)
        if half := half_taken_by(node):
            return self._halved(first if name else first.args[0], half)
        if node.target in VIEWS or name in COPIES:
            return self._value(first)
        if name in CASTS:
            return self._rounded(self._value(first), node)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda operand: self._operand(operand, node))
        return self._stored(call(name, *args, **kwargs), node)

    def _halved(self, source: fx.Node, half: str) -> Value:
        before, alternates = self.statements.halving, half in ("even", "odd")
        value = self._value(source).half_of_columns(half)
        is_first = same(value_of(source).size(-1), self.result.size(-1)) and before in (None, self.statements.halving)
        copies_weight = alternates and not routing.is_k_major(value_of(self.product.arguments["b"]))
        if not is_first or copies_weight or self.product.arguments.get("activation") in GATED.values():
            raise UnsupportedError
        return value

    def _operand(self, operand: fx.Node, user: fx.Node) -> Any:
        if operand not in self.tail.nodes:
            return self._other(operand, user)
        # A step turns the smallest difference into a whole one, so it sees the value as it would have been stored.
        is_step = name_of(user) in COMPARISONS or name_of(user) == "round"
        return self._rounded(self._value(operand), operand) if is_step else self._value(operand)

    def _other(self, node: fx.Node, user: fx.Node) -> Any:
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
            and (name == "expand" or _widens(value_of(source).dtype, tensor.dtype))
        ):
            self.passed_over[node] = None
            return self._other(source, user)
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
        return self._rounded(value, node) if self.rounds_each_step else value

    def _rounded(self, value: Value, node: fx.Node) -> Value:
        dtype = value_of(node).dtype
        if dtype == torch.bool:
            return value if value.dtype == torch.bool else call("ne", value, 0)
        index = value.cast(dtype).index if dtype.is_floating_point else value.index
        return Value(self.statements, index, self.statements.real)


def _widens(source: torch.dtype, target: torch.dtype) -> bool:
    return source.is_floating_point and target.is_floating_point and target.itemsize > source.itemsize
