"""One object for each weight format, which knows how to quantise, load, shard and call it.

`base` states that, and `eight_bit` and `low_bit` do it. The latter has its quantiser in `elements`, and reads
checkpoints through `published` and `groups`.
"""

import torch

from torch_gemm.formats import published
from torch_gemm.formats.base import Format, Tensors
from torch_gemm.formats.eight_bit import BlockScaled, ChannelScaled
from torch_gemm.formats.elements import E4M3, E8M0, FP8, INT4, INT8, MXFP4, NVFP4
from torch_gemm.formats.low_bit import LowBit, LowBitWithFp8Inputs

FORMATS = {
    each.precision: each
    for each in (
        Format(None),
        ChannelScaled("fp8", E4M3),
        ChannelScaled("int8", torch.int8),
        BlockScaled("fp8_block", E4M3),
        LowBit("int8_weight", INT8, default_group_size=0),
        LowBit("fp8_weight", FP8, default_group_size=0),
        LowBit("int4_weight", INT4, default_group_size=128),
        LowBit("mxfp4_weight", MXFP4, default_group_size=32, scale_dtype=E8M0),
        LowBit("nvfp4_weight", NVFP4, default_group_size=16, scale_dtype=E4M3),
        LowBitWithFp8Inputs("int4_fp8", INT4, default_group_size=128),
    )
}
PRECISIONS = [precision for precision in FORMATS if precision]


def format_named(precision: str | None) -> Format:
    if precision not in list(FORMATS):
        raise ValueError(f"tgemm: precision is {precision!r}, expected {', '.join(map(repr, FORMATS))}")
    return FORMATS[precision]


def format_implied_by(tensors: Tensors) -> Format:
    """A weight that a publisher left unpacked, in 8 bits, is meant for 8-bit inputs."""
    values, scale = tensors.get("weight"), tensors.get("weight_scale", torch.empty(()))
    if values is None or values.dtype not in (torch.int8, E4M3) or values.dim() != 2:
        return FORMATS[f"{published.element_of(tensors).name}_weight"]
    if published.GROUP_SIZE in tensors:
        return FORMATS["fp8_weight" if values.dtype == E4M3 else "int8_weight"]
    by_channel = scale.dim() != 2 or scale.numel() == 1 or scale.shape == (len(values), 1)
    if values.dtype == E4M3:
        return FORMATS["fp8" if by_channel else "fp8_block"]
    in_groups = not by_channel and len(scale) == len(values)
    return FORMATS["int4_fp8" if in_groups and published.fits_4_bits(values) else "int8"]
