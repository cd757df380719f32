"""Converting and calibrating whole models.

`conversion` swaps the layers, and `report` says what it did. `fusion` gives a fused `forward` to each module that
`patterns` matches, and `loading` lets the result take state dicts under the original's names.
The attribute `torch_gemm.convert` is the function, so reach these modules with `from torch_gemm.convert.x import y`.
"""
