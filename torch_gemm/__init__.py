"""Matrix multiplication for PyTorch inference. Importing the package registers `torch.ops.tgemm`."""

from pathlib import Path

import torch

from torch_gemm import distributed, nn
from torch_gemm._aot_inductor import pass_dtypes_by_name
from torch_gemm._calibrate import calibrate
from torch_gemm._convert import convert
from torch_gemm._flops import register_flop_formulas
from torch_gemm._library import load_library
from torch_gemm._ops import gemm, gemm_quant, quantize, reduce
from torch_gemm._packing import deinterleave, interleave, pack_int4, unpack_int4
from torch_gemm._plans import CacheInfo, CompiledKernel, Plan, cache_info, explain
from torch_gemm._sharding_rules import register_sharding_rules
from torch_gemm._tune import Tuned, tune
from torch_gemm._tuning_file import load_plans_or_warn
from torch_gemm._warmup import warmup

__all__ = [
    "CacheInfo",
    "CompiledKernel",
    "Plan",
    "Tuned",
    "cache_info",
    "calibrate",
    "cmake_prefix_path",
    "convert",
    "deinterleave",
    "distributed",
    "explain",
    "gemm",
    "gemm_quant",
    "interleave",
    "nn",
    "pack_int4",
    "quantize",
    "reduce",
    "tune",
    "unpack_int4",
    "warmup",
]

__version__ = "0.1.0"

# For CMAKE_PREFIX_PATH, so that find_package(tgemm) finds this package and its PyTorch.
cmake_prefix_path = f"{Path(__file__).parent};{Path(torch.__file__).parent}"

load_library()
load_plans_or_warn()
register_flop_formulas()
register_sharding_rules()
pass_dtypes_by_name()
