"""One layer's weight from its tensors, in any layout. `ValueError` says where its values cannot be kept."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from torch_gemm.checkpoints import groups, published
from torch_gemm.checkpoints.state_dicts import weight_in, with_own_names
from torch_gemm.formats import FORMATS, format_named
from torch_gemm.formats.base import Format, Tensors, Weight, described
from torch_gemm.formats.eight_bit import ChannelScaled
from torch_gemm.formats.elements import E4M3
from torch_gemm.formats.low_bit import LowBit
from torch_gemm.formats.stacks import fitted, stacked
from torch_gemm.formats.twelve_bit import TwelveBit
from torch_gemm.ops.calls import SCALE_BLOCK
from torch_gemm.ops.packing import fp12_bytes


def format_implied_by(tensors: Tensors) -> Format:
    """A weight that a publisher left unpacked, in 8 bits, is meant for 8-bit inputs."""
    values, scale = tensors.get("weight"), tensors.get("weight_scale", torch.empty(()))
    if _is_fp12(tensors):
        return FORMATS["fp12_weight"]
    if values is None or values.dtype not in (torch.int8, E4M3) or values.dim() != 2:
        return FORMATS[f"{published.element_of(tensors).name}_weight"]
    if published.GROUP_SIZE in tensors:
        return FORMATS["fp8_weight" if values.dtype == E4M3 else "int8_weight"]
    by_channel = scale.dim() != 2 or scale.numel() == 1 or scale.shape == (len(values), 1)
    if values.dtype == E4M3:
        return FORMATS["fp8" if by_channel else "fp8_block"]
    in_groups = not by_channel and len(scale) == len(values)
    return FORMATS["int4_fp8" if in_groups and published.fits_4_bits(values) else "int8"]


def read_published(
    tensors: Mapping[str, Any], precision: str | None, group_size: int | None, checkpoint_format: str | None
) -> tuple[Format, Weight]:
    """A linear layer's weight from what a caller passes. Without a precision, it has the one that its tensors imply."""
    tensors = _checked(tensors, checkpoint_format)
    format = format_implied_by(tensors) if precision is None else format_named(precision)
    return format, read_weight(format, tensors, group_size, checkpoint_format)


def read_published_stacks(
    stacks: Sequence[Mapping[str, Any]],
    precision: str | None,
    group_size: int | None,
    checkpoint_format: str | None,
    dtype: torch.dtype,
) -> tuple[Format, list[Weight]]:
    """The same for the projections of experts, each of whose tensors has a leading E."""
    stacks = [_checked(tensors, checkpoint_format) for tensors in stacks]
    counts = {tensor.shape[:1] for tensors in stacks for tensor in tensors.values()}
    if len(counts) != 1 or (experts := sum(counts.pop())) == 0:
        shapes = [{name: list(tensor.shape) for name, tensor in tensors.items()} for tensors in stacks]
        raise ValueError(f"tgemm: gate_up has {shapes[0]} and down {shapes[1]}, expected one leading E on all")
    first = {name: tensor[0] for name, tensor in stacks[0].items()}
    format = format_implied_by(first) if precision is None else format_named(precision)

    def weight_of(tensors: Tensors, index: int) -> Weight:
        own = {name: tensor[index] for name, tensor in tensors.items()}
        return fitted(format, read_weight(format, own, group_size, checkpoint_format), dtype)

    return format, [stacked(partial(weight_of, tensors), experts) for tensors in stacks]


def _checked(tensors: Mapping[str, Any], checkpoint_format: str | None) -> Tensors:
    if checkpoint_format not in (None, *published.CHECKPOINT_FORMATS):
        raise ValueError(f"tgemm: checkpoint_format is {checkpoint_format!r}, expected None, 'gptq' or 'gptq_v2'")
    own = with_own_names(tensors)
    if others := [name for name, value in own.items() if not isinstance(value, torch.Tensor)]:
        raise TypeError(f"tgemm: {others[0]} is a {type(own[others[0]]).__name__}, expected a tensor")
    return own


