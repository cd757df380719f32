"""Styles for `parallelize_module` that know converted layers."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor, parallel
from torch.nn import Module, Parameter

from torch_gemm.distributed.rules import splits_at_blocks
from torch_gemm.nn import Linear


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style, which also shards the scales, and gives each rank matching rows of a gate and its up layer."""

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        if not isinstance(module, Linear):
            super()._partition_linear_fn(name, module, device_mesh)  # type: ignore[no-untyped-call]
            return
        weight = module.format.for_column_shards(module._stored(), module.activated_features, device_mesh.size())
        for key, tensor in (weight.by_name() | {"weight": module.weight, "bias": module.bias}).items():
            if tensor is None or (tensor.dim() == 1 and key != "bias"):
                continue  # what goes by the inputs is replicated
            if key == "weight" and module.transposed:
                _distribute(module, key, tensor, device_mesh, Shard(1), self.src_data_rank)
            elif module.gated and not module.transposed:
                _distribute(module, key, tensor.unflatten(0, (2, -1)), device_mesh, Shard(1), self.src_data_rank)
            else:
                _distribute(module, key, tensor, device_mesh, Shard(0), self.src_data_rank)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style, which also shards the scales and zero points of blocks and groups."""

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        if not isinstance(module, Linear):
            super()._partition_linear_fn(name, module, device_mesh)  # type: ignore[no-untyped-call]
            return
        _distribute(module, "weight", module.weight, device_mesh, Shard(int(not module.transposed)), self.src_data_rank)
        weight = module._stored()
        block = module.format.scale_block(weight)
        for key, tensor in {"weight_scale": weight.scale, "weight_zero_point": weight.zero_point}.items():
            if tensor is not None:
                splits = tensor.size(1) > 1 and splits_at_blocks(module.in_features, device_mesh.size(), block)
                _distribute(module, key, tensor, device_mesh, Shard(1) if splits else Replicate(), self.src_data_rank)


def _distribute(
    layer: Linear, name: str, tensor: Tensor, mesh: DeviceMesh, placement: Placement, source_rank: int | None
) -> None:
    # gloo has no fp8.
    as_sent = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    shards = distribute_tensor(as_sent.contiguous(), mesh, [placement], src_data_rank=source_rank).view(tensor.dtype)
    setattr(layer, name, Parameter(shards, requires_grad=False) if name in layer._parameters else shards)
