"""The types of a low-bit weight's elements, and our quantiser for them, which needs no data.

For each group it tries a few scales, already rounded to the type that stores them, and keeps the one with the least
squared error. A narrower range than the group's own clips a few values, and rounds all the others more finely.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_gemm.formats.base import Weight, ceil_div
from torch_gemm.ops.packing import unpack_int4

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu

_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# A chunk of rows is a small share of the layer, but large enough to be worth its kernels' launches.
_FEWEST_ELEMENTS_AT_ONCE, _MOST_CHUNKS = 1 << 18, 16


@dataclass(frozen=True)
class Element:
    """An 8-bit integer or float, a byte each, with one scale to try."""

    name: str
    dtype: torch.dtype
    largest: float
    b_format: str | None = None

    @property
    def per_byte(self) -> int:
        return 2 if self.b_format else 1

    def quantize(self, weight: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        rows, columns = weight.shape
        whole = self._allocate(weight, group_size, scale_dtype)
        if weight.is_meta or not weight.numel():
            return whole.map(torch.zeros_like)
        step = max(ceil_div(_FEWEST_ELEMENTS_AT_ONCE, columns), ceil_div(rows, _MOST_CHUNKS))
        for first in range(0, rows, step):
            chunk = self._quantize_rows(weight.detach()[first : first + step].float(), group_size, scale_dtype)
            for target, source in zip(whole.by_name().values(), chunk.by_name().values(), strict=True):
                target[first : first + step] = source
        return whole

    def decode(self, values: Tensor) -> Tensor:
        """As a new float32 `[N, K]`."""
        return values.float()

    def _allocate(self, weight: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        rows, columns = weight.shape
        values = weight.new_empty(rows, columns // self.per_byte, dtype=self.dtype)
        scale = weight.new_empty(rows, ceil_div(columns, group_size) if group_size else 1, dtype=scale_dtype)
        return Weight(values, scale, group_size=group_size)

    def _quantize_rows(self, rows: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        columns = rows.size(1)
        size = min(group_size or columns, columns)
        groups = torch.nn.functional.pad(rows, (0, -columns % size)).unflatten(1, (-1, size))
        scales = (scale.to(scale_dtype).float() for scale in self._scales_to_try(groups))
        best = next(scales)
        least = self._error(groups, best)
        for scale in scales:
            error = self._error(groups, scale)
            best, least = scale.where(error < least, best), error.minimum(least)
        # A scale that is not finite keeps a NaN or infinity visible.
        levels = self._round(groups / best.where(best != 0, 1)).nan_to_num_(0).flatten(1)[:, :columns]
        return Weight(self._encode(levels), best.squeeze(2).to(scale_dtype))

    def _error(self, groups: Tensor, scale: Tensor) -> Tensor:
        levels = self._round(groups / scale.where(scale != 0, 1))
        return levels.mul_(scale).sub_(groups).square_().sum(2, keepdim=True)

    def _scales_to_try(self, groups: Tensor) -> Iterator[Tensor]:
        yield groups.abs().amax(2, keepdim=True) / self.largest

    def _round(self, x: Tensor) -> Tensor:
        """To the nearest value of the type. It may overwrite `x`."""
        x.clamp_(-self.largest, self.largest)
        return x.to(self.dtype).float() if self.dtype.is_floating_point else x.round_()

    def _encode(self, levels: Tensor) -> Tensor:
        return levels.to(self.dtype)


class _Int4(Element):
    """Two's complement. A scale's sign turns the side with the extra level, -8, towards the group's extreme."""

    def decode(self, values: Tensor) -> Tensor:
        return unpack_int4(values, "int4").float()

    def _scales_to_try(self, groups: Tensor) -> Iterator[Tensor]:
        lowest, highest = groups.aminmax(dim=2, keepdim=True)
        extreme = lowest.where(-lowest > highest, highest)
        yield extreme.abs() / 7.5  # plain rounding's, so that no group fares worse than there
        for quarters in range(28, 42):
            yield extreme / (-quarters / 4)

    def _round(self, x: Tensor) -> Tensor:
        return x.round_().clamp_(-8, 7)

    def _encode(self, levels: Tensor) -> Tensor:
        return pack_nibbles(levels.to(torch.int8).view(torch.uint8) & 15)


class _E2m1(Element):
    def decode(self, values: Tensor) -> Tensor:
        table = torch.tensor([*_E2M1_MAGNITUDES, *(-x for x in _E2M1_MAGNITUDES)], device=values.device)
        return table[unpack_int4(values, "uint4").int()]

    def _round(self, x: Tensor) -> Tensor:
        magnitude = x.clamp_(-self.largest, self.largest).abs()
        spacing = magnitude.div_(2).floor_().clamp_(0.5, 2)  # 0.5 below 2, 1 below 4, and then 2
        return x.div_(spacing).round_().mul_(spacing)

    def _encode(self, levels: Tensor) -> Tensor:
        codes = torch.bucketize(levels.abs().contiguous(), levels.new_tensor(_E2M1_MAGNITUDES), out_int32=True)
        return pack_nibbles((codes + 8 * (levels < 0)).to(torch.uint8))


class _Mxfp4(_E2m1):
    def _scales_to_try(self, groups: Tensor) -> Iterator[Tensor]:
        """The least power of two that clips nothing, and the one below."""
        exponent = (groups.abs().amax(2, keepdim=True) / self.largest).log2().ceil().clamp(min=-125)
        yield exponent.exp2()
        yield (exponent - 1).exp2()


class _Nvfp4(_E2m1):
    """Each row has a float32 scale of its own, which brings its groups' scales into e4m3's range."""

    # What a group's largest magnitude may come to. At 4, the coarse step from 4 to 6 goes unused.
    _TOPS = (6, 6.5, 7, 5.5, 5, 4.5, 4)
    # At a top of 6. At 4 it becomes 384, which e4m3 still holds.
    _LARGEST_SCALE = 256

    def _allocate(self, weight: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        scale_2 = weight.new_empty(len(weight), 1, dtype=torch.float32)
        return super()._allocate(weight, group_size, scale_dtype)._replace(scale_2=scale_2)

    def _quantize_rows(self, rows: Tensor, group_size: int, scale_dtype: torch.dtype) -> Weight:
        scale_2 = rows.abs().amax(1, keepdim=True) / (self.largest * self._LARGEST_SCALE)
        scale_2 = scale_2.where(scale_2 != 0, 1)
        return super()._quantize_rows(rows / scale_2, group_size, scale_dtype)._replace(scale_2=scale_2)

    def _scales_to_try(self, groups: Tensor) -> Iterator[Tensor]:
        largest = groups.abs().amax(2, keepdim=True)
        return (largest / top for top in self._TOPS)


def pack_nibbles(codes: Tensor) -> Tensor:
    """uint8 `[N, K]` from 0 to 15, as `[N, K/2]`. Unlike `pack_int4` it checks nothing, and so waits for nothing."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


INT8 = Element("int8", torch.int8, 127)
FP8 = Element("fp8", E4M3, 448)
INT4 = _Int4("int4", torch.uint8, 7, "int4")
MXFP4 = _Mxfp4("mxfp4", torch.uint8, 6, "fp4")
NVFP4 = _Nvfp4("nvfp4", torch.uint8, 6, "fp4")
