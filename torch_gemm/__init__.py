"""Matrix multiplication for PyTorch inference. Importing the package registers `torch.ops.tgemm`."""

from torch_gemm._library import load_library
from torch_gemm._ops import gemm, gemm_quant, quantize, reduce
from torch_gemm._packing import deinterleave, interleave, pack_int4, unpack_int4
from torch_gemm._plans import CacheInfo, CompiledKernel, Plan, cache_info, explain

__all__ = [
    "CacheInfo",
    "CompiledKernel",
    "Plan",
    "cache_info",
    "deinterleave",
    "explain",
    "gemm",
    "gemm_quant",
    "interleave",
    "pack_int4",
    "quantize",
    "reduce",
    "unpack_int4",
]

load_library()
