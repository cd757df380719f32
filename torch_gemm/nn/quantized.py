"""What the layers share, because their weights may have 8 bits or fewer."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_gemm.nn.loading import MARKER, Loading

Layer = TypeVar("Layer", bound="Quantizable")


class Quantizable(Loading):
    precision: str | None
    # The type that the layer computes in, if it is quantised.
    _dtype: torch.dtype
    # Whether release 0.1.0 left this layer in floats, so that its state dicts have it so.
    was_left = False

    @property
    def input_dtype(self) -> torch.dtype:
        """What the weight's type would be if it were not quantised."""
        return self._dtype if self.precision else self._weights()[0].dtype

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """accelerate looks up each of a layer's own parameters in the state dict."""
        everything = super().named_parameters(prefix, recurse, remove_duplicate)
        return ((name, parameter) for name, parameter in everything if recurse or not name.endswith(MARKER))

    def _weights(self) -> list[Tensor]:
        raise NotImplementedError

    def _lay_out(self) -> None:
        """Gives the tensors their fastest strides. Copies and moves may lose those, so each is followed by this."""
        device, marker = self._weights()[0].device, self._parameters.get(MARKER)
        if self.precision is not None and (marker is None or (marker.dtype, marker.device) != (self._dtype, device)):
            empty = Parameter(torch.empty(0, dtype=self._dtype, device=device), requires_grad=False)
            self._parameters = {MARKER: empty} | {name: x for name, x in self._parameters.items() if name != MARKER}
        # torch.export counts a root module's absent buffers among its inputs, unless they come last.
        for name in [name for name, buffer in self._buffers.items() if buffer is None]:
            self._buffers[name] = self._buffers.pop(name)

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        """Behind `.to()`, `.half()` and their kin. A quantised weight and its scales move, but keep their types."""
        fixed = [*self._weights(), *self.buffers(recurse=False)] if self.precision else []
        device = self._weights()[0].device

        def keeping_fixed_types(tensor: Tensor) -> Tensor:
            sample = fn(torch.empty(0, dtype=tensor.dtype, device=device))
            keep = sample.dtype != tensor.dtype and any(tensor is other for other in fixed)
            return tensor.to(sample.device) if keep else fn(tensor)

        super()._apply(keeping_fixed_types, recurse)  # type: ignore[no-untyped-call]
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=device)).dtype
        self._lay_out()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(prefix + MARKER, None)
        if self.precision is not None and not keep_vars:  # safetensors takes no other strides
            for key in {prefix + name for name in (*self._parameters, *self._buffers)} & destination.keys():
                destination[key] = destination[key].contiguous()


def as_parameter(tensor: Tensor) -> Parameter:
    """A float parameter stays the same object, and so stays tied."""
    if isinstance(tensor, Parameter) and tensor.element_size() > 1:
        return tensor
    return Parameter(tensor.detach().contiguous(), requires_grad=False)
