"""Swapping a model's linear layers for ours, in place."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from torch_gemm.convert import hooks, report
from torch_gemm.convert.fusion import fuse_mlps
from torch_gemm.convert.loading import rehearse_loading
from torch_gemm.convert.report import Reason, Report
from torch_gemm.formats import format_named
from torch_gemm.formats.base import is_wide_float
from torch_gemm.nn import Experts
from torch_gemm.nn.halves import BASE, Half
from torch_gemm.nn.linear import Linear, is_conv1d, is_linear, shape_of

Model = TypeVar("Model", bound=Module)
Filter = Callable[[str, Module], bool]

# Children of the model that are its output head, besides what a `get_output_embeddings` method gives.
_HEADS = {"lm_head", "head", "classifier", "score", "qa_outputs"}
# What other libraries' quantised layers call their weight.
_PACKED = ("qweight", "weight_packed", "W_q")


def convert(
    model: Model,
    precision: str | None = None,
    *,
    filter: Filter | None = None,
    quantize_head: bool = False,
    batch_invariant: bool = False,
    group_size: int | None = None,
    fuse: bool = True,
) -> Model:
    """Swap the model's `torch.nn.Linear` and `Conv1D` layers and its experts for ours, and fuse its MLPs.

    It works in place, a layer at a time, and returns the model. One line in the log `torch_gemm` says what it did.

    Args:
        precision: None keeps each weight's type. The others of `torch_gemm.nn.Linear` quantise it.
        filter: Takes a layer's name and the layer, and says whether to convert it.
        quantize_head: Quantise the output head too, unless its weight is tied to the embedding.
        batch_invariant: Give a row the same bits whatever other rows are in the batch.
        group_size: How many inputs share a scale of a low-bit weight, or 0 for all.
        fuse: Move each MLP's activation into its first layer, and join a gate to its up layer.
    """
    format_named(precision).checked_group_size(group_size)
    if not isinstance(model, Module):
        parts = [name for name, part in getattr(model, "components", {}).items() if isinstance(part, Module)]
        advice = f". Pass one of its models: {', '.join(f'.{name}' for name in parts)}" if parts else ""
        raise TypeError(f"tgemm: model is a {type(model).__name__}, expected a torch.nn.Module{advice}")
    if is_linear(model):
        raise TypeError("tgemm: a single layer cannot be swapped in place. Use torch_gemm.nn.Linear.from_float")
    conversion = Conversion(model, batch_invariant, group_size)
    conversion.choose_layers(precision, filter, quantize_head)
    conversion.finish(fuse)
    conversion.report.log(precision)
    return model


def is_router(model: Module, path: str) -> bool:
    """Or a part of one. A small error in it changes which experts a token gets."""
    names = path.split(".")
    gates = (i for i, name in enumerate(names) if name == "gate" or "router" in name or name.endswith("_gate"))
    return any("experts" in model.get_submodule(".".join(names[:i]))._modules for i in gates)


def _is_plain(layer: Module) -> bool:
    """Falcon's adds the bias after the product is rounded, and is otherwise a `torch.nn.Linear`."""
    kind = type(layer)
    is_known = kind.__name__ in ("FalconLinear", "Conv1D") and kind.__module__.startswith("transformers.")
    return is_known or kind in (torch.nn.Linear, NonDynamicallyQuantizableLinear)


def _ancestors(model: Module, path: str) -> Iterator[tuple[Module, list[str]]]:
    """Each module above `path`, with the names that lead from it to there."""
    names = path.split(".") if path else []
    for depth in range(len(names)):
        yield model.get_submodule(".".join(names[:depth])), names[depth:]


class Extension(Protocol):
    """The part of a conversion that knows another library's own modules."""

    def choose(self, module: Module, precision: str | None, filter: Filter | None) -> bool:
        """Whether it sees to this module, which is no linear layer."""

    def converted(self, layer: Module, precision: str | None, options: dict[str, Any]) -> Module | None:
        """A linear layer's replacement, if that is no `Linear`."""

    def finish(self) -> None: ...


