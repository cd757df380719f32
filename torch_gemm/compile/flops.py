"""What `FlopCounterMode` counts for the ops: the product's multiplications and additions, as for `torch.matmul`."""

import math
from typing import Any

import torch


def register_flop_formulas(flop_counter: Any) -> None:
    register_flop_formula = flop_counter.register_flop_formula
    register_flop_formula([torch.ops.tgemm.gemm, torch.ops.tgemm._gemm_results, torch.ops.tgemm.gemm_quant])(_flops)
    register_flop_formula([torch.ops.tgemm.grouped_gemm, torch.ops.tgemm._grouped_gemm_quant])(_grouped_flops)
    register_flop_formula(torch.ops.tgemm._experts)(_flops_of_experts)
    register_flop_formula(torch.ops.tgemm.gemm_out)(lambda _, *shapes, **options: _flops(*shapes, **options))


def _flops(a: torch.Size, b: torch.Size, *_: Any, **options: Any) -> int:
    values_per_element = 2 if options.get("a_format") else 1
    if options.get("interleave"):
        return 2 * math.prod(a) * b[1] * values_per_element
    rows, columns = a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1
    return 2 * math.prod(torch.broadcast_shapes(a[:-2], b[:-2])) * rows * columns * a[-1] * values_per_element


def _grouped_flops(
    a: torch.Size, b: torch.Size, _: torch.Size, a_rows: torch.Size | None = None, *__: Any, **___: Any
) -> int:
    return 2 * (a_rows or a)[0] * b[2] * a[1]


def _flops_of_experts(x: torch.Size, ids: torch.Size, _: torch.Size, *rest: torch.Size, **__: Any) -> int:
    gate_up, down = rest[0], rest[6]
    per_byte = -(-x[1] // gate_up[2])
    return 2 * math.prod(ids) * (gate_up[1] * x[1] + down[1] * down[2] * per_byte)
