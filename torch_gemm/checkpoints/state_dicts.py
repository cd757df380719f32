"""A weight in our own state dicts. docs/checkpoints.md defines the form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.published import GROUP_SIZE, ORDER
from torch_gemm.formats.base import STORED_NAMES, Tensors, Weight, described

# Raise it only if a stored name changes its meaning, and go on reading every earlier version.
FORMAT_VERSION = 1
VERSION = "format_version"


def key_of(weight_name: str, stored_name: str) -> str:
    """A linear layer's weight is called "weight". The keys of any other start with its own name."""
    if weight_name == "weight" or stored_name == VERSION:
        return stored_name
    return (
        weight_name + stored_name.removeprefix("weight") if "weight" in stored_name else f"{weight_name}_{stored_name}"
    )


def tensors_of(weight: Weight, name: str = "weight") -> dict[str, Tensor]:
    """Of a quantised weight. They are contiguous, as safetensors takes no other strides."""
    numbers = {GROUP_SIZE: weight.group_size, VERSION: FORMAT_VERSION}
    tensors = {key: tensor.detach().contiguous() for key, tensor in weight.by_name().items()}
    device = weight.values.device
    tensors |= {key: torch.tensor(x, dtype=torch.int32, device=device) for key, x in numbers.items() if x is not None}
    return {key_of(name, key): tensor for key, tensor in tensors.items()}


def weight_in(tensors: Tensors, name: str, like: Weight) -> Weight:
    """The inverse of `tensors_of`, which checks nothing. A size on the meta device has no value, and is `like`'s."""
    fields: list[Any] = [tensors.get(key_of(name, key)) for key in STORED_NAMES]
    size = tensors.get(key_of(name, GROUP_SIZE))
    return Weight(*fields)._replace(group_size=None if size is None else like.group_size if size.is_meta else int(size))


def form_of(weight: Weight) -> dict[str, Any]:
    """Weights of one form can be copied into each other."""
    return {name: described(tensor) for name, tensor in weight.by_name().items()} | {GROUP_SIZE: weight.group_size}


def below(tensors: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def with_own_names(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """One layer's tensors under the names that we store, less those that say nothing about its weight."""
    own = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    version = own.pop(VERSION, None)
    if version is not None and not version.is_meta and int(version) != FORMAT_VERSION:
        raise ValueError(
            f"tgemm: format_version is {int(version)}, expected {FORMAT_VERSION}. A later torch_gemm may read it"
        )
    return published.with_own_names(own)


def refuse_casts(given: Tensors, stored: Tensors) -> None:
    """Loading would cast the values and leave their scale behind, or take the scale and leave the values."""
    for name, tensor in stored.items():
        other = given.get(name)
        if isinstance(other, Tensor) and other.dtype != tensor.dtype and 1 in (other.itemsize, tensor.itemsize):
            raise ValueError(
                f"tgemm: {name} is {other.dtype} in the checkpoint and {tensor.dtype} in the model. {ORDER}"
            )
    low_bit = [name for name in ("qweight", "weight_packed") if name in given and name not in stored]
    if low_bit and "weight" in stored:
        raise ValueError(f"tgemm: the checkpoint has {low_bit[0]}, and the model has no low-bit weight there. {ORDER}")
