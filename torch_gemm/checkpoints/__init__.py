"""Between a checkpoint's tensors and a `Weight`. Nothing here imports a model library.

`reading` takes any layout, through `published` and `groups`, and `schemes` says what a config adds to it. `state_dicts`
is our own form, and `compressed_tensors` writes that package's.
"""
