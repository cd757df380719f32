"""Converting and calibrating whole models.

`conversion` swaps layers and fuses the MLPs that `mlps` and `reads` find; `fused` is what an MLP becomes.
The attribute `torch_gemm.convert` is the function, so reach these modules with `from torch_gemm.convert.x import y`.
"""
