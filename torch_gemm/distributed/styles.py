"""Styles for `parallelize_module` that know converted layers."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Shard, distribute_tensor, parallel
from torch.nn import Module, Parameter

from torch_gemm.distributed.rules import splits_at_blocks
from torch_gemm.formats.eight_bit import SCALE_BLOCK, scale_of_each_row
from torch_gemm.nn import Linear


class ColwiseParallel(parallel.ColwiseParallel):
    """PyTorch's style, which also shards the scales, and gives each rank matching rows of a gate and its up layer."""

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        if not isinstance(module, Linear):
            super()._partition_linear_fn(name, module, device_mesh)  # type: ignore[no-untyped-call]
            return
        tensors = {"weight": module.weight, "bias": module.bias, "weight_scale": module.weight_scale}
        if module.weight_scale is not None and module.out_features % (SCALE_BLOCK * device_mesh.size()):
            tensors["weight_scale"] = scale_of_each_row(module.weight_scale, len(module.weight))
        for key, tensor in tensors.items():
            if key == "weight" and module.transposed:
                _distribute(module, key, module.weight, device_mesh, Shard(1), self.src_data_rank)
            elif tensor is not None and module.gated and not module.transposed:
                _distribute(module, key, tensor.unflatten(0, (2, -1)), device_mesh, Shard(1), self.src_data_rank)
            elif tensor is not None:
                _distribute(module, key, tensor, device_mesh, Shard(0), self.src_data_rank)


class RowwiseParallel(parallel.RowwiseParallel):
    """PyTorch's style, which also shards block scales."""

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        if not isinstance(module, Linear):
            super()._partition_linear_fn(name, module, device_mesh)  # type: ignore[no-untyped-call]
            return
        _distribute(module, "weight", module.weight, device_mesh, Shard(int(not module.transposed)), self.src_data_rank)
        scale = module.weight_scale
        if scale is not None and scale.size(1) > 1 and splits_at_blocks(module.in_features, device_mesh.size()):
            _distribute(module, "weight_scale", scale, device_mesh, Shard(1), self.src_data_rank)


def _distribute(
    layer: Linear, name: str, tensor: Tensor, mesh: DeviceMesh, placement: Placement, source_rank: int | None
) -> None:
    # gloo has no fp8.
    as_sent = tensor.detach().view(torch.uint8) if tensor.element_size() == 1 else tensor.detach()
    shards = distribute_tensor(as_sent, mesh, [placement], src_data_rank=source_rank).view(tensor.dtype)
    setattr(layer, name, Parameter(shards, requires_grad=False) if name in layer._parameters else shards)
