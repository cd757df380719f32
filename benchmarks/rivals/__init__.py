"""The fastest libraries outside PyTorch. `make rivals` fetches them."""
