"""What the layers share: a weight that may be quantised, and how it is moved, saved, loaded and offloaded."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_gemm.checkpoints.published import ORDER
from torch_gemm.checkpoints.state_dicts import below, form_of, key_of, tensors_of, weight_in
from torch_gemm.formats.base import STORED_NAMES, Format, Weight, is_wide_float
from torch_gemm.nn.weight import QuantizedWeight, unpacked
from torch_gemm.ops.dtensors import is_dtensor, local_part

Layer = TypeVar("Layer", bound="Quantizable")


class Quantizable(Module):
    """A layer has the precision of its weights: each is a float parameter, or a `QuantizedWeight`."""

    weight_names: tuple[str, ...]
    # Whether the weights read as [..., K, N], as those of the module that this came from did.
    transposed = False
    # Whether a weight's rows are two halves, the gate's first.
    gated = False
    # They bring an unpickled layer of an earlier release up to date.
    upgrades: ClassVar[list[Callable[[Any], None]]] = []

    @property
    def format(self) -> Format:
        return self.stored(self.weight_names[0])[0]

    @property
    def precision(self) -> str | None:
        return self.format.precision

    @property
    def input_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(self, self.weight_names[0]).dtype
        return dtype

    def stored(self, name: str = "weight") -> tuple[Format, Weight]:
        weight = self._parameters.get(name)  # far quicker than an attribute
        return unpacked(getattr(self, name) if weight is None else weight, self.transposed)

    def as_weight(self, format: Format, stored: Weight, dtype: torch.dtype) -> Tensor:
        """What the layer's parameter would be. Shards keep their layout."""
        if format.precision is None:
            return stored.values.mT if self.transposed else stored.values
        if not is_dtensor(stored.values):
            stored = stored.map(lambda tensor: tensor.detach().to(stored.values.device))
            stored = format.laid_out(stored, self.gated)
        return QuantizedWeight.of(format, stored, dtype, self.transposed)

    def store(self, name: str, tensor: Tensor | None) -> None:
        """A parameter stays the same object, and so stays tied."""
        is_ready = tensor is None or isinstance(tensor, Parameter)
        self._parameters[name] = tensor if is_ready else Parameter(tensor, requires_grad=False)  # type: ignore[assignment, arg-type]

    def read(self, tensors: Mapping[str, Any], missing: list[str]) -> dict[str, Any]:
        """The layer's part of a state dict, with a tensor for each parameter. It changes nothing.

        It raises `ValueError` for what cannot load, and adds to `missing` what it had to take from the layer itself.
        """
        raise NotImplementedError

    def replaced_by(self, tensors: Mapping[str, Any], assign: bool) -> dict[str, Tensor]:
        """Those of these tensors, from `read`, that cannot be copied into the weights."""
        given = {name: tensors[name] for name in self.weight_names if name in tensors and name in self._parameters}
        others = {name: new for name, new in given.items() if _kind_of(new) != _kind_of(getattr(self, name))}
        for name in given if assign and self.precision else others:
            refuse_under_a_graph(self, name)
        return others

    def make_room(self, weights: Mapping[str, Tensor]) -> None:
        """Empty weights of the form of these, on the device and in the compute type of the old ones."""
        for name, new in weights.items():
            old = getattr(self, name)
            if isinstance(new, QuantizedWeight):
                self.store(name, new.holding(new.stored.map(partial(_empty_on, old.device))))
            else:
                self.store(name, torch.empty_like(new, dtype=old.dtype, device=old.device))

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        lacking: list[str] = []
        try:
            tensors = self.read(below(state_dict, prefix), lacking)
            replaced = self.replaced_by(tensors, metadata.get("assign_to_params_buffers", False))
            if floats := [name for name, new in replaced.items() if not isinstance(new, QuantizedWeight)]:
                raise ValueError(f"tgemm: {floats[0]} is floats, and the layer is {self.precision!r}. {ORDER}")
        except ValueError as error:
            raise loading_error(error, prefix) from None
        missing += [prefix + name for name in lacking if strict]
        self.make_room(replaced)
        # The keys that PyTorch then finds unexpected are those that `read` passed on.
        own = {prefix + name: x for name, x in tensors.items()}
        super()._load_from_state_dict(own, prefix, metadata, strict, missing, *rest)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._parameters.keys() & self.weight_names:
            destination.update({prefix + key: tensor for key, tensor in self.as_saved(name).items()})

    def as_saved(self, name: str) -> dict[str, Tensor]:
        format, stored = self.stored(name)
        return tensors_of(stored, name) if format.precision else {name: getattr(self, name).detach()}

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        """Behind `.to()`, `.half()` and their kin. A quantised weight's tensors move, but keep their types."""
        weights: Any = {name: x for name, x in self._parameters.items() if isinstance(x, QuantizedWeight)}
        self._parameters.update(dict.fromkeys(weights))
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._parameters.update(weights)
        for name, old in weights.items():
            format, stored = self.stored(name)
            sample = fn(torch.empty(0, dtype=old.dtype, device=old.device))
            with torch.no_grad():
                moved = stored.map(lambda tensor: _applied(fn, tensor))
            new = self.as_weight(format, moved, sample.dtype if is_wide_float(sample) else old.dtype)
            if isinstance(old, Parameter) and torch._has_compatible_shallow_copy_type(old, new):
                old.data = new
            else:
                self.store(name, new)
        return self

    def __getattr__(self, name: str) -> Any:
        """A quantised weight's other tensors go by their names in the state dict."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (place := self._place_of(name)) is None:
                raise
            return self.stored(place[0])[1][place[1]]

    def __setattr__(self, name: str, value: Any) -> None:
        if self._place_of(name) is not None:
            raise RuntimeError(f"tgemm: {name} is part of the weight, and cannot be set by itself. Use load_state_dict")
        if name == "_hf_hook":  # accelerate's
            for hook in getattr(value, "hooks", [value]):
                if getattr(hook, "weights_map", None) is not None and not isinstance(hook.weights_map, _Offloaded):
                    hook.weights_map = _Offloaded(hook.weights_map, self)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for upgrade in self.upgrades:
            upgrade(self)

    def _place_of(self, key: str) -> tuple[str, int] | None:
        """The weight that has a tensor under this key, and the tensor's place in a `Weight`."""
        names = vars(self).get("weight_names") or getattr(type(self), "weight_names", ())
        places = ((name, i) for name in names for i, each in enumerate(STORED_NAMES) if i and key_of(name, each) == key)
        return next(places, None)


