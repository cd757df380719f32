from torch_gemm._timing import Replay, size_of

__all__ = ["Replay", "size_of"]
