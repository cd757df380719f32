"""The weights of several experts as one `Weight`, each of whose tensors has a leading E."""

from collections.abc import Callable

import torch
from torch import Tensor

from torch_gemm.formats.base import Format, Weight, described, is_wide_float


def stacked(weight_of: Callable[[int], Weight], experts: int) -> Weight:
    """It holds one expert's values at a time beside the result. Meta tensors are all alike, so one stands for all."""
    first = weight_of(0)
    if first.values.is_meta:
        return first.map(lambda tensor: tensor.new_empty(experts, *tensor.shape))
    values, rests = first.values.new_empty(experts, *first.values.shape), []
    for index in range(experts):
        weight = weight_of(index) if index else first
        if (described(weight.values), weight.group_size) != (described(values[0]), first.group_size):
            raise ValueError(
                f"tgemm: expert {index} is {described(weight.values)} in groups of {weight.group_size}, expected "
                f"{described(values[0])} in groups of {first.group_size}, as expert 0 is"
            )
        values[index] = weight.values
        rests.append(weight._replace(values=values[index]))
    return Weight(
        values,
        _stack([each.scale for each in rests], torch.ones_like),
        _stack([each.zero_point for each in rests], torch.zeros_like),
        _stack([each.scale_2 for each in rests], torch.ones_like),
        None,
        _stack([each.input_order for each in rests], lambda order: order.sort().values),
        first.group_size,
    )


def quantized_stack(format: Format, floats: Tensor, group_size: int | None, name: str = "the weight") -> Weight:
    if floats.dim() != 3 or not is_wide_float(floats) or not len(floats):
        raise ValueError(f"tgemm: {name} is {described(floats)}, expected [E, N, K] floats of 16 bits or more")
    if format.precision is None:
        return Weight(floats)
    return stacked(lambda i: fitted(format, format.quantize(floats[i], group_size), floats.dtype), len(floats))


def fitted(format: Format, weight: Weight, dtype: torch.dtype) -> Weight:
    """One expert's weight for a stack. Any may be a gate and its up layer, each with blocks of its own."""
    return format.fit(weight, dtype, gated=len(weight.values) % 2 == 0)


def expert_of(stack: Weight, index: int) -> Weight:
    return stack.map(lambda tensor: tensor[index])


def _stack(tensors: list[Tensor | None], neutral: Callable[[Tensor], Tensor]) -> Tensor | None:
    """Some experts may do without a tensor, or have their scales in a narrower type."""
    present = [tensor for tensor in tensors if tensor is not None]
    if not present:
        return None
    filling, dtype = neutral(present[0]) if len(present) < len(tensors) else present[0], present[0].dtype
    if any(tensor.dtype != dtype for tensor in present):
        dtype = torch.float32
    result = present[0].new_empty(len(tensors), *present[0].shape, dtype=dtype)
    for index, tensor in enumerate(tensors):
        result[index] = filling if tensor is None else tensor
    return result
