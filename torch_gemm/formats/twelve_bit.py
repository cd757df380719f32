"""bfloat16 weights in 12 bits: a sign, 4 bits of exponent and 7 of mantissa, with a power of two for each row."""

import torch
from torch import Tensor

from torch_gemm.formats.base import Weight
from torch_gemm.formats.elements import Element
from torch_gemm.formats.low_bit import LowBit
from torch_gemm.ops.packing import fp12_bytes, pack_fp12, unpack_fp12


class _Fp12(Element):
    def _allocate(self, weight: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        values = weight.new_empty(len(weight), fp12_bytes(weight.size(1)), dtype=self.dtype)
        return Weight(values, weight.new_empty(len(weight), 1, dtype=scale_dtype), group_size=group_size)

    def _quantize_rows(self, rows: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        return Weight(*pack_fp12(rows))


class TwelveBit(LowBit):
    """Rows are padded to whole packs. So the weight's one group has K as its size, and nothing else says what K is."""

    def __init__(self, precision: str) -> None:
        super().__init__(precision, _Fp12("fp12", torch.uint8, 2, "fp12"), 0, torch.bfloat16)

    def obstacle(self, inputs: int) -> str | None:
        return None

    def check_floats(self, weight: Tensor) -> None:
        if weight.numel():
            pack_fp12(torch.stack(weight.detach().aminmax())[None])

    def quantize(self, weight: Tensor, group_size: int | None) -> Weight:
        self.checked_group_size(group_size)
        return self.element.quantize(weight, weight.size(1), torch.bfloat16)

    def dequantize(self, weight: Weight) -> Tensor:
        assert weight.scale is not None
        return unpack_fp12(weight.values.detach())[:, : weight.group_size] * weight.scale.float()

    def inputs_of(self, weight: Weight) -> int:
        return weight.group_size or 0
