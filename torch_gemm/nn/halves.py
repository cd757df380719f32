"""A gate or its up layer, after `convert` has joined them."""

from typing import Any

import torch
from torch import Tensor

from torch_gemm.nn.adapters import Adaptable
from torch_gemm.nn.linear import Linear


class Half(Adaptable, torch.nn.Linear):
    """A plain linear layer on its rows of the joined one. It holds no tensors, and runs only where fusion cannot."""

    def __init__(self, joined: Linear, is_up: bool) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features, self.is_up = joined.in_features, joined.out_features, is_up
        # A tuple keeps it from becoming a child.
        self._joined = (joined,)
        self.train(joined.training)

    @property
    def joined(self) -> Linear:
        return self._joined[0]

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self._rows_of(self.joined.weight)

    @property
    def bias(self) -> Any:  # type: ignore[override]
        return None if self.joined.bias is None else self._rows_of(self.joined.bias)

    @property
    def precision(self) -> str | None:
        return self.joined.precision

    @property
    def input_dtype(self) -> torch.dtype:
        return self.joined.input_dtype

    def dequantized(self) -> Tensor:
        return self.joined.format.dequantize(self.joined._stored().half(self.is_up))

    def forward(self, input: Tensor) -> Any:
        # accelerate's hook is part of `forward`, and PyTorch's, which expect the gated result, are not.
        return self.joined.forward(input, half=int(self.is_up))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, the {'second' if self.is_up else 'first'} rows of the joined layer"

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT gives a layer its own tensors back as it unwraps it."""
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
            return
        own = getattr(self, name)
        is_same = own is value if own is None or value is None else own.is_set_to(value)
        if not is_same:
            raise AttributeError(
                f"tgemm: the {name} is part of the joined layer's, and cannot be replaced. Copy into it, or convert "
                "with fuse=False"
            )

    def _rows_of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().chunk(2)[self.is_up]
