"""What must be known of DTensor without importing it. The rest is in `torch_gemm.distributed`."""

from typing import Any

import torch


def is_dtensor(value: object) -> bool:
    """For a tensor, or for its class."""
    return hasattr(value, "device_mesh")


def local_part(tensor: Any) -> Any:
    return tensor.to_local() if is_dtensor(tensor) else tensor


def register_sharding_rules(dtensors: Any) -> None:
    for name in ("gemm", "gemm_quant", "quantize"):
        torch.library.register_torch_dispatch(f"tgemm::{name}", dtensors.DTensor, _dispatch)


def _dispatch(_: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    from torch_gemm.distributed.rules import run_on_shards

    return run_on_shards(op, args, kwargs)