class _Offloaded(Mapping[str, Tensor]):
    """accelerate fetches an offloaded parameter from a state dict, by its name. This puts a weight together there."""

    def __init__(self, tensors: Mapping[str, Tensor], layer: Quantizable) -> None:
        self.tensors = tensors
        self.weights = {name: getattr(layer, name) for name in layer.weight_names}  # on the meta device by now

    def __getitem__(self, name: str) -> Tensor:
        value, like = self.tensors[name], self.weights.get(name)
        if not isinstance(like, QuantizedWeight) or isinstance(value, QuantizedWeight):
            # A Conv1D's floats are saved as [K, N], and its parameter is a transposed view of them.
            return value.t() if like is not None and like.dim() == 2 and like.stride(0) == 1 < like.stride(1) else value
        keys = [key_of(name, each) for each in like.stored.by_name()]
        stored = weight_in({key: self.tensors[key] for key in keys}, name, like.stored)
        return like.holding(stored._replace(group_size=like.group_size))

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)


def refuse_under_a_graph(layer: Quantizable, name: str = "weight") -> None:
    """For a change that gives the layer other tensors or kernels."""
    if torch.ops.tgemm._is_in_a_graph(local_part(layer.stored(name)[1].values)):
        raise RuntimeError(
            "tgemm: a CUDA graph holds this model, and would replay tensors that the change frees. Delete the graph "
            "first, or call torch.compiler.reset() for those of torch.compile, and capture again afterwards"
        )


def loading_error(error: Exception, prefix: str) -> RuntimeError:
    return RuntimeError(f"{error} (loading {prefix.removesuffix('.') or 'the layer'})")


def _kind_of(weight: Tensor) -> Any:
    return (weight.precision, form_of(weight.stored)) if isinstance(weight, QuantizedWeight) else None


def _empty_on(device: torch.device, like: Tensor) -> Tensor:
    return like.new_empty_strided(like.shape, like.stride(), device=device)


def _applied(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    sample = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
    return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)
