"""Giving an MLP a new `forward`, where its own applies the activation or the gate that the first layer now does."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.nn import Module

from torch_gemm.nn import loading

JOINED = "gate_up_proj"


class FusedMlp(loading.Loading):
    """Mixed into the MLP's own class, so that the module keeps its identity, hooks, attributes and other methods."""

    _steps: tuple[str, ...]
    _gate_and_up: tuple[str, str] | None

    def forward(self, x: Any = None, **by_name: Tensor) -> Any:
        if x is None:
            (x,) = by_name.values()
        for name in self._steps:
            x = getattr(self, name)(x)
        return x

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle finds a class by its name, and this one was made at run time.
        return _new_fused, (type(self).__bases__[1],), self.__getstate__()  # type: ignore[no-untyped-call]

    def _as_stored(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """A published checkpoint has gate and up as two layers."""
        prefixes = tuple(f"{name}." for name in self._gate_and_up or ())
        halves = [loading.with_own_names(loading.below(tensors, prefix)) for prefix in prefixes]
        layer = getattr(self, JOINED, None)
        joined = layer.format.join(*halves, layer.group_size) if layer is not None and any(halves) else {}
        rest = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefixes)}
        return rest | {f"{JOINED}.{name}": tensor for name, tensor in joined.items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        loading.adapt(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def replace_forward(module: Module, steps: tuple[str, ...], gate_and_up: tuple[str, str] | None) -> None:
    """From now on the module calls these children, one after another."""
    original: type = type(module)
    module.__class__ = _fused_class(original)
    vars(module).update(_steps=steps, _gate_and_up=gate_and_up)


@cache
def _fused_class(original: type) -> type[FusedMlp]:
    return type(original.__name__, (FusedMlp, original), {})


def _new_fused(original: type) -> FusedMlp:
    return object.__new__(_fused_class(original))
