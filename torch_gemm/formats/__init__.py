"""One object for each weight format, which knows how to quantise, join, lay out and shard it.

`base` states that, and `eight_bit`, `low_bit` and `twelve_bit` do it. `elements` has the low-bit quantisers.
"""

import torch

from torch_gemm.formats.base import Format
from torch_gemm.formats.eight_bit import BlockScaled, ChannelScaled
from torch_gemm.formats.elements import E4M3, E8M0, FP8, INT4, INT8, MXFP4, NVFP4
from torch_gemm.formats.low_bit import LowBit, LowBitWithFp8Inputs
from torch_gemm.formats.twelve_bit import TwelveBit

FORMATS = {
    each.precision: each
    for each in (
        Format(None),
        ChannelScaled("fp8", E4M3),
        ChannelScaled("int8", torch.int8),
        BlockScaled("fp8_block", E4M3),
        TwelveBit("fp12_weight"),
        LowBit("int8_weight", INT8, default_group_size=0),
        LowBit("fp8_weight", FP8, default_group_size=0),
        LowBit("int4_weight", INT4, default_group_size=128),
        LowBit("mxfp4_weight", MXFP4, default_group_size=32, scale_dtype=E8M0),
        LowBit("nvfp4_weight", NVFP4, default_group_size=16, scale_dtype=E4M3),
        LowBitWithFp8Inputs("int4_fp8", INT4, default_group_size=128),
        LowBitWithFp8Inputs("mxfp4_fp8", MXFP4, default_group_size=32, scale_dtype=E8M0),
    )
}
FLOATS = FORMATS[None]
PRECISIONS = [precision for precision in FORMATS if precision]


def format_named(precision: str | None) -> Format:
    if precision not in list(FORMATS):
        raise ValueError(f"tgemm: precision is {precision!r}, expected {', '.join(map(repr, FORMATS))}")
    return FORMATS[precision]
