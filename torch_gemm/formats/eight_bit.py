"""8-bit weights that meet 8-bit inputs."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from torch_gemm._dtensors import is_dtensor
from torch_gemm._ops import gemm, gemm_quant, quantize
from torch_gemm.formats.base import (
    Format,
    Quantized,
    Tensors,
    Weight,
    ceil_div,
    check_halves,
    described,
    refuse_casts,
    result_dtype,
)

SCALE_BLOCK = 128

_ELEMENTS_AT_ONCE = 1 << 18


def blocks(size: int) -> int:
    return ceil_div(size, SCALE_BLOCK)


def scale_of_each_row(block_scale: Tensor, rows: int) -> Tensor:
    """`[rows, blocks of K]`, from that shape or from one scale a 128x128 block."""
    return block_scale if len(block_scale) == rows else block_scale.repeat_interleave(SCALE_BLOCK, 0)[:rows]


def quantize_input(x: Tensor, dtype: torch.dtype, granularity: str, channel_scale: Tensor | None = None) -> Quantized:
    stands_for = result_dtype(x)
    if x.dtype == torch.float64:
        x = x.float()
    if channel_scale is not None:
        x = x / channel_scale
    return Quantized(*quantize(x, dtype, granularity), stands_for)


@dataclass(frozen=True)
class ChannelScaled(Format):
    """A scale for each output channel, and one for each row of the input."""

    dtype: torch.dtype

    feeds: ClassVar[bool] = True
    calibrates: ClassVar[bool] = True
    _of_weight: ClassVar[str] = "row"
    _of_input: ClassVar[str] = "row"
    _rows_per_scale: ClassVar[int] = 1

    @property
    def granularity(self) -> str | None:
        return self._of_input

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

    def read(self, tensors: Tensors, group_size: int | None, checkpoint_format: str | None) -> Weight:
        self.checked_group_size(group_size)
        tensors = _without_zero_point(tensors)
        if tensors.keys() != {"weight", "weight_scale"}:
            raise ValueError(
                f"tgemm: beside the bias there are {sorted(tensors)}, expected weight_scale or weight_scale_inv, and "
                f"weight, for precision {self.precision!r}"
            )
        values = tensors["weight"]
        if values.dim() != 2 or values.dtype != self.dtype:
            raise ValueError(
                f"tgemm: weight is {described(values)}, expected a {self.dtype} matrix for {self.precision!r}"
            )
        return Weight(values, tensors["weight_scale"])

    def fit(self, weight: Weight, dtype: torch.dtype, gated: bool) -> Weight:
        assert weight.scale is not None
        rows, columns = weight.values.shape
        return weight._replace(
            scale=self._fit_scale(weight.scale, rows, columns, self._scale_shape(rows, columns, gated))
        )

    def load(self, tensors: Tensors, stored: Weight, dtype: torch.dtype) -> dict[str, Tensor]:
        assert stored.scale is not None
        refuse_casts(tensors, {"weight": stored.values})
        if "input_order" in tensors:
            raise ValueError(f"tgemm: the checkpoint has input_order, expected none for precision {self.precision!r}")
        own = _without_zero_point(tensors)
        if "weight_scale" in own and not is_dtensor(stored.scale):
            rows, columns = stored.values.shape
            own["weight_scale"] = self._fit_scale(own["weight_scale"], rows, columns, stored.scale.shape)
        return own

    def join(self, gate: Tensors, up: Tensors, group_size: int | None) -> dict[str, Tensor]:
        halves = _without_zero_point(gate), _without_zero_point(up)
        check_halves(*halves, {"weight", "weight_scale"}, self.precision)
        rows, columns = gate["weight"].shape
        scale_rows, scale_columns = self._scale_shape(2 * rows, columns, gated=True)
        for half in halves:
            half["weight_scale"] = self._fit_scale(
                half["weight_scale"], rows, columns, (scale_rows // 2, scale_columns)
            )
        return super().join(*halves, group_size)

    def arguments(self, x: Any, weight: Weight) -> dict[str, Any]:
        assert weight.scale is not None
        if not isinstance(x, Quantized):
            x = quantize_input(x, self.dtype, self._of_input, weight.channel_scale)
        scales = {"scale_a": x.scale, "scale_b": weight.scale.t(), "scale_block": self.scale_block(weight)}
        return {"a": x.values, "b": weight.values.t(), "out_dtype": x.dtype, **scales}

    def feed(self, arguments: dict[str, Any], channel_scale: Tensor | None) -> Quantized:
        values = gemm(**{**arguments, "out_scale": channel_scale, "out_dtype": self.dtype})
        # int8 has no NaN, so a row's scale carries it: 1, or NaN where the input's is not finite.
        scale = None if self.dtype.is_floating_point else arguments["scale_a"]
        return Quantized(values, None if scale is None else scale / scale, arguments["out_dtype"])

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
            scale = scale[::SCALE_BLOCK] if scale_of_each_row(scale[::SCALE_BLOCK], rows).equal(scale) else scale
        if scale.shape not in (stored_shape, (stored_shape[0], 1), (1, 1)):
            raise ValueError(
                f"tgemm: the scale of a {rows}x{columns} weight has shape {list(given)} and the layer is "
                f"{self.precision!r}, expected one element, [{rows}] or [{rows}, 1] for 'fp8' and 'int8', or "
                f"[{blocks(rows)}, {blocks(columns)}] for 'fp8_block'. 'fp8_weight' and 'int8_weight' take groups"
            )
        return scale.expand(stored_shape).contiguous()


@dataclass(frozen=True)
class BlockScaled(ChannelScaled):
    """A scale for each 128x128 block of the weight, and one for each 1x128 of the input."""

    calibrates: ClassVar[bool] = False
    _of_weight: ClassVar[str] = "tile"
    _of_input: ClassVar[str] = "block"
    _rows_per_scale: ClassVar[int] = SCALE_BLOCK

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

    def feed(self, arguments: dict[str, Any], channel_scale: Tensor | None) -> Quantized:
        rest = {name: value for name, value in arguments.items() if name != "out_dtype"}
        return Quantized(*gemm_quant(**rest), arguments["out_dtype"])

    def _scale_shape(self, rows: int, columns: int, gated: bool) -> tuple[int, int]:
        # Where the gate ends inside a block, that block's rows have two different scales.
        return rows if gated and rows // 2 % SCALE_BLOCK else blocks(rows), blocks(columns)


def _without_zero_point(tensors: Tensors) -> dict[str, Tensor]:
    rest = dict(tensors)
    if "weight_zero_point" in rest and rest.pop("weight_zero_point").float().any():
        raise ValueError(
            "tgemm: weight_zero_point is not all zeros, expected a symmetrically quantised weight. 'int8_weight' takes "
            "zero points"
        )
    return rest
