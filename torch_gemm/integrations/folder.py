"""What a converted model's folder holds: its tensors under the original's names, and a `quantization_config`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Embedding, Module

from torch_gemm.checkpoints import compressed_tensors, published
from torch_gemm.checkpoints.schemes import FOLDER_VERSION, OWN_METHOD, Settings
from torch_gemm.checkpoints.state_dicts import VERSION, tensors_of
from torch_gemm.formats.base import Weight
from torch_gemm.formats.stacks import expert_of
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.halves import Half, JoinedLinear
from torch_gemm.nn.linear import LinearFromConv1D, LinearLayer

_STATIC = ("input_scale", "input_zero_point", "input_global_scale")


@dataclass
class Unused:
    """What a checkpoint had that no layer of ours uses."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    # By each layer's path.
    input_activations: dict[str, Settings] = field(default_factory=dict)
    kv_cache_scheme: Settings | None = None


class Reader(Protocol):
    """How a library that reads compressed-tensors' format would take a model."""

    def is_rearranged(self, name: str) -> bool: ...

    def stored(self, path: str) -> str: ...

    def of_single_experts(self, name: str) -> list[str]:
        """The layers that each expert has for this parameter. None if they are stored stacked."""

    def needs_weight(self, paths: list[str]) -> bool:
        """Whether the library fails to load the model if these layers have no tensor of that name."""


class _Part(NamedTuple):
    """One of the original's quantised linear layers."""

    path: str
    layer: LinearLayer
    weight: Weight

    @property
    def is_conv1d(self) -> bool:
        return self.layer.transposed or isinstance(self.layer, LinearFromConv1D)