def read_weight(
    format: Format,
    tensors: Tensors,
    group_size: int | None = None,
    checkpoint_format: str | None = None,
    likely_size: int | None = None,
) -> Weight:
    """From all of a layer's tensors but its bias. `likely_size` settles the groups where the shapes fit two sizes."""
    if "channel_scale" in tensors and not format.calibrates:
        raise ValueError(f"tgemm: the checkpoint is calibrated, expected 'fp8' or 'int8', not {format.precision!r}")
    if isinstance(format, ChannelScaled):
        format.checked_group_size(group_size)
        return _read_8_bits(format, dict(tensors))
    if isinstance(format, TwelveBit) or _is_fp12(tensors):
        return _read_fp12(format, tensors, likely_size)
    if not isinstance(format, LowBit):
        raise ValueError(f"tgemm: the tensors are {sorted(tensors)}, expected a quantised weight")
    if group_size is not None and (type(group_size) is not int or group_size < -1):
        raise ValueError(f"tgemm: group_size is {group_size!r}, expected a size, or 0 or -1 for one scale a channel")
    element = published.element_of(tensors, format.element)
    if element is not format.element:
        raise ValueError(
            f"tgemm: the weight is {element.name} and the precision is {format.precision!r}, expected "
            f"'{element.name}_weight'"
        )
    size = group_size and max(group_size, 0)
    weight = published.read_weight(tensors, element, size, likely_size, checkpoint_format)
    return _in_blocks(format, weight) if format.granularity and not format.scale_dtype else weight


def _is_fp12(tensors: Tensors) -> bool:
    """With 4 bits, a row's only group would have more values than the row has bytes, or the size 0."""
    values, scale, size = (tensors.get(name) for name in ("weight", "weight_scale", published.GROUP_SIZE))
    if values is None or scale is None or size is None or size.is_meta or values.dim() != 2:
        return False
    is_one_group = values.dtype == torch.uint8 and scale.shape == (len(values), 1)
    return is_one_group and 0 < int(size) < values.size(1) == fp12_bytes(int(size))


def _read_fp12(format: Format, tensors: Tensors, likely_size: int | None) -> Weight:
    """Only we write it."""
    if not isinstance(format, TwelveBit):
        raise ValueError(f"tgemm: the weight is fp12 and the precision is {format.precision!r}, expected 'fp12_weight'")
    if tensors.keys() == {"weight", "weight_scale", published.GROUP_SIZE}:
        weight = weight_in(tensors, "weight", Weight(tensors["weight"], group_size=likely_size))
        shape = (*weight.values.shape[:1], fp12_bytes(weight.group_size or 0))
        forms = [(tensor.dtype, tensor.shape) for tensor in weight.by_name().values()]
        if forms == [(torch.uint8, shape), (torch.bfloat16, (shape[0], 1))]:
            return weight
    raise ValueError(
        f"tgemm: the tensors are { {name: described(x) for name, x in tensors.items()} }, expected the weight, "
        f"weight_scale and {published.GROUP_SIZE} of 'fp12_weight'. {published.ORDER}"
    )


def _read_8_bits(format: ChannelScaled, tensors: dict[str, torch.Tensor]) -> Weight:
    if "weight_zero_point" in tensors and tensors.pop("weight_zero_point").float().any():
        raise ValueError(
            "tgemm: weight_zero_point is not all zeros, expected a symmetrically quantised weight. 'int8_weight' takes "
            "zero points"
        )
    channel_scale = tensors.pop("channel_scale", None)
    if tensors.keys() != {"weight", "weight_scale"}:
        raise ValueError(
            f"tgemm: beside the bias there are {sorted(tensors)}, expected weight_scale or weight_scale_inv, and "
            f"weight, for precision {format.precision!r}"
        )
    values = tensors["weight"]
    if values.dim() != 2 or values.dtype != format.dtype:
        raise ValueError(
            f"tgemm: weight is {described(values)}, expected a {format.dtype} matrix for {format.precision!r}"
        )
    if channel_scale is not None and channel_scale.shape != values.shape[1:]:
        raise ValueError(f"tgemm: channel_scale is {described(channel_scale)}, expected shape [{values.size(1)}]")
    return Weight(
        values, tensors["weight_scale"], channel_scale=channel_scale if channel_scale is None else channel_scale.float()
    )


def _in_blocks(format: LowBit, weight: Weight) -> Weight:
    """Against 8-bit inputs, a group is one block or all of K."""
    if not format.scale_block(weight):
        return weight if weight.group_size == SCALE_BLOCK else weight._replace(group_size=0)
    if format.scale_block(weight) % SCALE_BLOCK:
        raise ValueError(
            f"tgemm: the weight has groups of {weight.group_size}, expected a multiple of {SCALE_BLOCK} for "
            f"{format.precision!r}. 'int4_weight' takes them"
        )
    return groups.regrouped(weight, format.inputs_of(weight), SCALE_BLOCK)
