"""transformers.

`conversion` is its part in `convert`, with the classes of `experts`, `conv1d` and `llama4`. `loading` is
`from_pretrained`: `checkpoint` reads its files' headers, and `quantizer` swaps each layer as it loads. `saving`
corrects `save_pretrained`.
"""
