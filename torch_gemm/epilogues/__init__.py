"""From a caller's function to the text of an epilogue.

`tracing` runs the function on a `values.Value`, which notes each operation in a `statements.Statements`. `pointwise`
says what PyTorch's operations are made of, and `results` what becomes of a tuple or a reduction.
"""
