"""Calls into the fastest libraries outside PyTorch, as a server would make them. `make rivals` fetches those."""

import json
import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness.work import BF16, Call

HUMMING_FP8 = {"dtype": "float8e4m3"}
HUMMING_WEIGHTS: dict[str, dict[str, Any]] = {
    "int4": {"dtype": "uint4", "group_size": 128},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int8": {"dtype": "uint8"},
    "fp8": HUMMING_FP8,
    "fp8_block": HUMMING_FP8 | {"group_size": 128, "group_size_n": 128, "scale_type": "block"},
}


def find_in(folder: Path) -> None:
    if (entry := str(folder.resolve())) not in sys.path:
        sys.path.append(entry)


def output_for(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=BF16)


@cache
def deepgemm() -> Any:
    library = import_module("deep_gemm")
    library.set_pdl(True)
    return library


def deepgemm_bf16(a: Tensor, b: Tensor) -> Tensor:
    out = output_for(a, b)
    # Otherwise it calls cuBLASLt, which is raced already, and not its own kernel.
    deepgemm().use_deterministic_algorithms(True)
    deepgemm().bf16_gemm_nt(a, b.T, out)
    deepgemm().use_deterministic_algorithms(False)
    return out


def deepgemm_block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    out = output_for(a, b)
    deepgemm().fp8_gemm_nt((a, scale_a), (b.T, scale_b.T), out)
    return out


def vllm_folder() -> Path:
    (folder,) = import_module("vllm_parts").__path__
    return Path(folder)


@cache
def vllm() -> Any:
    for library in sorted(vllm_folder().glob("*.so")):
        torch.ops.load_library(library)
    return torch.ops._C


def vllm_int4() -> Any:
    """Its name for uint4 with a zero point of 8."""
    return import_module("vllm_parts.scalar_type").scalar_types.uint4b8.id


def vllm_cutlass(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    out = output_for(a, b)
    vllm().cutlass_scaled_mm(out, a, b, scale_a, scale_b, None)
    return out


def marlin(x: Tensor, codes: Tensor, scale: Tensor) -> Call:
    (m, k), n = x.shape, len(codes)
    shuffled = vllm().gptq_marlin_repack(codes.T.contiguous(), codes.new_empty(0), k, n, 4, False)
    shuffled_scale = scale.T.reshape(-1, 8, 8).mT.reshape(-1, n)
    locks = codes.new_zeros(torch.cuda.get_device_properties(x.device).multi_processor_count)
    tensors = x, None, shuffled, None, shuffled_scale, None, None, None, None, None, locks
    whole_k, atomic_add, fp32_reduce, float_zeros = True, False, True, False
    return partial(vllm().marlin_gemm, *tensors, vllm_int4(), m, n, k, whole_k, atomic_add, fp32_reduce, float_zeros)


def machete(x: Tensor, codes: Tensor, scale: Tensor) -> Call:
    shuffled = vllm().machete_prepack_B(codes.T, BF16, vllm_int4(), BF16)
    groups = scale.T.contiguous(), None, 128  # scales, zero points and size
    return partial(vllm().machete_mm, x, shuffled, vllm_int4(), None, *groups, None, None, None)


def humming_layer(format: str, codes: Tensor, scale: Tensor, inputs: int, fp8_inputs: bool) -> Any:
    """Of experts, if the weight has three dimensions."""
    input_config = HUMMING_FP8 | ({"group_size": 128} if format == "fp8_block" else {}) if fp8_inputs else None
    with codes.device:
        layer = import_module("humming.layer").HummingLayer(
            shape_n=codes.size(-2),
            shape_k=inputs,
            weight_config=dict(HUMMING_WEIGHTS[format]),
            input_config=input_config,
            num_experts=len(codes) if codes.dim() == 3 else 0,
            torch_dtype=BF16,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
        )
    codes = codes.view(torch.uint8) ^ 128 if format == "int8" else codes
    scale = scale.view(torch.float8_e8m0fnu) if format == "mxfp4" else scale
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scale})
    layer.transform()
    return layer


def humming_choice(layer: Any, rows: int, gemm_type: str) -> dict[str, str]:
    """Its own choice for this many rows. Unless told, it compiles its choices for every number of rows."""
    choices = import_module("humming.tune").get_heuristics_config(layer.humming_config, gemm_type=gemm_type)
    choice = next(config for above, up_to, config in choices if above < rows <= up_to)
    return {"compute_config": json.dumps({"gemm_type": gemm_type}), "tuning_config": json.dumps(choice)}


def humming(format: str, x: Tensor, codes: Tensor, scale: Tensor, fp8_inputs: bool = False, **more: Tensor) -> Call:
    layer = humming_layer(format, codes, scale, x.size(1), fp8_inputs)
    return partial(layer, x, **humming_choice(layer, len(x), "dense"), **more)


def humming_block(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Call:
    return humming("fp8_block", a, b.T, scale_b.T, fp8_inputs=True, input_scale=scale_a.contiguous())
