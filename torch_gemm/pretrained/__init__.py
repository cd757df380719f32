"""Folders in the Hugging Face layout.

`loading` is `from_pretrained`: `schemes` reads a checkpoint's config, `checkpoint` its files' headers, and `quantizer`
swaps each layer as transformers loads it. `saving` corrects `save_pretrained`, through `compressed_tensors`.
"""
