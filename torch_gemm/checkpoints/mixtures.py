"""Bringing the experts of one layer to one form, as a grouped product needs. Each keeps its values."""

import math
from collections.abc import Sequence

from torch_gemm.checkpoints.groups import regrouped
from torch_gemm.checkpoints.layers import dequantized
from torch_gemm.formats import FLOATS, FORMATS
from torch_gemm.formats.base import Format, Weight
from torch_gemm.formats.low_bit import LowBit, is_group_size
from torch_gemm.ops.packing import unpack_int4

# What holds the values of each precision, beside 16-bit inputs.
_WEIGHT_ONLY = {"int4_fp8": "int4_weight", "mxfp4_fp8": "mxfp4_weight", "int8": "int8_weight"}
_WEIGHT_ONLY |= {"fp8": "fp8_weight"}


def common_format(formats: set[Format]) -> Format:
    if len(formats) == 1:
        return next(iter(formats))
    precisions = {_WEIGHT_ONLY.get(str(format.precision), format.precision) for format in formats}
    if precisions == {"int4_weight", "int8_weight"}:
        return FORMATS["int8_weight"]
    return FORMATS[precisions.pop()] if len(precisions) == 1 else FLOATS


def in_one_form(common: Format, layers: Sequence[tuple[Format, Weight]]) -> list[Weight]:
    """Of layers that have one shape. Integers widen to 8 bits, and groups are cut to the size that divides all."""
    if common is FLOATS:
        return [Weight(dequantized(*layer)) if layer[0].precision else layer[1] for layer in layers]
    if not isinstance(common, LowBit):
        return [weight for _, weight in layers]
    size, weights = math.gcd(*(weight.group_size or 0 for _, weight in layers)), []
    size = size if is_group_size(size) else math.gcd(size, 64)
    for format, weight in layers:
        if format.b_format != common.b_format:
            weight = weight._replace(values=unpack_int4(weight.values, "int4"))
        weight = format.fit(weight, weight.values.dtype, gated=False) if format.feeds else weight
        inputs = common.inputs_of(weight)
        weights.append(regrouped(weight._replace(group_size=weight.group_size or inputs * bool(size)), inputs, size))
    return weights
