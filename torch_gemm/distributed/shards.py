"""Between a DTensor and its shard on this rank."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_gemm.formats.base import Weight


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


def on_gated_shards(multiply: Callable[..., Tensor], x: Any, weight: Weight, bias: Tensor | None) -> DTensor:
    """ColwiseParallel keeps a gated layer's tensors as [gate or up, row, ...], so each rank has a gated layer."""
    local_bias = None if bias is None else _local_rows(bias)
    result = multiply(local_shard(x, [Replicate()]), weight.map(_local_rows), local_bias)
    return from_shard(result, x, [Shard(x.dim() - 1)], (*x.shape[:-1], weight.values.size(1)))


def _local_rows(tensor: Any) -> Tensor:
    local: Tensor = tensor.to_local()
    return local.flatten(0, 1) if local.dim() > 1 else local
