"""Styles for `parallelize_module` that know converted layers."""

from abc import abstractmethod
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard, distribute_tensor, parallel
from torch.nn import Module

from torch_gemm.distributed.rules import splits_at_blocks
from torch_gemm.nn.linear import Linear, LinearFromConv1D, LinearLayer


class _Style(parallel.ParallelStyle):
    def _apply(self, module: Module, device_mesh: DeviceMesh) -> Module:
        add_hooks: Any = super()._apply  # type: ignore[safe-super]
        if not isinstance(module, LinearLayer):
            return cast(Module, add_hooks(module, device_mesh))
        if not isinstance(module, torch.nn.Linear):  # PyTorch's styles take no other class
            (format, stored), dtype = module.stored(), module.input_dtype
            module.__class__ = LinearFromConv1D if module.transposed else Linear
            module.set_weight(format, stored, dtype)
        self._shard(module, device_mesh)
        # PyTorch would replicate a quantised weight, which holds DTensors but is none.
        weight, module._parameters["weight"] = module._parameters["weight"], None
        try:
            return cast(Module, add_hooks(module, device_mesh))
        finally:
            module._parameters["weight"] = weight

    def _partition_linear_fn(self, name: str, module: Module, device_mesh: DeviceMesh) -> None:
        if not isinstance(module, LinearLayer):
            super()._partition_linear_fn(name, module, device_mesh)  # type: ignore[misc]

    @abstractmethod
    def _shard(self, module: LinearLayer, device_mesh: DeviceMesh) -> None: ...

    def _distributed(self, tensor: Tensor, mesh: DeviceMesh, placement: Placement) -> Any:
        as_sent = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach()  # gloo has no fp8
        shards = distribute_tensor(as_sent.contiguous(), mesh, [placement], src_data_rank=self.src_data_rank)
        return shards.view(tensor.dtype)


class ColwiseParallel(_Style, parallel.ColwiseParallel):
    """PyTorch's style, which also shards the scales, and gives each rank matching rows of a gate and its up layer."""

    def _shard(self, module: LinearLayer, device_mesh: DeviceMesh) -> None:
        # Where the parent applies the gate, it must get each rank's own columns as they are.
        stays_local = self.use_local_output and self.output_layouts == (Shard(-1),)
        pairs_rows = module.gated and (module.activation is not None or stays_local)

        def by_rows(tensor: Tensor) -> Any:
            if pairs_rows:
                return self._distributed(tensor.unflatten(0, (2, -1)), device_mesh, Shard(1))
            return self._distributed(tensor, device_mesh, Shard(0))

        (format, stored), dtype = module.stored(), module.input_dtype
        stored = format.for_column_shards(stored, len(stored.values) // (2 if pairs_rows else 1), device_mesh.size())
        # What goes by the inputs is the same on all ranks.
        stored = stored.map(lambda x: by_rows(x) if x.dim() > 1 else self._distributed(x, device_mesh, Replicate()))
        module.store("weight", module.as_weight(format, stored, dtype))
        module.store("bias", None if module.bias is None else by_rows(module.bias))


class RowwiseParallel(_Style, parallel.RowwiseParallel):
    """PyTorch's style, which also shards the scales and zero points of blocks and groups."""

    def _shard(self, module: LinearLayer, device_mesh: DeviceMesh) -> None:
        (format, stored), dtype = module.stored(), module.input_dtype
        splits = splits_at_blocks(module.in_features, device_mesh.size(), format.scale_block(stored) or 1)

        def by_inputs(tensor: Tensor) -> Any:
            is_split = tensor is stored.values or (tensor.dim() > 1 and tensor.size(1) > 1 and splits)
            return self._distributed(tensor, device_mesh, Shard(1) if is_split else Replicate())

        module.store("weight", module.as_weight(format, stored.map(by_inputs), dtype))
