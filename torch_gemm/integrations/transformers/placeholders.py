"""Stand-ins for layers, which transformers' loader fills with a checkpoint's tensors as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

WhenFull = Callable[[dict[str, Any]], None]


class Placeholder(Module):
    """Has the checkpoint's names, shapes and types, so that the loader casts nothing. Names may have dots."""

    _when_full: WhenFull
    _awaited: set[str]
    _loaded: dict[str, Tensor]

    def __init__(self, tensors: dict[str, Tensor], when_full: WhenFull) -> None:
        super().__init__()
        below: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors.items():
            child, dot, rest = name.partition(".")
            if dot:
                below.setdefault(child, {})[rest] = tensor
            elif isinstance(tensor, Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor)
        for child, own in below.items():
            self.add_module(child, Placeholder(own, partial(self._take_from, child)))
        awaited = {name.partition(".")[0] for name in tensors}
        vars(self).update(_when_full=when_full, _awaited=awaited, _loaded={}, _is_hf_initialized=True)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # transformers fills what a checkpoint lacks with tensors that do not have this mark.
        if name in self._awaited and getattr(value, "_is_hf_initialized", False):
            self._take(name, {name: value})

    def _take_from(self, child: str, tensors: dict[str, Tensor]) -> None:
        self._take(child, {f"{child}.{name}": tensor for name, tensor in tensors.items()})

    def _take(self, name: str, tensors: dict[str, Tensor]) -> None:
        self._awaited.remove(name)
        self._loaded.update(tensors)
        if not self._awaited:
            loaded = self._loaded
            vars(self).update(_parameters={}, _buffers={}, _loaded={})
            self._when_full(loaded)
