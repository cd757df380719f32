"""Converting and calibrating whole models.

`conversion` swaps the layers that `reads` and `hooks` find nothing against, and `report` says what it did. Then
`fusion` takes each module's code from `tracing`, finds its `mlps`, and makes a `program` that the `fused` module runs.
The attribute `torch_gemm.convert` is the function, so reach these modules with `from torch_gemm.convert.x import y`.
"""
