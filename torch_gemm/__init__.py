"""Matrix multiplication for PyTorch inference. Importing the package registers `torch.ops.tgemm`."""

from torch_gemm._library import load_library
from torch_gemm._ops import gemm, gemm_quant, quantize, reduce
from torch_gemm._plans import CacheInfo, CompiledKernel, Plan, cache_info, explain

__all__ = ["CacheInfo", "CompiledKernel", "Plan", "cache_info", "explain", "gemm", "gemm_quant", "quantize", "reduce"]

load_library()
