"""Swapping a model's linear layers for ours, in place."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_gemm.convert.fused import JOINED, replace_forward
from torch_gemm.convert.mlps import Mlp, find_mlps, has_hooks
from torch_gemm.convert.reads import weight_reader
from torch_gemm.formats import format_named
from torch_gemm.nn.linear import Linear, is_conv1d, is_linear
from torch_gemm.nn.loading import rehearse_loading

Model = TypeVar("Model", bound=Module)

logger = logging.getLogger("torch_gemm")

# Children of the model that are its output head, besides what a `get_output_embeddings` method gives.
_HEADS = {"lm_head", "head", "classifier", "score", "qa_outputs"}


def convert(
    model: Model,
    precision: str | None = None,
    *,
    filter: Callable[[str, Module], bool] | None = None,
    quantize_head: bool = False,
    batch_invariant: bool = False,
    group_size: int | None = None,
) -> Model:
    """Swap the model's `torch.nn.Linear` and `Conv1D` layers for `torch_gemm.nn.Linear`, and fuse its MLPs.

    It works in place, a layer at a time, and returns the model. What it leaves alone goes to the log `torch_gemm`.

    Args:
        precision: None keeps each weight's type. The others of `torch_gemm.nn.Linear` quantise it.
        filter: Takes a layer's name and the layer, and says whether to convert it.
        quantize_head: Quantise the output head too, unless its weight is tied to the embedding.
        batch_invariant: Give a row the same bits whatever other rows are in the batch.
        group_size: How many inputs share a scale of a low-bit weight, or 0 for all.
    """
    format_named(precision).checked_group_size(group_size)
    if is_linear(model):
        raise TypeError("tgemm: a single layer cannot be swapped in place. Use torch_gemm.nn.Linear.from_float")
    conversion = _Conversion(model, batch_invariant, group_size)
    conversion.choose_layers(precision, filter, quantize_head)
    mlps = conversion.choose_mlps()
    # Each step leaves a working model, so that running out of memory breaks nothing.
    firsts = [conversion.fuse(mlp) for mlp in mlps]
    while conversion.precisions:
        conversion.swap(next(iter(conversion.precisions)))
    for mlp, first in zip(mlps, firsts, strict=True):
        _link(mlp, first)
    model.register_load_state_dict_pre_hook(rehearse_loading)  # type: ignore[no-untyped-call]
    return model


def _link(mlp: Mlp, first: Linear) -> None:
    second = mlp.second and mlp.owner.get_submodule(mlp.second)
    if isinstance(second, Linear) and first.format.feeds and second.precision == first.precision:
        _remove(mlp.owner, mlp.dropouts)
        first.feed(second)


def _inputs_of(layer: Module) -> int:
    return cast(Tensor, layer.weight).size(0 if is_conv1d(layer) else 1)


def _remove(owner: Module, names: tuple[str, ...]) -> None:
    for name in names:
        owner.set_submodule(name, torch.nn.Identity().train(owner.training))


class _Conversion:
    """It forgets each layer as it swaps it, so that the old weight is freed."""

    def __init__(self, model: Module, batch_invariant: bool, group_size: int | None) -> None:
        self.model, self.batch_invariant, self.group_size = model, batch_invariant, group_size
        self.precisions: dict[Module, str | None] = {}
        self.paths: dict[Module, list[str]] = defaultdict(list)
        for path, module in model.named_modules(remove_duplicate=False):
            self.paths[module].append(path)
        self.holders: dict[int, list[Module]] = defaultdict(list)
        for module in self.paths:
            for parameter in module.parameters(recurse=False):
                self.holders[id(parameter)].append(module)

    def choose_layers(
        self, precision: str | None, filter: Callable[[str, Module], bool] | None, quantize_head: bool
    ) -> None:
        notes: dict[tuple[int, str], list[str]] = defaultdict(list)
        heads = set() if quantize_head else self.heads()
        for layer, paths in self.paths.items():
            if not is_linear(layer):
                continue
            if filter and not all(filter(path, layer) for path in paths):
                notes[logging.INFO, "left alone, as the filter asks"] += paths
            elif obstacle := self.obstacle(layer):
                notes[logging.WARNING, f"left alone, because {obstacle}"] += paths
            elif precision and layer in heads:
                notes[logging.INFO, "not quantised without quantize_head=True"] += paths
                self.precisions[layer] = None
            elif obstacle := format_named(precision).obstacle(_inputs_of(layer)):
                notes[logging.WARNING, f"not quantised, because {obstacle}"] += paths
                self.precisions[layer] = None
            else:
                self.precisions[layer] = precision

        # A weight is quantised only if all its holders need the same new one.
        forms = {layer: (chosen, is_conv1d(layer)) for layer, chosen in self.precisions.items() if chosen}
        for layer, form in forms.items():
            if any(forms.get(other) != form for other in self.sharers(layer)):
                notes[logging.WARNING, "not quantised, so that the weight stays tied"] += self.paths[layer]
                self.precisions[layer] = None
        for (level, note), paths in notes.items():
            logger.log(level, "tgemm: %s: %s", note, ", ".join(paths))

    def heads(self) -> set[Module]:
        getters = [getattr(module, "get_output_embeddings", None) for module in self.paths]
        roots = [getter() for getter in getters if getter]
        for name, child in self.model.named_children():
            if name in _HEADS or (name == "output" and is_linear(child)):
                roots.append(child)
        return {module for root in roots if isinstance(root, Module) for module in root.modules()}

    def obstacle(self, layer: Module) -> str | None:
        if isinstance(layer, Linear):
            return "it is converted already"
        for path in self.paths[layer]:
            if reader := weight_reader(self.model, path):
                return f"{reader} reads its weight"
        if type(layer) is not torch.nn.Linear and not is_conv1d(layer):
            return f"it is a {type(layer).__name__}, which may compute something else"
        if has_hooks(layer):
            return "it has hooks, or a forward of its own"
        weight = layer._parameters.get("weight")
        if type(weight) is not Parameter or not weight.is_floating_point() or weight.element_size() == 1:
            return "its weight is no plain parameter of a 16-, 32- or 64-bit float type"
        return None

    def sharers(self, layer: Module) -> list[Module]:
        return self.holders[id(layer.weight)]

    def choose_mlps(self) -> list[Mlp]:
        free = {layer for layer in self.precisions if self.can_change_its_result(layer)}
        mlps = []
        for paths in self.paths.values():
            found = [list(find_mlps(self.model, path, free)) for path in paths]
            mlps += [mlp for mlp in found[0] if all(mlp in others for others in found) and self.can_join(mlp)]
            free -= {mlp.owner.get_submodule(mlp.first) for mlp in found[0]}
        return mlps

    def can_change_its_result(self, layer: Module) -> bool:
        """Whether one attribute of one module leads to the layer and its weight."""
        places = {
            (self.model.get_submodule(path.rpartition(".")[0]), path.split(".")[-1]) for path in self.paths[layer]
        }
        return len(places) == 1 and len(self.sharers(layer)) == 1

    def can_join(self, mlp: Mlp) -> bool:
        if mlp.up is None:
            return True
        halves = [mlp.owner.get_submodule(name) for name in (mlp.first, mlp.up)]
        gate, up = (
            [self.precisions[half], *((tensor.shape, tensor.dtype, tensor.device) for tensor in half.parameters())]
            for half in halves
        )
        return gate == up and not hasattr(mlp.owner, JOINED) and not any(map(is_conv1d, halves))

    def fuse(self, mlp: Mlp) -> Linear:
        owner, name = mlp.owner, mlp.first
        first = owner.get_submodule(name)
        if mlp.up is None:
            fused = self.converted(first, mlp.activation)
        else:
            up = owner.get_submodule(mlp.up)
            fused = Linear.join(self.converted(first), self.converted(up), mlp.activation)
            self.forget(up)
            name = JOINED
            modules = {JOINED if key == mlp.first else key: child for key, child in owner._modules.items()}
            owner._modules = {key: child for key, child in modules.items() if key != mlp.up}
        self.forget(first)
        owner.set_submodule(name, fused)
        _remove(owner, mlp.absorbed)
        if mlp.rest_of_forward is not None:
            replace_forward(owner, (name, *mlp.rest_of_forward), (mlp.first, mlp.up) if mlp.up else None)
        return fused

    def swap(self, layer: Module) -> None:
        """Layers that share its weight go with it."""
        old = [other for other in self.sharers(layer) if other in self.precisions]
        new = [self.converted(other) for other in old]
        for before, after in zip(old, new, strict=True):
            after.weight = new[0].weight
            for path in self.paths[before]:
                self.model.set_submodule(path, after)
        for before in old:
            self.forget(before)

    def converted(self, layer: Module, activation: str | None = None) -> Linear:
        precision = self.precisions[layer]
        group_size = self.group_size if precision else None
        return Linear.from_float(
            layer, precision, activation=activation, batch_invariant=self.batch_invariant, group_size=group_size
        )

    def forget(self, layer: Module) -> None:
        del self.precisions[layer], self.paths[layer]
        for parameter in layer.parameters():
            self.holders[id(parameter)].remove(layer)
