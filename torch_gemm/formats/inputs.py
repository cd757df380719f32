"""The rows that a quantised weight meets: their order and type, and whether quantising them pays."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from torch_gemm.formats.base import Format, Weight

FEW_ROWS = 32


def rows_for(x: Tensor, format: Format, weight: Weight, dtype: torch.dtype) -> Tensor:
    """The input as a quantised weight meets it, before any quantising."""
    if (given := x.dtype).itemsize == 1 or not given.is_floating_point:
        raise RuntimeError(f"tgemm: the input is {given}, expected floats of 16 bits or more")
    format.check_inputs(x, weight)
    if weight.input_order is not None:
        x = x.index_select(-1, weight.input_order)
    if given.itemsize > 2 or given != dtype:
        x = x.to(format.rows_dtype(given if format.granularity else dtype))
    return x if weight.channel_scale is None else x / weight.channel_scale


def are_few_in_16_bits(rows: Tensor) -> bool:
    """A launch to quantise them would take longer than their product gains. A symbolic number of rows gets no guard."""
    are_few: Any = rows.itemsize == 2 and rows.ndim > 0 and rows.numel() <= FEW_ROWS * rows.shape[-1]
    if type(are_few) is bool and not is_compiling():
        return are_few and _cached_has_bfloat16(rows.get_device())
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports sympy

    return statically_known_true(are_few) and _has_bfloat16(rows.get_device())


def _has_bfloat16(device: int) -> bool:
    return device < 0 or torch.cuda.get_device_capability(device) >= (8, 0)


_cached_has_bfloat16 = cache(_has_bfloat16)
