"""Tensor parallelism: `rules` runs the ops on DTensors, and `styles` shards converted layers."""

from torch_gemm.distributed.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]
