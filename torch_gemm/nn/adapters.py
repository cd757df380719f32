"""PEFT's adapters on our layers.

PEFT takes the `weight` of any `torch.nn.Linear` for its `[N, K]` values. Where ours is quantised, transposed or part of
a joined layer, the methods that read or write it get a float layer in its place.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_gemm._dtensors import is_dtensor

# Their forward calls the base layer.
_TESTED = ("peft.tuners.lora.layer", "peft.tuners.ia3.layer")
BASE = "base_layer"


class Adaptable:
    """What DoRA's forward asks of a layer that is not plain, by the names that PEFT knows from HQQ's."""

    @property
    def W_q(self: Any) -> Any:
        if _is_plain(self):
            raise AttributeError("W_q")
        return self.weight

    def dequantize(self: Any) -> Any:
        return self.dequantized().to(self.input_dtype)


def calls_its_base(wrapper: Module) -> bool:
    return type(wrapper).__module__ in _TESTED and type(wrapper).__name__ == "Linear"


def watch_for_adapters(_: object) -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_adapt)


def _adapt(wrapper: Module, name: str, layer: Any) -> None:
    if name != BASE or not isinstance(layer, Adaptable) or not hasattr(wrapper, "update_layer"):
        return
    if _activates(layer):
        warnings.warn(f"tgemm: an adapter on {layer} adds to the result of its activation", stacklevel=2)
    if _is_plain(layer):
        return
    if not calls_its_base(wrapper):
        warnings.warn(
            f"tgemm: {type(wrapper).__module__} is not tested on {layer}, and is wrong if its forward reads the "
            "weight. Use LoRA or IA3, or merge the adapter before convert()",
            stacklevel=2,
        )
    for method in ("update_layer", "merge", "unmerge"):
        vars(wrapper)[method] = partial(_on_floats, wrapper, method)
    # If it wrapped a Conv1D until now.
    for module in wrapper.modules():
        if getattr(module, "fan_in_fan_out", False):
            vars(module)["fan_in_fan_out"] = False


def _activates(layer: Any) -> bool:
    return bool(getattr(layer, "activation", None)) and layer.activates


def _is_plain(layer: Any) -> bool:
    return isinstance(layer.weight, Parameter) and not (layer.precision or layer.transposed or _activates(layer))


def _on_floats(wrapper: Any, method: str, /, *arguments: Any, **options: Any) -> Any:
    layer = wrapper.base_layer
    is_fixed = bool(layer.precision) or _activates(layer) or is_dtensor(layer.weight)
    if is_fixed and (method == "merge" or (method == "unmerge" and wrapper.merged)):
        raise RuntimeError(
            f"tgemm: an adapter cannot be merged into {layer}, which is quantised, sharded or has an activation. Keep "
            "it apart, or merge it before convert()"
        )
    if is_dtensor(layer.weight):
        return getattr(type(wrapper), method)(wrapper, *arguments, **options)
    with _as_floats(wrapper, is_fixed):
        return getattr(type(wrapper), method)(wrapper, *arguments, **options)


@contextmanager
def _as_floats(wrapper: Any, is_fixed: bool) -> Iterator[None]:
    layer = wrapper.base_layer
    values: Tensor = layer.dequantize() if layer.precision else _matrix_of(layer)
    twin = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    twin.weight = Parameter(values.clone(), requires_grad=False)
    if layer.bias is not None:
        twin.bias = Parameter(layer.bias.detach().clone(), requires_grad=False)
    wrapper._modules[BASE] = twin
    try:
        yield
    finally:
        wrapper._modules[BASE] = layer
    if values.is_meta:
        return
    if not is_fixed:
        values.copy_(twin.weight)
        if layer.bias is not None:
            layer.bias.detach().copy_(twin.bias)
    elif not twin.weight.equal(values):
        raise RuntimeError(
            f"tgemm: the adapter's initialisation changes the weight of {layer}, as PiSSA's does. Add it "
            "before convert()"
        )


def _matrix_of(layer: Any) -> Tensor:
    """A view, of shape `[N, K]`."""
    weight: Tensor = layer.weight.detach()
    return weight.t() if getattr(layer, "transposed", False) else weight
