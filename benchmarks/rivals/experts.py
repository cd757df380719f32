"""The rivals' grouped products and layers of experts, put together as their servers do."""

import ast
import functools
import json
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.stacks import BLOCK, Stack
from benchmarks.harness.work import BF16, FP8, Call
from benchmarks.rivals import dense as rivals


def padding_for(ends: Tensor) -> tuple[Tensor, Tensor]:
    """DeepGEMM wants each group in whole tiles: each row's place then, and each place's group or -1."""
    sizes = ends.diff(prepend=ends.new_zeros(1)).long()
    spare = -sizes % rivals.deepgemm().get_mk_alignment_for_contiguous_layout()
    group = torch.repeat_interleave(sizes)
    places = torch.arange(len(group), device=ends.device) + (spare.cumsum(0) - spare)[group]
    groups = ends.new_full((len(group) + int(spare.sum()),), -1)
    groups[places] = group.int()
    return places, groups


def deepgemm(stack: Stack, a: Tensor, ends: Tensor, scale: Tensor | None = None) -> Call:
    """Padding the rows is not timed."""
    places, groups = padding_for(ends)

    def padded(rows: Tensor) -> Tensor:
        octets = rows.view(torch.uint8)
        return octets.new_zeros(len(groups), octets.size(1)).index_copy_(0, places, octets).view(rows.dtype)

    if scale is None:
        multiply = partial(rivals.deepgemm().m_grouped_bf16_gemm_nt_contiguous, padded(a), stack.tensors[0])
    else:
        scaled = padded(a), padded(scale).T.contiguous().T
        multiply = partial(rivals.deepgemm().m_grouped_fp8_gemm_nt_contiguous, scaled, stack.tensors)

    def call() -> Tensor:
        out = a.new_empty(len(groups), stack.n, dtype=BF16)
        multiply(out, groups)
        return out

    return call


def unpadded(result: Tensor, _: Tensor, ends: Tensor, *scale: Tensor) -> Tensor:
    return result[padding_for(ends)[0]]


def humming_layer(stack: Stack, fp8_inputs: bool = True) -> Any:
    codes, scale = stack.tensors
    return rivals.humming_layer(stack.format, codes, scale, stack.k, fp8_inputs)


def humming_grouped(stack: Stack) -> Callable[..., Call]:
    layer = cache(partial(humming_layer, stack))

    def build(a: Tensor, ends: Tensor, scale: Tensor) -> Call:
        bounds = torch.cat([ends.new_zeros(1), ends]).long()
        choice = rivals.humming_choice(layer(), len(a), "grouped_contiguous")
        return partial(layer(), a, input_scale=scale, expert_layout=bounds, **choice)

    return build


