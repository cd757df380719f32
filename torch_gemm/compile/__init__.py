"""The ops under torch.compile, and the back end that routes a model's products to them. docs/compile.md says how.

`backend` is Inductor with `graph_pass`. That reads each of `products`, asks `routing` whether we are faster, finds its
pointwise `tails`, drops those that `steps` cannot vouch for, and writes their `tail_programs`. A tail may end in
`reductions` or feed one of the `norms`, and products of one input become `joins`. `traced_calls` serves every back end.
"""

from typing import Any

__all__ = ["GemmPass"]


def __getattr__(name: str) -> Any:
    if name == "GemmPass":  # it imports Inductor
        from torch_gemm.compile.graph_pass import GemmPass

        return GemmPass
    raise AttributeError(f"module 'torch_gemm.compile' has no attribute {name!r}")