class Conversion:
    """It forgets each layer as it swaps it, so that the old weight is freed."""

    extension_kinds: ClassVar[list[Callable[["Conversion"], Extension]]] = []

    def __init__(self, model: Module, batch_invariant: bool, group_size: int | None) -> None:
        self.model, self.batch_invariant, self.group_size = model, batch_invariant, group_size
        self.report = Report(model)
        self.precisions: dict[Module, str | None] = {}
        self.extensions = [kind(weakref.proxy(self)) for kind in self.extension_kinds]
        self.paths: dict[Module, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)
        self.holders: dict[int, list[Module]] = defaultdict(list)
        for module in self.paths:
            for parameter in module.parameters(recurse=False):
                self.holders[id(parameter)].append(module)

    def choose_layers(self, precision: str | None, filter: Filter | None, quantize_head: bool) -> None:
        left = self.report.left
        heads = set() if quantize_head else self.heads()
        for layer, paths in self.paths.items():
            if any(extension.choose(layer, precision, filter) for extension in self.extensions):
                continue
            if not is_linear(layer) or isinstance(layer, Half) or self.is_part_of_an_adapter(paths[0]):
                self.note_other_weights(layer)
            elif filter and not all(filter(path, layer) for path in paths):
                left[report.FILTERED] += paths
            elif reason := self.obstacle(layer):
                left[report.ROUTER if is_router(self.model, paths[0]) else reason] += paths
            elif reason := self.reason_for_floats(layer, precision, heads) if precision else None:
                left[reason] += paths
                self.precisions[layer] = None
            else:
                format_named(precision).check_floats(cast(Tensor, layer.weight))
                self.precisions[layer] = precision

        # A weight is quantised only if all its holders need the same new one.
        forms = {layer: (chosen, is_conv1d(layer)) for layer, chosen in self.precisions.items() if chosen}
        for layer, form in forms.items():
            if any(forms.get(other) != form for other in self.holders[id(layer.weight)]):
                left[report.TIED] += self.paths[layer]
                self.precisions[layer] = None
        taken = {layer.weight for layer, chosen in self.precisions.items() if chosen == precision}
        self.report.taken += sum(cast(Tensor, weight).numel() for weight in taken)

    def reason_for_floats(self, layer: Any, precision: str, heads: set[Module]) -> Reason | None:
        if is_router(self.model, self.paths[layer][0]):
            return report.ROUTER
        if layer in heads:
            return report.HEAD
        if isinstance(layer, NonDynamicallyQuantizableLinear) and layer.weight.itemsize > 2:
            return report.READ_WIDE
        obstacle = format_named(precision).obstacle(shape_of(layer)[1])
        return Reason(f"not quantised, because {obstacle}") if obstacle else None

    def finish(self, fuse: bool) -> None:
        # Each step leaves a working model, so that running out of memory breaks nothing.
        while self.precisions:
            self.swap(next(iter(self.precisions)))
        for extension in self.extensions:
            extension.finish()
        if fuse:
            fuse_mlps(self.model)
        if rehearse_loading not in (getattr(x, "hook", x) for x in self.model._load_state_dict_pre_hooks.values()):
            self.model.register_load_state_dict_pre_hook(rehearse_loading)

    def note_other_weights(self, module: Module) -> None:
        if any(name in module._parameters or name in module._buffers for name in _PACKED):
            self.report.left[report.FOREIGN] += self.paths[module]
        elif isinstance(module, Experts):
            self.report.left[report.CONVERTED] += self.paths[module]

    def is_part_of_an_adapter(self, path: str) -> bool:
        """As LoRA's two small layers are."""
        return any(BASE in module._modules and down[0] != BASE for module, down in _ancestors(self.model, path))

    def heads(self) -> set[Module]:
        getters = [getattr(module, "get_output_embeddings", None) for module in self.paths]
        roots = [getter() for getter in getters if getter]
        for name, child in self.model.named_children():
            if name in _HEADS or (name == "output" and is_linear(child)):
                roots.append(child)
        return {module for root in roots if isinstance(root, Module) for module in root.modules()}

    def obstacle(self, layer: Module) -> Reason | None:
        if isinstance(layer, Linear):
            return report.CONVERTED
        weight = layer._parameters.get("weight")
        is_narrow = weight is not None and not is_wide_float(weight)
        if is_narrow or any(hasattr(layer, name) for name in (*_PACKED, "quantization_scheme")):
            return report.FOREIGN
        if not _is_plain(layer):
            why = f"left alone, because it is a {type(layer).__name__}, which may compute something else"
            return Reason(why, "if not, swap it with torch_gemm.nn.Linear.from_float")
        if layer._forward_hooks or layer._forward_pre_hooks or hooks.has_foreign_forward(layer):
            return report.HOOKED
        if self.is_offloaded(layer):
            return report.OFFLOADED
        return None if type(weight) is Parameter else report.NO_PARAMETER

    def is_offloaded(self, module: Module) -> bool:
        above = (each for path in self.paths[module] for each, _ in _ancestors(self.model, path))
        return any(map(hooks.is_offloaded, (module, *above)))

    def swap(self, layer: Module) -> None:
        """Layers that share its weight go with it."""
        old = [other for other in self.holders[id(layer.weight)] if other in self.precisions]
        new = [self.converted(other) for other in old]
        for before, after in zip(old, new, strict=True):
            after.store("weight", new[0].weight)
            hooks.place_like(after, before)
            for path in self.paths.pop(before):
                self.model.set_submodule(path, after)
            del self.precisions[before]
            for parameter in before.parameters():
                self.holders[id(parameter)].remove(before)

    def converted(self, layer: Module) -> Any:
        precision = self.precisions[layer]
        options: Any = {"batch_invariant": self.batch_invariant, "group_size": self.group_size if precision else None}
        own = (extension.converted(layer, precision, options) for extension in self.extensions)
        return next(filter(None, own), None) or Linear.from_float(layer, precision, **options)
