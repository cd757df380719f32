"""Between a DTensor and its shard on this rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard


def local_shard(tensor: DTensor, placements: Sequence[Placement]) -> Tensor:
    if tensor.placements == tuple(placements):
        return tensor.to_local()
    # gloo has no fp8.
    as_sent: Any = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    local: Tensor = as_sent.redistribute(placements=placements).to_local()
    return local.view(tensor.dtype)


def from_shard(local: Tensor, like: DTensor, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(local, like.device_mesh, placements, shape=whole.shape, stride=whole.stride())


def gathered(tensor: DTensor) -> Tensor:
    return local_shard(tensor, [Replicate()] * tensor.device_mesh.ndim)


def side_by_side(local: Tensor, like: DTensor, columns: int) -> DTensor:
    """The ranks' results as the columns of one, which has `like`'s rows."""
    return from_shard(local, like, [Shard(local.dim() - 1)], (*like.shape[:-1], columns))
