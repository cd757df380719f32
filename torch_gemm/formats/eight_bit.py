"""8-bit weights that meet 8-bit inputs."""

import torch
from torch import Tensor

from torch_gemm.formats.base import Format, Weight, ceil_div
from torch_gemm.ops.calls import SCALE_BLOCK, quantize

_ELEMENTS_AT_ONCE = 1 << 18


def blocks(size: int) -> int:
    return ceil_div(size, SCALE_BLOCK)


def scale_of_each_row(block_scale: Tensor, rows: int) -> Tensor:
    """`[rows, blocks of K]`, from that shape or from one scale a 128x128 block."""
    return block_scale if len(block_scale) == rows else block_scale.repeat_interleave(SCALE_BLOCK, 0)[:rows]


class ChannelScaled(Format):
    """A scale for each output channel, and one for each row of the input."""

    feeds = calibrates = True
    granularity = "row"
    _of_weight, _rows_per_scale = "row", 1

    def __init__(self, precision: str, dtype: torch.dtype) -> None:
        super().__init__(precision)
        self.dtype = self.input_type = dtype

    def quantize(self, weight: Tensor, group_size: int | None) -> Weight:
        """Works on a few rows at a time, so that the temporaries stay far smaller than the layer."""
        rows, columns = weight.shape
        values = weight.new_empty(rows, columns, dtype=self.dtype)
        scale = weight.new_empty(self._scale_shape(rows, columns, gated=False), dtype=torch.float32)
        if not weight.is_meta:
            step = SCALE_BLOCK * blocks(_ELEMENTS_AT_ONCE // max(columns, 1) + 1)
            chunks = weight.detach().split(step), values.split(step), scale.split(step // self._rows_per_scale)
            for source, chunk_values, chunk_scale in zip(*chunks, strict=True):
                chunk_values[:], chunk_scale[:] = quantize(source.float(), self.dtype, self._of_weight)
        return Weight(values, scale)

    def dequantize(self, weight: Weight) -> Tensor:
        assert weight.scale is not None
        values, scale = super().dequantize(weight), scale_of_each_row(weight.scale, len(weight.values))
        values *= scale.repeat_interleave(self.scale_block(weight) or 1, 1)[:, : values.size(1)]
        return values if weight.channel_scale is None else values.div_(weight.channel_scale)

    def fit(self, weight: Weight, dtype: torch.dtype, gated: bool) -> Weight:
        assert weight.scale is not None
        rows, columns = weight.values.shape
        return weight._replace(
            scale=self._fit_scale(weight.scale, rows, columns, self._scale_shape(rows, columns, gated))
        )

    def join(self, gate: Weight, up: Weight) -> Weight:
        if gate.channel_scale is not None or up.channel_scale is not None:
            raise ValueError("tgemm: the gate or its up layer is calibrated, expected neither")
        halves = []
        for half in (gate, up):
            assert half.scale is not None
            rows, columns = half.values.shape
            scale_rows, scale_columns = self._scale_shape(2 * rows, columns, gated=True)
            halves.append(
                half._replace(scale=self._fit_scale(half.scale, rows, columns, (scale_rows // 2, scale_columns)))
            )
        return super().join(*halves)

    def _scale_shape(self, rows: int, columns: int, gated: bool) -> tuple[int, int]:
        return rows, 1

    def _fit_scale(self, scale: Tensor, rows: int, columns: int, stored_shape: tuple[int, ...]) -> Tensor:
        """`scale` as float32 in `stored_shape`, giving every element of the weight the factor that it had."""
        if not scale.is_floating_point():
            raise ValueError(f"tgemm: the weight's scale is {scale.dtype}, expected a floating-point type")
        given, scale = scale.shape, scale.detach().float()
        if scale.numel() == 1 or given == (rows,):
            scale = scale.reshape(-1, 1)
        elif given == (blocks(rows), blocks(columns)) and stored_shape[0] == rows:
            scale = scale_of_each_row(scale, rows)
        elif given == (rows, blocks(columns)) and stored_shape[0] != rows:
            scale = (
                scale[::SCALE_BLOCK]
                if scale.is_meta or scale_of_each_row(scale[::SCALE_BLOCK], rows).equal(scale)
                else scale
            )
        if scale.shape not in (stored_shape, (stored_shape[0], 1), (1, 1)):
            raise ValueError(
                f"tgemm: the scale of a {rows}x{columns} weight has shape {list(given)} and the layer is "
                f"{self.precision!r}, expected one element, [{rows}] or [{rows}, 1] for 'fp8' and 'int8', or "
                f"[{blocks(rows)}, {blocks(columns)}] for 'fp8_block'. 'fp8_weight' and 'int8_weight' take groups"
            )
        return scale.expand(stored_shape).contiguous()


class BlockScaled(ChannelScaled):
    """A scale for each 128x128 block of the weight, and one for each 1x128 of the input."""

    calibrates = False
    granularity = "block"
    _of_weight, _rows_per_scale = "tile", SCALE_BLOCK

    def for_column_shards(self, weight: Weight, outputs: int, shards: int) -> Weight:
        assert weight.scale is not None
        ends_inside_a_block = outputs % (SCALE_BLOCK * shards)
        return (
            weight._replace(scale=scale_of_each_row(weight.scale, len(weight.values)))
            if ends_inside_a_block
            else weight
        )

    def scale_block(self, weight: Weight) -> int:
        return SCALE_BLOCK

    def _scale_shape(self, rows: int, columns: int, gated: bool) -> tuple[int, int]:
        # Where the gate ends inside a block, that block's rows have two different scales.
        return rows if gated and rows // 2 % SCALE_BLOCK else blocks(rows), blocks(columns)
