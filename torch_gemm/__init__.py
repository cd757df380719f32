"""Matrix multiplication for PyTorch inference. Importing the package registers `torch.ops.tgemm`."""

import importlib
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from torch_gemm import ops  # noqa: F401  (first, as it loads the library)

# isort: split
from torch_gemm import nn, stored
from torch_gemm._imports import when_imported
from torch_gemm.compile.backend import register_backend
from torch_gemm.compile.flops import register_flop_formulas
from torch_gemm.compile.traced_calls import register_tracing_rules
from torch_gemm.convert.calibration import calibrate
from torch_gemm.convert.conversion import Conversion, convert
from torch_gemm.epilogues.tracing import Epilogue
from torch_gemm.integrations import peft
from torch_gemm.integrations.config import TgemmConfig, register_with_diffusers, register_with_transformers
from torch_gemm.integrations.saving import Savers
from torch_gemm.integrations.transformers.conversion import TransformersModules
from torch_gemm.integrations.transformers.experts import register_implementation
from torch_gemm.integrations.transformers.pretrained import from_pretrained
from torch_gemm.ops.calls import gemm, gemm_quant, grouped_gemm, quantize, reduce
from torch_gemm.ops.packing import deinterleave, interleave, pack_fp12, pack_int4, unpack_fp12, unpack_int4
from torch_gemm.tuning.plans import CacheInfo, CompiledKernel, Plan, cache_info, explain
from torch_gemm.tuning.tune import Tuned, tune
from torch_gemm.tuning.tuning_file import load_plans_or_warn
from torch_gemm.tuning.warmup import warmup

__all__ = [
    "CacheInfo",
    "CompiledKernel",
    "Epilogue",
    "Plan",
    "TgemmConfig",
    "Tuned",
    "cache_info",
    "calibrate",
    "cmake_prefix_path",
    "convert",
    "deinterleave",
    "distributed",
    "explain",
    "from_pretrained",
    "gemm",
    "gemm_quant",
    "grouped_gemm",
    "interleave",
    "nn",
    "pack_fp12",
    "pack_int4",
    "quantize",
    "reduce",
    "tune",
    "unpack_fp12",
    "unpack_int4",
    "warmup",
]

__version__ = "0.3.0"

# For CMAKE_PREFIX_PATH, so that find_package(tgemm) finds this package and its PyTorch.
cmake_prefix_path = f"{Path(__file__).parent};{Path(torch.__file__).parent}"


def _register_sharding_rules(dtensors: ModuleType) -> None:
    def run_on_shards(_: type, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return importlib.import_module("torch_gemm.distributed.rules").run_on_shards(op, args, kwargs)

    for name in ("gemm", "_gemm_results", "gemm_quant", "quantize"):
        torch.library.register_torch_dispatch(f"tgemm::{name}", dtensors.DTensor, run_on_shards)


Conversion.extension_kinds += [TransformersModules, Savers]
stored.register_upgrades()
load_plans_or_warn()
register_tracing_rules()
when_imported("torch.utils.flop_counter", register_flop_formulas)
when_imported("torch.distributed.tensor", _register_sharding_rules)
when_imported("torch._dynamo", register_backend)
when_imported("transformers.quantizers.auto", register_with_transformers)
when_imported("transformers.integrations.moe", register_implementation)
when_imported("peft.utils.other", peft.keep_copies_in_floats)
when_imported("diffusers.quantizers.auto", register_with_diffusers)


def __getattr__(name: str) -> ModuleType:
    if name == "distributed":  # it imports DTensor
        return importlib.import_module("torch_gemm.distributed")
    raise AttributeError(f"module 'torch_gemm' has no attribute {name!r}")
