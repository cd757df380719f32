"""The two products of a layer of experts, as samples. A shape is the experts, their rows, and one weight's N and K."""

from functools import cache, partial

import torch
from torch import Tensor

from benchmarks.harness.cases import Shape
from benchmarks.harness.stacks import BLOCK, route, top_k_of
from benchmarks.harness.work import BF16
from torch_gemm.formats import FORMATS
from torch_gemm.formats.base import ceil_div
from torch_gemm.formats.stacks import quantized_stack
from torch_gemm.nn.functional import operands
from torch_gemm.ops.calls import Arguments

_empty = partial(torch.empty, device="meta")


@cache
def _weight(precision: str | None, experts: int, n: int, k: int) -> Arguments:
    format = FORMATS[precision]
    stack = quantized_stack(format, _empty(experts, n, k, dtype=BF16), format.checked_group_size(None))
    return operands(format, format.laid_out(stack, gated=False))


def _arguments(is_first: bool, precision: str | None, shape: Shape) -> Arguments:
    """On meta tensors, as the layer passes them. The first product gathers its rows."""
    (experts, rows, n, k), format = shape, FORMATS[precision]
    a = _empty(rows // top_k_of(experts) if is_first else rows, k, dtype=BF16)
    arguments = _weight(precision, experts, n, k) | {"a": a, "offsets": _empty(experts, dtype=torch.int32)}
    if is_first:
        arguments |= {"a_rows": _empty(rows, dtype=torch.int32), "activation": "swiglu"}
    if format.granularity:
        by_block = format.granularity == "block" or not is_first
        arguments["a"] = a.to(format.input_type)
        arguments["scale_a"] = _empty(len(a), ceil_div(k, BLOCK) if by_block else 1)
        arguments["scale_block"] = arguments["scale_block"] or (BLOCK if by_block else 0)
        arguments |= {"block_quantized": is_first, "out_dtype": format.input_type if is_first else BF16}
    return arguments


PRODUCTS = {
    f"{product}_{precision or 'bf16'}": partial(_arguments, product == "gate_up", precision)
    for product in ("gate_up", "down")
    for precision in FORMATS
}


def routing(experts: int, rows: int) -> dict[str, Tensor]:
    """Random `offsets` and `a_rows`, on the GPU."""
    with torch.device("cuda"):
        ids, _ = route(rows // top_k_of(experts), experts)
    ends, tokens, _ = torch.ops.tgemm._order_pairs(ids, experts)
    return {"offsets": ends, "a_rows": tokens}
