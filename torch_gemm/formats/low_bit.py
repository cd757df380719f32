"""Weights that have fewer bits than their inputs. The kernels read them as they are stored."""

from typing import Any

import torch
from torch import Tensor

from torch_gemm.formats.base import Format, Weight
from torch_gemm.formats.elements import Element
from torch_gemm.ops.calls import SCALE_BLOCK

_16_BITS = torch.bfloat16, torch.float16
_K_TILE = 256
# TMA and cp.async read rows in place only at such a pitch.
_ROW_ALIGNMENT = 16


def is_group_size(size: int) -> bool:
    return size in (16, 32, 64) or (size >= 0 and size % 128 == 0)


class LowBit(Format):
    """With 16-bit inputs. Wider ones are rounded to bfloat16, and give a result of their own type."""

    _sizes = "16, 32, 64, a multiple of 128, or 0 for one scale a channel"

    def __init__(
        self, precision: str, element: Element, default_group_size: int, scale_dtype: torch.dtype | None = None
    ) -> None:
        """A format that prescribes its `scale_dtype` prescribes its groups' size too."""
        super().__init__(precision)
        self.element, self.b_format = element, element.b_format
        self.default_group_size, self.scale_dtype = default_group_size, scale_dtype

    def rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return Format.rows_dtype(self, dtype) if self.granularity else _narrowed(dtype)

    def checked_group_size(self, group_size: int | None) -> int:
        if group_size is None:
            return self.default_group_size
        is_fixed = self.scale_dtype is not None
        if type(group_size) is not int or not (
            group_size == self.default_group_size if is_fixed else self._takes_groups_of(group_size)
        ):
            expected = self.default_group_size if is_fixed else self._sizes
            raise ValueError(f"tgemm: group_size is {group_size!r}, expected {expected} for {self.precision!r}")
        return group_size

    def obstacle(self, inputs: int) -> str | None:
        return "4 bits need an even number of inputs" if inputs % self.element.per_byte else None

    def quantize(self, weight: Tensor, group_size: int | None) -> Weight:
        if obstacle := self.obstacle(weight.size(1)):
            raise ValueError(f"tgemm: the layer has {weight.size(1)} inputs, and {obstacle}")
        size = self.checked_group_size(group_size)
        # Groups' scales are fastest in the inputs' type. A channel's costs nothing in any.
        scale_dtype = self.scale_dtype or (_narrowed(weight.dtype) if size else torch.float32)
        return self.element.quantize(weight, size, scale_dtype)

    def dequantize(self, weight: Weight) -> Tensor:
        assert weight.scale is not None
        values = self.element.decode(weight.values.detach())
        columns = torch.arange(values.size(1), device=values.device)
        group_of_column = columns // (weight.group_size or max(len(columns), 1))
        if weight.zero_point is not None:
            values -= weight.zero_point[:, group_of_column]
        values *= weight.scale.float()[:, group_of_column]
        if weight.scale_2 is not None:
            values *= weight.scale_2
        return values if weight.input_order is None else values[:, weight.input_order.argsort()]

    def inputs_of(self, weight: Weight) -> int:
        return weight.values.shape[-1] * self.element.per_byte

    def fit(self, weight: Weight, dtype: torch.dtype, gated: bool) -> Weight:
        """Groups' scales take a faster type only if that changes none of them."""
        scale = weight.scale
        assert scale is not None
        if self.scale_dtype or scale.is_meta:
            return weight
        if not weight.group_size:
            return weight._replace(scale=scale.float())
        exact = scale.float()
        for faster in (_narrowed(dtype), *_16_BITS):
            if scale.dtype == faster or exact.to(faster).float().equal(exact):
                return weight._replace(scale=exact.to(faster))
        return weight._replace(scale=exact)

    def join(self, gate: Weight, up: Weight) -> Weight:
        assert gate.scale is not None
        assert up.scale is not None
        orders = [None if half.input_order is None else half.input_order.tolist() for half in (gate, up)]
        if gate.group_size != up.group_size or orders[0] != orders[1]:
            raise ValueError(
                f"tgemm: gate and up have groups of {gate.group_size} and {up.group_size}"
                f"{', in two orders of the inputs' * (orders[0] != orders[1])}, expected the same groups"
            )
        if gate.scale.dtype != up.scale.dtype:  # fit() narrows them again
            gate, up = gate._replace(scale=gate.scale.float()), up._replace(scale=up.scale.float())
        if gate.zero_point is not None or up.zero_point is not None:
            gate, up = _with_zero_point(gate), _with_zero_point(up)
        return super().join(gate, up)

    def laid_out(self, weight: Weight, gated: bool) -> Weight:
        values, scale, zero_point = weight[:3]
        assert scale is not None
        rest = super().laid_out(weight._replace(values=values[:0], scale=None, zero_point=None), gated)
        # Some sizes leave a row of scales too odd for cp.async, as gpt-oss's 90 bytes are.
        groups_per_copy = max(_K_TILE // (weight.group_size or _K_TILE), 4 // scale.itemsize, 1)
        is_odd = scale.size(-1) > 1 and scale.size(-1) % min(groups_per_copy, _ROW_ALIGNMENT // scale.itemsize)
        if zero_point is not None:  # with the outputs adjoining, a tile's for one group are a single cache line
            adjoins = values.size(-2) // (2 if gated else 1) % _ROW_ALIGNMENT == 0
            zero_point = zero_point.mT.contiguous().mT if adjoins else zero_point.contiguous()
        scale = _with_aligned_rows(scale) if is_odd else scale.contiguous()
        return rest._replace(values=_with_aligned_rows(values), scale=scale, zero_point=zero_point)

    def scale_block(self, weight: Weight) -> int:
        scale: Any = weight.scale
        return (weight.group_size or 0) if scale.shape[-1] > 1 else 0

    def _takes_groups_of(self, size: int) -> bool:
        return is_group_size(size)


class LowBitWithFp8Inputs(LowBit):
    """Each row of the input is quantised, as for "fp8"."""

    granularity = "row"
    _sizes = f"{SCALE_BLOCK}, or 0 for one scale a channel,"

    def _takes_groups_of(self, size: int) -> bool:
        return size in (0, SCALE_BLOCK)


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _16_BITS else torch.bfloat16


def _with_aligned_rows(values: Tensor) -> Tensor:
    *leading, size = values.shape
    pitch = size + -size % (_ROW_ALIGNMENT // values.itemsize)
    if values.stride()[-2:] == (pitch, 1) or not values.numel():
        return values
    return values.new_zeros(*leading, pitch)[..., :size].copy_(values)


def _with_zero_point(weight: Weight) -> Weight:
    assert weight.scale is not None
    zeros = torch.zeros_like(weight.scale, dtype=torch.int8)
    return weight._replace(zero_point=zeros) if weight.zero_point is None else weight