def in_blocks(ids: Tensor, experts: int, block: int) -> list[Tensor]:
    """vLLM's ordering: the pairs, padded to blocks of one expert, each block's expert, and the padded count."""
    most = ids.numel() + min(ids.numel(), experts) * (block - 1)
    results = [ids.new_empty(size) for size in (most, -(-most // block), 1)]
    rivals.vllm()
    torch.ops._moe_C.moe_align_block_size(ids, experts, block, *results, None)
    return results


def swiglu(y: Tensor) -> Tensor:
    out = y.new_empty(len(y), y.size(1) // 2)
    rivals.vllm().silu_and_mul(out, y)
    return out


@torch.compile(dynamic=False)
def summed(rows: Tensor, weights: Tensor | None = None) -> Tensor:
    return (rows.float() if weights is None else rows * weights[..., None]).sum(1).to(BF16)


def humming(gate_up: Stack, down: Stack, fp8_inputs: bool) -> Callable[..., Call]:
    layers = cache(lambda: [humming_layer(gate_up, fp8_inputs), humming_layer(down, fp8_inputs)])

    def build(x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        ids, (first, second) = ids.int(), layers()
        choices = [rivals.humming_choice(layer, ids.numel(), "indexed") for layer in layers()]
        blocks = [json.loads(choice["tuning_config"])["block_shape"][0] for choice in choices]

        def call() -> Tensor:
            orders = {block: in_blocks(ids, down.experts, block) for block in set(blocks)}
            names = "sorted_ids", "expert_ids", "num_tokens_padded"
            options = [
                {"valid_shape_m": ids.numel(), **dict(zip(names, orders[block], strict=True)), **choice}
                for block, choice in zip(blocks, choices, strict=True)
            ]
            rows = second(swiglu(first(x, top_k=ids.size(1), **options[0])), **options[1])
            return summed(rows.view(*ids.shape, -1), weights)

        return call

    return build


@cache
def triton_layer() -> dict[str, Any]:
    """The few definitions of vLLM's modules that need none of the server that they import."""
    needed = {"fused_moe_kernel", "write_zeros_to_output", "invoke_fused_moe_triton_kernel", "get_default_config"}
    needed.add("enable_swap_ab")
    scope: dict[str, Any] = {"__name__": "fused_moe", "Any": Any, "torch": torch, "functools": functools}
    scope |= {"triton": import_module("triton"), "tl": import_module("triton.language")}
    scope["envs"] = SimpleNamespace(VLLM_BATCH_INVARIANT=False)
    scope["current_platform"] = SimpleNamespace(is_rocm=lambda: False, is_device_capability=lambda asked: asked == 90)
    for path in (rivals.vllm_folder() / name for name in ("fused_moe.py", "utils.py")):
        body: list[ast.stmt] = [
            x for x in ast.parse(path.read_text()).body if isinstance(x, ast.FunctionDef) and x.name in needed
        ]
        exec(compile(ast.Module(body, []), path, "exec"), scope)
    return scope


def triton_config(down: Stack, ids: Tensor) -> Any:
    """Its published tuning for this layer on a Hopper card, or else its default."""
    scaled, (tokens, top_k) = down.format == "fp8_block", ids.shape
    kind = ",dtype=fp8_w8a8,block_shape=[128,128]" * scaled
    for card in ("H100_80GB_HBM3", "H200"):
        path = rivals.vllm_folder() / f"E={down.experts},N={down.k},device_name=NVIDIA_{card}{kind}.json"
        if path.exists():
            tuned = json.loads(path.read_text())
            return tuned[min(filter(str.isdigit, tuned), key=lambda size: abs(int(size) - tokens))]
    quantisation = ("fp8_w8a8", [BLOCK, BLOCK]) if scaled else (None, None)
    return triton_layer()["get_default_config"](tokens, down.experts, down.k, down.n, top_k, *quantisation)


def vllm(gate_up: Stack, down: Stack, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
    ids, config, scaled = ids.int(), triton_config(down, ids), down.format == "fp8_block"
    block, layer = config["BLOCK_SIZE_M"], triton_layer()

    def multiply(a: Tensor, stack: Stack, order: Any) -> Tensor:
        scale_a, scale_b = None, stack.tensors[1] if scaled else None
        if scaled:
            floats, a, scale_a = (
                a,
                torch.empty_like(a, dtype=FP8),
                a.new_empty(len(a), stack.k // BLOCK, dtype=torch.float32),
            )
            rivals.vllm().per_token_group_fp8_quant(
                floats, a, scale_a, BLOCK, 1e-10, -448.0, 448.0, False, False, False
            )
        out, weighs = x.new_empty(*ids.shape, stack.n), stack is down
        tensors = a, stack.tensors[0], out, scale_a, scale_b, weights, *order
        other_formats = [False] * 4
        layer["invoke_fused_moe_triton_kernel"](
            *(*tensors, weighs, 1 if weighs else ids.size(1), config, layer["tl"].bfloat16),
            *(scaled, *other_formats, [BLOCK, BLOCK] if scaled else None),
        )
        return out

    def call() -> Tensor:
        if 4 * ids.numel() <= down.experts:  # it then orders nothing
            order: Any = None, ids.flatten(), ids.new_full((1,), ids.numel() * block)
        else:
            order = in_blocks(ids, down.experts, block)
        return summed(multiply(swiglu(multiply(x, gate_up, order).flatten(0, 1)), down, order))

    return call
