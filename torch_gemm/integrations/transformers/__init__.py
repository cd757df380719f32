"""transformers.

`conversion` is its part in `convert`, with the classes of `experts`, `conv1d` and `llama4`. `quantizer` loads with a
`TgemmConfig`, and `stored_experts` reads a checkpoint's experts for it. `pretrained` is our `from_pretrained`.
"""
