"""Finding which inputs share a scale in a checkpoint, and cutting its groups to a size that the op takes."""

import math

import torch
from torch import Tensor

from torch_gemm.formats.base import Weight, ceil_div, described
from torch_gemm.formats.low_bit import is_group_size


def _count(inputs: int, size: int) -> int:
    return ceil_div(inputs, size) if size else 1


def _infer_size(inputs: int, groups: int, likely: int | None) -> int:
    """Sizes divide K, or else are powers of two with a short last group. `likely` settles it where both fit."""
    if groups == 1:
        return 0
    sizes = {size for size in (1 << i for i in range(inputs.bit_length())) if _count(inputs, size) == groups}
    if groups and inputs % (16 * groups) == 0:
        sizes.add(inputs // groups)
    if likely and _count(inputs, likely) == groups and all(map(is_group_size, sizes)):
        return likely
    if len(sizes) != 1:
        readings = f"groups of {' or '.join(map(str, sorted(sizes)))}" if sizes else "no usual size of group"
        raise ValueError(
            f"tgemm: {groups} scales for {inputs} inputs fit {readings}, expected one size. Name the checkpoint's as "
            "group_size"
        )
    return sizes.pop()


class OddGroupsError(ValueError):
    """No kernel takes them, but the weight can still be dequantised."""

    def __init__(self, weight: Weight) -> None:
        super().__init__(f"tgemm: the weight has groups of {weight.group_size}, expected a multiple of 16")
        self.weight = weight


def order_by_group(group_of_input: Tensor, inputs: int) -> tuple[Tensor | None, int]:
    """From `g_idx`: the order that makes each group a run of inputs, or None if they are, and the groups' size."""
    if group_of_input.shape != (inputs,) or group_of_input.is_floating_point():
        raise ValueError(f"tgemm: g_idx is {described(group_of_input)}, expected integers of shape [{inputs}]")
    in_order, order = group_of_input.sort(stable=True)
    size, indices = int((in_order == 0).sum()), torch.arange(inputs, device=order.device)
    if not size or not in_order.long().equal(indices // size):
        raise ValueError("tgemm: g_idx gives groups of uneven sizes, expected equal ones from 0, but for a short last")
    return None if order.equal(indices) else order, size


def in_groups(weight: Weight, inputs: int, sizes: dict[str, int | None], likely_size: int | None) -> Weight:
    """With `[N, G]` scales and zero points. `sizes` has what each source says of the groups' size."""
    assert weight.scale is not None
    rows, given = len(weight.values), weight.scale.shape
    if not weight.scale.is_floating_point():
        raise ValueError(f"tgemm: the weight's scale is {weight.scale.dtype}, expected a floating-point type")
    scale = _by_row(weight.scale, rows)
    said = {source: size for source, size in sizes.items() if size is not None}
    # All sizes from K up mean the same.
    if len({min(size or inputs, inputs) for size in said.values()}) > 1:
        raise ValueError(f"tgemm: the size of a group is {said}, expected them to agree")
    if scale.dim() != 2 or len(scale) != rows:
        raise ValueError(
            f"tgemm: the scale of a {rows}x{inputs} weight has shape {list(given)}, expected [{rows}, groups]"
        )
    size = next(iter(said.values())) if said else _infer_size(inputs, scale.size(1), likely_size)
    if scale.size(1) != _count(inputs, size):
        raise ValueError(
            f"tgemm: the scale of a {rows}x{inputs} weight has shape {list(given)}, expected "
            f"[{rows}, {_count(inputs, size)}] for groups of {size or inputs}"
        )
    zero_point = None if weight.zero_point is None else _by_row(weight.zero_point, rows)
    if zero_point is not None and zero_point.shape != scale.shape:
        raise ValueError(f"tgemm: the zero points come to {list(zero_point.shape)}, expected {list(scale.shape)}")
    if zero_point is not None and not zero_point.is_meta and not zero_point.any():
        zero_point = None
    weight = weight._replace(scale=scale, zero_point=zero_point, group_size=size)
    if size >= inputs and not is_group_size(size):
        return weight._replace(group_size=0)
    # Groups of another size, such as 96, can be cut into smaller ones that repeat their scale.
    divisor = size if is_group_size(size) else math.gcd(size, 64)
    if not is_group_size(divisor):
        raise OddGroupsError(weight)
    return regrouped(weight, inputs, divisor)


def regrouped(weight: Weight, inputs: int, size: int) -> Weight:
    """In groups of `size`, which divides the weight's."""
    if size == weight.group_size:
        return weight
    assert weight.group_size
    assert weight.scale is not None
    sources = torch.arange(0, inputs, size, device=weight.scale.device) // weight.group_size
    zero_point = None if weight.zero_point is None else weight.zero_point[:, sources]
    return weight._replace(scale=weight.scale[:, sources], zero_point=zero_point, group_size=size)


def _by_row(tensor: Tensor, rows: int) -> Tensor:
    return tensor.reshape(-1, 1).expand(rows, 1) if tensor.numel() == 1 or tensor.shape == (rows,) else tensor
