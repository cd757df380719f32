"""diffusers. `quantizer` is its part in loading and saving with a `TgemmConfig`."""
