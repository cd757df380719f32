"""A gate or its up layer, after `convert` has joined them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from torch_gemm.checkpoints.state_dicts import below
from torch_gemm.nn.functional import linear
from torch_gemm.nn.linear import Linear, LinearLayer
from torch_gemm.nn.module import loading_error
from torch_gemm.nn.weight import QuantizedWeight, unpacked

JOINED = "gate_up_proj"
# Where an adapter keeps the layer that it wraps.
BASE = "base_layer"
_AT_ONCE = "expected all the tensors of both at once"
_APART = "Convert with fuse=False"


@Linear.register
class JoinedLinear(LinearLayer):
    """It is no `torch.nn.Linear`, as an adapter for "all-linear" would then add to its activated result."""


class Half(torch.nn.Linear):
    """A gate or its up layer, once `convert` has joined them: a linear layer on its rows of the joined one.

    It holds no tensors, and runs only while its MLP cannot run fused.
    """

    def __init__(self, joined: LinearLayer, is_up: bool) -> None:
        Module.__init__(self)
        self.in_features, self.out_features, self.is_up = joined.in_features, joined.out_features, is_up
        self._joined = (joined,)  # a tuple keeps it from becoming a child
        self.train(joined.training)

    @property
    def joined(self) -> LinearLayer:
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

    def dequantized(self) -> Tensor:
        return self.as_layer().dequantized()

    def as_layer(self) -> Linear:
        """On the same memory."""
        options = self.joined.input_dtype, None, self.joined.batch_invariant
        return Linear.of(*self._tensors(), *options).train(self.training)

    def copy(self) -> Linear:
        """A layer with tensors of its own."""
        layer = self.as_layer()
        format, stored = layer.stored()
        layer.set_weight(format, stored.map(Tensor.clone), layer.input_dtype)
        layer.store("bias", None if layer.bias is None else layer.bias.clone())
        return layer

    def forward(self, input: Tensor) -> Any:
        joined = self.joined
        # accelerate's hook brings the joined layer's tensors, and the input, to their device.
        hook = joined.__dict__.get("_hf_hook")
        if hook is None:
            return linear(input, *self._tensors(), None, joined.batch_invariant)
        (input,), _ = hook.pre_forward(joined, input)
        return hook.post_forward(joined, linear(input, *self._tensors(), None, joined.batch_invariant))

    def __setattr__(self, name: str, value: Any) -> None:
        """PEFT gives a layer its own tensors back as it unwraps it."""
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif _place_of(value) != _place_of(getattr(self, name)):
            raise RuntimeError(f"tgemm: the {name} is part of the joined layer's, and cannot be replaced. {_APART}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:
        """Copied without its MLP, as PEFT's `modules_to_save` does, it is a layer with tensors of its own."""
        if id(self.joined) in memo:
            twin = memo[id(self)] = Module.__new__(Half)
            vars(twin).update(copy.deepcopy(vars(self), memo))
            return twin
        return self.copy()

    def _tensors(self) -> tuple[Any, Any, Any]:
        if self.joined.sharded:
            raise RuntimeError(f"tgemm: a sharded gate takes no hook or adapter before its activation. {_APART}")
        (format, stored), bias = self.joined.stored(), self.joined.bias
        return format, stored.half(self.is_up), None if bias is None else bias.chunk(2)[int(self.is_up)]

    def _rows_of(self, tensor: Tensor) -> Tensor:
        rows = tensor.detach().chunk(2)[int(self.is_up)]
        return rows.as_subclass(_Rows) if type(rows) is Tensor and not torch.compiler.is_compiling() else rows


def layers_in(owner: Module) -> dict[str, Any]:
    """Its children by their paths, with the layer inside an adapter in place of that."""
    layers = {}
    for name, child in owner._modules.items():
        while child is not None and BASE in child._modules:
            name, child = f"{name}.{BASE}", child._modules[BASE]
        layers[name] = child
    return layers


def separate_halves(owner: Module) -> None:
    """Gives a gate and its up layer their own tensors back."""
    for path, layer in layers_in(owner).items():
        if isinstance(layer, Half):
            owner.set_submodule(path, layer.copy())
            owner._modules.pop(JOINED, None)


def join_halves(
    owner: Module, state_dict: dict[str, Any], prefix: str, _: Any, strict: bool, missing: list[str], *__: Any
) -> None:
    """A pre-hook of `load_state_dict`. The original's checkpoints and adapters have the gate and up as two layers."""
    layers = layers_in(owner)
    keys = {half.is_up: f"{prefix}{path}." for path, half in layers.items() if isinstance(half, Half)}
    given = {is_up: below(state_dict, key) for is_up, key in keys.items()}
    if not any(given.values()):
        return
    joined = next(half.joined for half in layers.values() if isinstance(half, Half))
    path = prefix + next((path for path, layer in layers.items() if layer is joined), JOINED)
    own, lacking = [Half(joined, is_up).as_layer() for is_up in (False, True)], list[str]()
    try:
        halves = [layer.read(given.get(bool(i), {}), lacking) for i, layer in enumerate(own)]
        if lacking:
            raise ValueError(f"tgemm: the gate or its up layer lacks {lacking[0]}, {_AT_ONCE}")
        for is_up, key in keys.items():
            for name in given[is_up]:
                del state_dict[key + name]
            state_dict |= {key + name: x for name, x in halves[is_up].items() if name not in ("weight", "bias")}
        for name in (name for name in ("weight", "bias") if any(name in half for half in halves)):
            missing += [key + name for is_up, key in keys.items() if strict and name not in halves[is_up]]
            parts = [half.get(name, getattr(layer, name)) for half, layer in zip(halves, own, strict=True)]
            state_dict[f"{path}.{name}"] = _joined(joined, *parts)
    except ValueError as error:
        raise loading_error(error, path) from None


def _joined(layer: LinearLayer, gate: Any, up: Any) -> Tensor:
    if gate is None or up is None or len({(x.is_meta, isinstance(x, QuantizedWeight)) for x in (gate, up)}) > 1:
        raise ValueError(f"tgemm: the gate and its up layer differ in form, {_AT_ONCE}")
    with torch.no_grad():
        if not isinstance(gate, QuantizedWeight):
            return torch.cat([gate, up.to(gate.device)])
        (format, first), (_, second) = unpacked(gate, False), unpacked(up.to(gate.device), False)
        return layer.as_weight(format, format.fit(format.join(first, second), gate.dtype, True), gate.dtype)


class _Rows(Tensor):
    """A view of some rows of a float parameter. Setting its `.data` writes to them, and is not lost with the view."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    # What `.data` and `detach` gave out. They keep their values when `.data` is set, as those of any parameter do.
    _aliases = WeakTensorKeyDictionary()
    _is_param = True

    def detach(self) -> Tensor:
        alias = self.as_subclass(Tensor).data
        self._aliases[alias] = None
        return alias

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(f"tgemm: rows of a joined layer keep their shape, type and device. {_APART}")
        if _place_of(value) != _place_of(self):
            for alias in [alias for alias in self._aliases if _place_of(alias) == _place_of(self)]:
                alias.data = alias.clone()
            with torch.no_grad():
                self.copy_(value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Mapping[int, Any]) -> Tensor:
        return self.clone()


def _place_of(tensor: Any) -> Any:
    """Equal for two views of the same elements."""
    if not isinstance(tensor, Tensor):
        return tensor
    memory = tensor.codes if isinstance(tensor, QuantizedWeight) else tensor
    return memory.data_ptr(), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
