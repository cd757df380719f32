"""One product for each output width, to run under Nsight Compute. docs/performance.md has the command."""

import torch

import torch_gemm
from benchmarks.harness.work import rand


def main() -> None:
    a, b = rand(4096, 1024, device="cuda"), rand(4096, 1024, device="cuda").T
    for dtype in (torch.float32, torch.bfloat16, torch.int8):
        torch_gemm.gemm(a, b, out_dtype=dtype)
    torch_gemm.gemm(a, b, out_format="int4")
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
