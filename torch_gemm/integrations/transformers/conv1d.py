"""GPT-2's layer, converted. PEFT and other code go by its class, and read its weight as `[K, N]`."""

from typing import Any

from torch.nn import Module
from transformers import pytorch_utils

from torch_gemm.formats import format_named
from torch_gemm.nn.linear import Linear, LinearLayer


@Linear.register
class Conv1D(LinearLayer, pytorch_utils.Conv1D):  # type: ignore[misc]
    transposed = True
    __repr__ = Module.__repr__

    def __init__(self, layer: Any, precision: str | None, batch_invariant: bool, group_size: int | None) -> None:
        Module.__init__(self)
        self.in_features, self.out_features = self.nx, self.nf = layer.weight.shape
        self.batch_invariant, format = batch_invariant, format_named(precision)
        self.store("weight", layer.weight)
        if precision:
            self.set_weight(format, format.quantize(layer.weight.t(), group_size), layer.weight.dtype)
        self.store("bias", layer.bias)
        self.train(layer.training)
