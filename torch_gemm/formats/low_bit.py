"""Weights that have fewer bits than their inputs. The kernels read them as they are stored."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_gemm._dtensors import is_dtensor
from torch_gemm.formats import groups, published
from torch_gemm.formats.base import Format, Tensors, Weight, described, result_dtype
from torch_gemm.formats.eight_bit import SCALE_BLOCK, quantize_input
from torch_gemm.formats.elements import E4M3, Element
from torch_gemm.formats.published import GROUP_SIZE

_16_BITS = torch.bfloat16, torch.float16
_K_TILE = 256
# TMA and cp.async read rows in place only at such a pitch.
_ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class LowBit(Format):
    """With 16-bit inputs. Wider ones are rounded to bfloat16, and give a result of their own type."""

    element: Element
    default_group_size: int
    # If the format prescribes it, and then the groups' size too.
    scale_dtype: torch.dtype | None = None

    @property
    def b_format(self) -> str | None:
        return self.element.b_format

    def rows_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return super().rows_dtype(dtype) if self.granularity else _narrowed(dtype)

    def checked_group_size(self, group_size: int | None) -> int:
        if group_size is None:
            return self.default_group_size
        if type(group_size) is not int or not self._takes_groups_of(group_size):
            raise ValueError(f"tgemm: group_size is {group_size!r}, expected {self._sizes()} for {self.precision!r}")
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
        return weight.values.size(-1) * self.element.per_byte

    def read(self, tensors: Tensors, group_size: int | None, checkpoint_format: str | None) -> Weight:
        if group_size is not None and (type(group_size) is not int or group_size < -1):
            raise ValueError(
                f"tgemm: group_size is {group_size!r}, expected a size, or 0 or -1 for one scale a channel"
            )
        return self._read(tensors, group_size and max(group_size, 0), None, checkpoint_format)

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

    def load(self, tensors: Tensors, stored: Weight, dtype: torch.dtype) -> dict[str, Tensor]:
        """The checkpoint's groups, zero points and order of inputs replace the layer's."""
        rest = _without_bias(tensors)
        if not rest:
            return dict(tensors)
        if is_dtensor(stored.values):
            _check_same_form(rest, stored)
            return dict(tensors)
        weight = self.fit(self._read(rest, None, stored.group_size, None), dtype, gated=False)
        if weight.values.shape != stored.values.shape:
            shapes = [f"{len(each.values)}x{self.inputs_of(each)}" for each in (weight, stored)]
            raise ValueError(f"tgemm: the weight is {shapes[0]} in the checkpoint, expected the layer's {shapes[1]}")
        return {name: tensor for name, tensor in tensors.items() if name == "bias"} | _stored_tensors(weight)

    def join(self, gate: Tensors, up: Tensors, group_size: int | None) -> dict[str, Tensor]:
        weights = [self._read(_without_bias(half), None, group_size, None) for half in (gate, up)]
        orders = [None if weight.input_order is None else weight.input_order.tolist() for weight in weights]
        if weights[0].group_size != weights[1].group_size or orders[0] != orders[1]:
            raise ValueError(
                f"tgemm: gate and up have groups of {weights[0].group_size} and {weights[1].group_size}"
                f"{', in two orders of the inputs' * (orders[0] != orders[1])}, expected the same groups"
            )
        if any(weight.zero_point is not None for weight in weights):
            weights = [_with_zero_point(weight) for weight in weights]
        halves = [weight._replace(input_order=None).by_name() for weight in weights]
        if halves[0]["weight_scale"].dtype != halves[1]["weight_scale"].dtype:  # fit() narrows them again
            halves = [half | {"weight_scale": half["weight_scale"].float()} for half in halves]
        for half, given in zip(halves, (gate, up), strict=True):
            half |= {name: tensor for name, tensor in given.items() if name == "bias"}
        return _stored_tensors(weights[0]) | super().join(halves[0], halves[1], group_size)

    def with_aligned_rows(self, values: Tensor) -> Tensor:
        *leading, size = values.shape
        pitch = size + -size % (_ROW_ALIGNMENT // values.itemsize)
        if values.stride()[-2:] == (pitch, 1) or not values.numel():
            return values
        return values.new_zeros(*leading, pitch)[..., :size].copy_(values)

    def with_adjoining_outputs(self, zero_point: Tensor, outputs: int) -> Tensor:
        """A tile's zero points for one group are then a single cache line."""
        if outputs % _ROW_ALIGNMENT or zero_point.mT.is_contiguous():
            return zero_point
        return zero_point.mT.contiguous().mT

    def laid_out_as_experts(self, stack: Weight) -> Weight:
        """Experts' sizes often leave a row of scales too odd for cp.async, as gpt-oss's 90 bytes are.

        No others are padded, as torch.export cannot save a padded tensor from a GPU.
        """
        values, scale, zero_point = self.with_aligned_rows(stack.values), stack.scale, stack.zero_point
        assert scale is not None
        groups_per_copy = max(_K_TILE // (stack.group_size or _K_TILE), 4 // scale.itemsize, 1)
        is_odd = scale.size(2) > 1 and scale.size(2) % min(groups_per_copy, _ROW_ALIGNMENT // scale.itemsize)
        return stack._replace(
            values=values,
            scale=self.with_aligned_rows(scale) if is_odd else scale,
            zero_point=None if zero_point is None else self.with_adjoining_outputs(zero_point, values.size(1)),
        )

    def scale_block(self, weight: Weight) -> int:
        assert weight.scale is not None
        return (weight.group_size or 0) if weight.scale.size(-1) > 1 else 0

    def arguments(self, x: Any, weight: Weight) -> dict[str, Any]:
        assert weight.scale is not None
        if weight.input_order is not None:
            if x.size(-1) != len(weight.input_order):
                raise RuntimeError(f"tgemm: the input has {x.size(-1)} columns, expected {len(weight.input_order)}")
            x = x.index_select(-1, weight.input_order)
        return {
            **self._input_arguments(x),
            "b": weight.values.t(),
            "b_format": self.b_format,
            "scale_b": weight.scale.t(),
            "scale_block": self.scale_block(weight),
            "zero_b": None if weight.zero_point is None else weight.zero_point.t(),
            "scale_b2": None if weight.scale_2 is None else weight.scale_2.t(),
        }

    def _input_arguments(self, x: Tensor) -> dict[str, Any]:
        if not x.is_floating_point() or x.element_size() == 1:
            raise RuntimeError(f"tgemm: the input is {x.dtype}, expected floats of 16 bits or more")
        dtype = result_dtype(x)
        return {"a": x if x.dtype == _narrowed(dtype) else x.to(_narrowed(dtype)), "out_dtype": dtype}

    def _takes_groups_of(self, size: int) -> bool:
        return size == self.default_group_size if self.scale_dtype else groups.is_supported(size)

    def _sizes(self) -> str:
        return str(self.default_group_size) if self.scale_dtype else groups.SIZES

    def _read(
        self, tensors: Tensors, group_size: int | None, likely_size: int | None, checkpoint_format: str | None
    ) -> Weight:
        element = published.element_of(tensors, self.element)
        if element is not self.element:
            raise ValueError(
                f"tgemm: the weight is {element.name} and the precision is {self.precision!r}, expected "
                f"'{element.name}_weight'"
            )
        return published.read_weight(tensors, element, group_size, likely_size, checkpoint_format)


@dataclass(frozen=True)
class LowBitWithFp8Inputs(LowBit):
    """Each row of the input is quantised, as for "fp8"."""

    @property
    def granularity(self) -> str | None:
        return "row"

    def _input_arguments(self, x: Tensor) -> dict[str, Any]:
        values, scale, dtype = quantize_input(x, E4M3, "row")
        return {"a": values, "scale_a": scale, "out_dtype": dtype}

    def _takes_groups_of(self, size: int) -> bool:
        return size in (0, SCALE_BLOCK)

    def _sizes(self) -> str:
        return f"{SCALE_BLOCK}, or 0 for one scale a channel,"

    def _read(
        self, tensors: Tensors, group_size: int | None, likely_size: int | None, checkpoint_format: str | None
    ) -> Weight:
        weight = super()._read(tensors, group_size, likely_size, checkpoint_format)
        if not self.scale_block(weight):
            return weight if weight.group_size == SCALE_BLOCK else weight._replace(group_size=0)
        if self.scale_block(weight) % SCALE_BLOCK:
            raise ValueError(
                f"tgemm: the weight has groups of {weight.group_size}, expected a multiple of {SCALE_BLOCK} for "
                f"{self.precision!r}. 'int4_weight' takes them"
            )
        return groups.regrouped(weight, self.inputs_of(weight), SCALE_BLOCK)


def _narrowed(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in _16_BITS else torch.bfloat16


def _without_bias(tensors: Tensors) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if name != "bias"}


def _with_zero_point(weight: Weight) -> Weight:
    assert weight.scale is not None
    zeros = torch.zeros_like(weight.scale, dtype=torch.int8)
    return weight._replace(zero_point=zeros) if weight.zero_point is None else weight


def _stored_tensors(weight: Weight) -> dict[str, Tensor]:
    size = torch.tensor(weight.group_size, dtype=torch.int32, device=weight.values.device)
    return {name: tensor.contiguous() for name, tensor in weight.by_name().items()} | {GROUP_SIZE: size}


def _check_same_form(tensors: Tensors, stored: Weight) -> None:
    """The shards of a layer are not made again."""
    given = {name: described(tensor) for name, tensor in tensors.items() if name != GROUP_SIZE}
    own = {name: described(tensor) for name, tensor in stored.by_name().items()}
    if given != own or GROUP_SIZE not in tensors or int(tensors[GROUP_SIZE]) != stored.group_size:
        raise ValueError(
            f"tgemm: the checkpoint has {given}, expected the sharded layer's own {own}, in groups of "
            f"{stored.group_size}. Load it before sharding"
        )
