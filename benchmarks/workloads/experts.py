"""Grouped products, and whole layers of experts. A case's batch is its number of experts."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_gemm
from benchmarks.harness.cases import Shape
from benchmarks.harness.stacks import BLOCK, Stack, ends_of, route, top_k_of
from benchmarks.harness.work import BF16, FP8, Call, Kind, Prepared, Route, Work, compiled, product, rand, scales
from benchmarks.rivals import experts as expert_rivals
from torch_gemm.tuning.timing import Inputs


def unscaled(a: Tensor, scale: Tensor | None = None) -> Tensor:
    return a if scale is None else a.float() * scale.repeat_interleave(BLOCK, 1)


@dataclass(kw_only=True)
class Grouped(Work):
    """Its inputs are the rows, in their experts' order, their ends, and the rows' scales if they have any."""

    stack: Stack
    is_one_gemm: bool = field(default=False, init=False)

    def arguments(self, *inputs: Tensor) -> dict[str, Any]:
        codes, *scale = self.stack.tensors
        scaling = {"scale_a": inputs[2], "scale_b": scale[0].mT, "scale_block": BLOCK} if scale else {}
        return {"a": inputs[0], "b": codes.mT, "offsets": inputs[1], **scaling}

    def ours(self, **options: Any) -> Route:
        return self.through(torch.ops.tgemm.grouped_gemm, **options)

    def operations(self, shape: Shape) -> int:
        return 2 * shape.m * shape.n * shape.k


def grouped(format: str, shape: Shape) -> Work:
    experts, m, n, k = shape
    stack = Stack(format, experts, n, k)

    def make() -> Inputs:
        ends, _ = ends_of(route(m // top_k_of(experts), experts)[0], experts), stack.tensors
        return (rand(m, k), ends) if format == "bf16" else (rand(m, k, dtype=FP8), ends, scales(m, k // BLOCK))

    def exact(a: Tensor, ends: Tensor, *scale: Tensor) -> Tensor:
        groups = unscaled(a, *scale).tensor_split(ends[:-1].tolist())
        return torch.cat([product(rows, stack.values(expert).T) for expert, rows in enumerate(groups)])

    def in_bfloat16(a: Tensor, ends: Tensor, *scale: Tensor) -> Call:
        return partial(torch._grouped_mm, unscaled(a, *scale).to(BF16), stack.unquantized.mT, ends)

    others: dict[str, Route] = {"deepgemm": Prepared(partial(expert_rivals.deepgemm, stack), expert_rivals.unpadded)}
    if format == "fp8_block":
        others["humming"] = Prepared(expert_rivals.humming_grouped(stack))
    peers: dict[str, Route] = {"grouped_mm": Prepared(in_bfloat16)}
    return Grouped(make, peers, exact, 4e-3, rivals=others, weight_bytes=stack.bytes_read_by(m), stack=stack)


@dataclass(kw_only=True)
class Layer(Work):
    """M tokens of K values go through SwiGLU experts of inner width N. The router's choices are given."""

    stacks: tuple[Stack, Stack]
    precision: str | None
    is_one_gemm: bool = field(default=False, init=False)

    def ours(self, **options: Any) -> Route:
        @cache
        def layer() -> torch_gemm.nn.Experts:
            gate_up, down = (stack.published() for stack in self.stacks)
            return torch_gemm.nn.Experts.from_quantized(gate_up, down, precision=self.precision, **options)

        return Prepared(lambda *inputs: partial(layer(), *inputs))

    def plan(self, *inputs: Tensor, **options: Any) -> str:
        return ""

    def operations(self, shape: Shape) -> int:
        return 6 * shape.m * top_k_of(shape.batch) * shape.n * shape.k


def with_grouped_mm(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    experts, pairs = ids.flatten().sort()
    ends = ends_of(experts, len(down))
    gate, up = torch._grouped_mm(x[pairs // ids.size(1)], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    places = torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=x.device))
    return (rows[places.view_as(ids)] * weights[..., None]).sum(1).to(x.dtype)


def layer(format: str, precision: str | None, shape: Shape) -> Work:
    (experts, m, n, k), fp8_inputs = shape, "fp8" in str(precision)
    stacks = gate_up, down = Stack(format, experts, 2 * n, k), Stack(format, experts, k, n)

    def make() -> Inputs:
        _ = gate_up.tensors, down.tensors
        return rand(m, k), *route(m, experts)

    def exact(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(x, dtype=torch.float64)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate, up = product(x[tokens], gate_up.values(expert).T).chunk(2, -1)
            result[tokens] += product(F.silu(gate) * up, down.values(expert).T) * weights[tokens, slots, None]
        return result

    chain: Any = compiled(with_grouped_mm)["compile"]
    peers: dict[str, Route] = {"grouped_mm": lambda *inputs: chain(*inputs, gate_up.unquantized, down.unquantized)}
    others: dict[str, Route] = {}
    if format in ("bf16", "fp8_block"):
        others["vllm"] = Prepared(partial(expert_rivals.vllm, gate_up, down))
    if format != "bf16":
        others["humming"] = Prepared(expert_rivals.humming(gate_up, down, fp8_inputs))
    weight_bytes = sum(stack.bytes_read_by(m * top_k_of(experts)) for stack in stacks)
    tolerance = 6e-2 if fp8_inputs else 8e-3
    return Layer(
        make, peers, exact, tolerance, rivals=others, weight_bytes=weight_bytes, stacks=stacks, precision=precision
    )


KINDS: dict[str, Kind] = {
    "grouped_bf16": partial(grouped, "bf16"),
    "grouped_block": partial(grouped, "fp8_block"),
    "moe_bf16": partial(layer, "bf16", None),
    "moe_block": partial(layer, "fp8_block", "fp8_block"),
    "moe_int4": partial(layer, "int4", "int4_weight"),
    "moe_mxfp4": partial(layer, "mxfp4", "mxfp4_weight"),
    "moe_mxfp4_fp8": partial(layer, "mxfp4", "mxfp4_fp8"),
}