class Folder:
    """Making it writes nothing, and it raises what there is to raise."""

    def __init__(self, model: Any, unused: Unused, reader: Reader | None, dequantize: bool) -> None:
        self.model, self.unused, self.tensors = model, unused, model.state_dict()
        self.settings: Settings | None = None
        self.parts: list[_Part] = []
        self.experts: dict[str, Experts] = {}
        modules = list(model.named_modules(remove_duplicate=False))
        self.halves = [(path, half) for path, half in modules if isinstance(half, Half)]
        for path, layer in modules:
            if isinstance(layer, LinearLayer):
                self._take_linear(path, layer)
            elif isinstance(layer, Experts) and layer.precision:
                self._take_experts(path, layer)
        if dequantize or not (self.parts or self.experts or unused.tensors):
            self._add_floats()
        elif not (reader and self._add_compressed_tensors(reader)):
            self._add_own()

    @property
    def has_own_tensors(self) -> bool:
        return (
            bool(self.parts or self.experts)
            and self.settings is not None
            and self.settings["quant_method"] == OWN_METHOD
        )

    def _take_linear(self, path: str, layer: LinearLayer) -> None:
        halves: list[Any] = [(part, half.is_up) for part, half in self.halves if half.joined is layer]
        if not (halves or layer.precision):
            return
        _require_whole(path, layer.sharded or layer.weight.is_meta)
        for name in (*layer.as_saved("weight"), "bias"):
            self.tensors.pop(f"{path}.{name}", None)
        stored, bias = layer.stored()[1], layer.bias
        for part, is_up in halves or [(path, None)]:
            weight = stored if is_up is None else stored.half(is_up)
            if bias is not None:
                self._add(part, {"bias": bias if is_up is None else bias.chunk(2)[is_up]})
            if layer.precision:
                self.parts.append(_Part(part, layer, weight))
            else:
                self._add(part, {"weight": weight.values})

    def _take_experts(self, path: str, layer: Experts) -> None:
        _require_whole(path, getattr(layer, "is_shard", False) or layer.down_proj.is_meta)
        for key in (key for name in layer.weight_names for key in layer.as_saved(name)):
            self.tensors.pop(f"{path}.{key}", None)
        self.experts[path] = layer

    def _add(self, path: str, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.tensors[f"{path}.{name}"] = tensor.detach().to("cpu", copy=True).contiguous()

    def _add_floats(self) -> None:
        for part in self.parts:
            values = part.layer.format.dequantize(part.weight).to(part.layer.input_dtype)
            self._add(part.path, {"weight": values.t() if part.is_conv1d else values})
        for path, layer in self.experts.items():
            self._add(path, {name: getattr(layer, name).cpu().dequantized() for name in layer.weight_names})

    def _add_own(self) -> None:
        """A reader that skips a method it does not know still stops at a weight of one element."""
        for path, layer, weight in self.parts:
            stored = {name: tensor for name, tensor in tensors_of(weight).items() if name != VERSION}
            self._add(path, {"weight": torch.zeros(1, dtype=layer.input_dtype)})
            self._add(path, published.as_own(str(layer.precision), stored))
        for path, experts in self.experts.items():
            stored = {key: x for name in experts.weight_names for key, x in experts.as_saved(name).items()}
            del stored[VERSION]
            self._add(path, {name: torch.zeros(1, dtype=experts.input_dtype) for name in experts.weight_names})
            self._add(path, published.as_own(str(experts.precision), stored))
        self.tensors |= self.unused.tensors
        kept = {"kv_cache_scheme": self.unused.kv_cache_scheme, "input_activations": self.unused.input_activations}
        self.settings = {"quant_method": OWN_METHOD, "format_version": FOLDER_VERSION}
        self.settings |= {name: value for name, value in kept.items() if value}

    def _add_compressed_tensors(self, reader: Reader) -> bool:
        """Only if that format can say every layer, in a way that transformers and vLLM open."""
        modules = dict(self.model.named_modules(remove_duplicate=False))
        others = {path: module for path, module in modules.items() if path not in self.experts}
        names = [
            f"{path}.{name}" for path, module in others.items() for name, _ in module.named_parameters(recurse=False)
        ]
        names += [f"{part.path}.weight" for part in self.parts]
        if any(map(reader.is_rearranged, names)) or any(part.is_conv1d for part in self.parts):
            return False
        layers = [(part.path, part.path, part.layer, part.weight) for part in self.parts]
        for path, experts in self.experts.items():
            if not (own := list(_single_experts(path, experts, reader))):
                return False
            layers += own
        unused, tensors, schemes = dict(self.unused.tensors), {}, {}
        for path, owner, layer, weight in layers:
            if not (written := compressed_tensors.written(layer.format, weight)):
                return False
            if path != owner and not compressed_tensors.opens_as_an_expert(written):
                return False
            static = {name: unused.pop(f"{path}.{name}") for name in _STATIC if f"{path}.{name}" in unused}
            inputs = self.unused.input_activations.get(owner)
            if not (written := compressed_tensors.with_static_inputs(written, static, inputs)):
                return False
            tensors[path], schemes[path] = compressed_tensors.with_scale_in(layer.input_dtype, written)
        if not compressed_tensors.has_one_scheme(schemes[path] for path, owner, *_ in layers if path != owner):
            return False
        if any(key.endswith(_STATIC) for key in unused):  # those of a layer that is floats by now
            return False
        if reader.needs_weight([path for path in tensors.keys() & modules if "weight" not in tensors[path]]):
            return False
        for path, own_tensors in tensors.items():
            self._add(path, own_tensors)
        self.tensors |= unused
        in_floats = [path for path, module in modules.items() if _looks_linear(module) and path not in schemes]
        # transformers goes by the model's names, and vLLM by the folder's.
        schemes |= {reader.stored(path): scheme for path, scheme in schemes.items()}
        self.settings = compressed_tensors.config_of(schemes, sorted({*in_floats, *map(reader.stored, in_floats)}))
        if self.unused.kv_cache_scheme:
            self.settings["kv_cache_scheme"] = self.unused.kv_cache_scheme
        return True


def _single_experts(path: str, experts: Experts, reader: Reader) -> Iterator[tuple[str, str, Any, Weight]]:
    layers = {name: reader.of_single_experts(f"{path}.{name}") for name in experts.weight_names}
    for name, own in layers.items() if all(layers.values()) else ():
        stack = experts.stored(name)[1]
        for index in range(len(stack.values)):
            whole = expert_of(stack, index)
            for part, layer in enumerate(own):
                yield f"{path}.{index}.{layer}", path, experts, whole.half(bool(part)) if len(own) == 2 else whole


def _looks_linear(module: Module) -> bool:
    """vLLM has a linear layer where transformers has a router."""
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 2 and not isinstance(module, (Embedding, JoinedLinear))


def _require_whole(path: str, is_away: bool) -> None:
    if is_away:
        raise ValueError(f"tgemm: {path} is sharded or offloaded, expected it whole. Save the model before that")
