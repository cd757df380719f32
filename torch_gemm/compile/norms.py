"""An RMSNorm between products needs no kernel of its own.

The first product also writes its result times the norm's weight, and the sums of its squares. A row's factor commutes
with the products that follow, so they apply it to their sums.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_gemm.compile import routing
from torch_gemm.compile.nodes import (
    CASTS,
    VIEWS,
    add_call,
    adding_before,
    aten,
    is_along_columns,
    is_tensor,
    likely,
    name_of,
    passes_on,
    replace,
    same,
    value_of,
)
from torch_gemm.compile.products import Product, add_product, add_reshape
from torch_gemm.compile.tail_programs import Writer, before_rounding
from torch_gemm.compile.tails import Tail
from torch_gemm.ops.calls import Arguments

# Without the factor, a value of float16 could overflow.
_TYPES = (torch.bfloat16, torch.float32)
# With more, a launch matters less than the second result costs the product.
_MOST_ROWS = 512


class Norm(NamedTuple):
    epsilon: float
    # The norm's weight is `weight + offset`, if it has one.
    weight: fx.Node | None
    offset: float
    readers: list[Product]


def norm_behind(end: fx.Node, product_at: Callable[[fx.Node], Product | None]) -> Norm | None:
    """If products alone read it, and nothing else needs any of its steps."""
    if value_of(end).dtype not in _TYPES or not isinstance(value_of(end).size(-1), int):
        return None
    if likely(value_of(end).numel()) > _MOST_ROWS * value_of(end).size(-1):
        return None
    wide = [end, *(user for user in end.users if name_of(user) in CASTS and passes_on(user))]
    for square in (user for node in wide for user in node.users if _is_square(user, node)):
        mean = _only_user(square, "mean")
        shifted = _only_user(mean, "add")
        factor = _only_user(shifted, "rsqrt")
        normed = _only_user(factor, "mul")
        if (
            normed is None
            or not is_along_columns(mean)
            or not same(value_of(mean).shape[:-1], value_of(end).shape[:-1])
        ):
            continue
        if (
            isinstance(shifted.args[1], (int, float))
            and {*normed.args} - {*wide} == {factor}
            and len({*normed.args}) == 2
        ):
            return _with_readers(normed, end, shifted.args[1], product_at)
    return None


def fold_norm(product: Product, tail: Tail, norm: Norm) -> dict[fx.Node, Arguments]:
    """Gives the arguments that each reader now has. The norm stays in the graph for as long as one lacks them."""
    end, writer = tail.nodes[-1], Writer(product, tail, rounds_each_step=False)
    value: Any = writer.write([before_rounding(end)])[0]
    weighed = value
    if norm.weight is not None:
        weight = writer.other(norm.weight, end)
        weighed = value * (weight + norm.offset if norm.offset else weight)
    sinks = [*dict.fromkeys(f"store {each.index}" for each in (value, weighed)), f"block_sums {(value * value).index}"]
    writer.hoist_inputs(position := end.next)
    with adding_before(position):
        arguments = writer.arguments(writer.statements.text_with_sinks(sinks)) | {"out_dtype": value_of(end).dtype}
        routing.require_quicker(arguments, [product.arguments], [end] * (1 + len(writer.statements.tensors)))
        *stores, squares = add_product(end.graph, arguments)
        result = add_reshape(stores[0], tail.nodes, value_of(end).shape[-1:])
        folded = {
            reader.node: {
                "a": _as_rows_of(reader, stores[-1]),
                "scale_a": _as_rows_of(reader, squares),
                "rms_epsilon": float(norm.epsilon),
            }
            for reader in norm.readers
        }
    replace(end, result)
    return folded


def _as_rows_of(reader: Product, node: fx.Node) -> fx.Node:
    (*rows, _), columns = value_of(reader.arguments["a"]).shape, value_of(node).size(-1)
    if same(value_of(node).shape[:-1], rows):
        return node
    sizes = [size if isinstance(size, int) else -1 for size in rows]  # a second -1 raises
    return add_call(node.graph, aten.reshape.default, node, [*sizes, columns])


def _is_square(node: fx.Node, of: fx.Node) -> bool:
    return (name_of(node), node.args) in (("pow", (of, 2)), ("mul", (of, of)))


def _only_user(node: fx.Node | None, name: str) -> Any:
    users = [] if node is None else list(node.users)
    return users[0] if len(users) == 1 and name_of(users[0]) == name and not users[0].kwargs else None


def _with_readers(
    node: fx.Node, end: fx.Node, epsilon: float, product_at: Callable[[fx.Node], Product | None]
) -> Norm | None:
    weight, offset, source = None, 0, value_of(end)
    while len(node.users) == 1:
        (user,) = node.users
        others: list[Any] = [each for each in user.args if each is not node]
        if weight is None and name_of(user) == "mul" and others and _is_by_column(others[0], source):
            weight = others[0]
        elif name_of(user) not in CASTS or value_of(user).dtype not in (source.dtype, torch.float32):
            break
        node = user
    if weight is not None and name_of(weight) == "add" and not weight.kwargs and not is_tensor(weight.args[1]):
        # Inductor would keep even a sum of 16 bits unrounded.
        weight, offset = weight.args
    views = [user for user in node.users if user.target in VIEWS]
    readers = [(a, product_at(user)) for a in (node, *views) for user in a.users if user not in views]
    is_plain = value_of(node).dtype == source.dtype and same(value_of(node).shape, source.shape)
    if not is_plain or isinstance(offset, fx.Node) or not all(_takes_factor(*pair, source) for pair in readers):
        return None
    return Norm(epsilon, weight, offset, [reader for _, reader in readers if reader])


def _is_by_column(node: Any, source: torch.Tensor) -> bool:
    return is_tensor(node) and same(value_of(node).shape, source.shape[-1:]) and value_of(node).is_floating_point()


def _takes_factor(a: fx.Node, reader: Product | None, source: torch.Tensor) -> bool:
    if reader is None or value_of(a).dim() < 2 or not same(value_of(a).size(-1), source.size(-1)):
        return False
    uses = [name for name, value in reader.arguments.items() if value is a or (isinstance(value, list) and a in value)]
    return uses == ["a"] and not any(reader.arguments.get(name) for name in ("scale_a", "offsets"))
