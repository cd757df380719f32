"""Swapping a model's linear layers for ours, in place."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_gemm.convert import experts, hooks
from torch_gemm.convert.fusion import fuse_mlps
from torch_gemm.convert.reads import ancestors, weight_reader
from torch_gemm.convert.report import Reason, Report
from torch_gemm.formats import format_named
from torch_gemm.formats.base import is_wide_float
from torch_gemm.nn import Experts, adapters
from torch_gemm.nn.halves import Half
from torch_gemm.nn.linear import Linear, is_conv1d, is_linear, shape_of
from torch_gemm.nn.loading import rehearse_loading

Model = TypeVar("Model", bound=Module)
Filter = Callable[[str, Module], bool]

# Children of the model that are its output head, besides what a `get_output_embeddings` method gives.
_HEADS = {"lm_head", "head", "classifier", "score", "qa_outputs"}
# What other libraries' quantised layers call their weight.
_PACKED = ("qweight", "weight_packed", "W_q")

_FILTERED = Reason("left alone, as the filter asks", level=logging.INFO)
_HEAD = Reason("not quantised, as the output head", "pass quantize_head=True", logging.INFO)
TIED = Reason("not quantised, so that the weight stays tied")
_CONVERTED = Reason("left alone, because it is converted already")
_HOOKED = Reason("left alone, because it has hooks, or a forward of its own", "add them after convert")
_OFFLOADED = Reason("left alone, because accelerate offloads it", "load with torch_gemm.from_pretrained")
_FOREIGN = Reason("left alone, because another library quantised it", "load with torch_gemm.from_pretrained")
_NO_PARAMETER = Reason("left alone, because its weight is no plain parameter of a 16-, 32- or 64-bit float type")
_ROUTER = Reason("not quantised, as a router", level=logging.INFO)
_OTHER_EXPERTS = Reason(
    "left alone, because these experts lack transformers' usual interface", "build torch_gemm.nn.Experts from them"
)
_ADAPTED = Reason("not quantised, because an adapter changes the experts' weights", "merge it first")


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
    if is_linear(model):
        raise TypeError("tgemm: a single layer cannot be swapped in place. Use torch_gemm.nn.Linear.from_float")
    conversion = Conversion(model, batch_invariant, group_size)
    conversion.choose_layers(precision, filter, quantize_head)
    conversion.finish(fuse)
    conversion.report.log(precision)
    return model


def weights_of_experts(module: Module) -> int:
    return sum(getattr(module, name).numel() for name in experts.projections_of(module))


def _is_falcon_s(layer: Module) -> bool:
    """It adds the bias after the product is rounded, and is otherwise a `torch.nn.Linear`."""
    return type(layer).__name__ == "FalconLinear" and type(layer).__module__.startswith("transformers.")


class Conversion:
    """It forgets each layer as it swaps it, so that the old weight is freed."""

    def __init__(self, model: Module, batch_invariant: bool, group_size: int | None) -> None:
        self.model, self.batch_invariant, self.group_size = model, batch_invariant, group_size
        self.report = Report(model)
        self.new_layers: set[Module] = set()
        self.precisions: dict[Module, str | None] = {}
        self.routers: dict[Module, str] = {}  # with the precision that they did not get
        self.experts: dict[Module, str | None] = {}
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
            if paths != [""] and experts.holds_experts(layer):
                self.choose_experts(layer, precision, filter)
            elif not is_linear(layer) or isinstance(layer, Half) or self.is_part_of_an_adapter(paths[0]):
                self.note_other_weights(layer)
            elif filter and not all(filter(path, layer) for path in paths):
                left[_FILTERED] += paths
            elif reason := self.obstacle(layer):
                left[_ROUTER if experts.is_router(self.model, paths[0]) else reason] += paths
            elif precision and experts.is_router(self.model, paths[0]):
                left[_ROUTER] += paths
                self.precisions[layer], self.routers[layer] = None, precision
            elif precision and layer in heads:
                left[_HEAD] += paths
                self.precisions[layer] = None
            elif obstacle := format_named(precision).obstacle(shape_of(layer)[1]):
                left[Reason(f"not quantised, because {obstacle}")] += paths
                self.precisions[layer] = None
            else:
                self.precisions[layer] = precision

        # A weight is quantised only if all its holders need the same new one.
        forms = {layer: (chosen, is_conv1d(layer)) for layer, chosen in self.precisions.items() if chosen}
        for layer, form in forms.items():
            if any(forms.get(other) != form for other in self.sharers(layer)):
                left[TIED] += self.paths[layer]
                self.precisions[layer] = None
        taken = {layer.weight for layer, chosen in self.precisions.items() if chosen == precision}
        self.report.taken = sum(cast(Tensor, weight).numel() for weight in taken)
        self.report.taken += sum(
            weights_of_experts(each) for each, chosen in self.experts.items() if chosen == precision
        )

    def choose_experts(self, module: Module, precision: str | None, filter: Filter | None) -> None:
        paths, left = self.paths[module], self.report.left
        if filter and not all(filter(path, module) for path in paths):
            left[_FILTERED] += paths
            return
        if reason := self.obstacle_of_experts(module):
            left[reason] += paths
            return
        inputs = [weight.values.size(2) for weight, _ in experts.float_projections(module)]
        obstacles = [obstacle for size in inputs if (obstacle := format_named(precision).obstacle(size))]
        holders = (
            other for name in experts.projections_of(module) for other in self.holders[id(getattr(module, name))]
        )
        if obstacles:
            reason = Reason(f"not quantised, because {obstacles[0]}")
        elif precision and any(other is not module for other in holders):
            reason = TIED
        elif precision and paths[0].endswith(adapters.BASE):
            reason = _ADAPTED
        if reason:
            left[reason] += paths
        self.experts[module] = None if reason else precision

    def obstacle_of_experts(self, module: Module) -> Reason | None:
        weights = [module._parameters.get(name) for name in experts.projections_of(module)]
        if not all(weight is not None and weight.dim() == 3 and is_wide_float(weight) for weight in weights):
            return _FOREIGN
        parents = [type(self.parent_of(path)).__name__ for path in self.paths[module]]
        if getattr(module, "has_post_expert_norm", False) or (
            experts.is_llama4(module) and set(parents) != {"Llama4TextMoe"}
        ):
            return _OTHER_EXPERTS
        # transformers' own wrappers spread the experts over several GPUs.
        is_spread = getattr(module.forward, "__module__", "").startswith("transformers.") and not experts.is_llama4(
            module
        )
        if hooks.has_foreign_forward(module) and not is_spread:
            return _HOOKED
        return _OFFLOADED if any(hooks.is_offloaded(above) for above in self.around(module)) else None

    def parent_of(self, path: str) -> Module:
        return self.model.get_submodule(path.rpartition(".")[0])

    def finish(self, fuse: bool) -> None:
        # Each step leaves a working model, so that running out of memory breaks nothing.
        while self.precisions:
            self.swap(next(iter(self.precisions)))
        for module, precision in self.experts.items():
            experts.take_experts(module, precision, self.group_size, self.batch_invariant)
        self.route_llama4()
        if fuse:
            fuse_mlps(self.model, self.new_layers)
        self.model.register_load_state_dict_pre_hook(rehearse_loading)

    def route_llama4(self) -> None:
        for module in self.model.modules():
            if type(module).__name__ == "Llama4TextMoe" and isinstance(module.experts, Experts):
                from torch_gemm.convert.llama4 import RoutedLlama4Moe  # it imports transformers

                hooks.change_class(module, RoutedLlama4Moe)

    def note_other_weights(self, module: Module) -> None:
        tensors = {**module._parameters, **module._buffers}
        is_stacked = any(tensor is not None and tensor.dim() == 3 for tensor in tensors.values())
        if any(name in tensors for name in _PACKED):
            self.report.left[_FOREIGN] += self.paths[module]
        elif isinstance(module, Experts):
            self.report.left[_CONVERTED] += self.paths[module]
        elif is_stacked and "expert" in type(module).__name__.lower():
            self.report.left[_OTHER_EXPERTS] += self.paths[module]

    def is_part_of_an_adapter(self, path: str) -> bool:
        """As LoRA's two small layers are."""
        above = ancestors(self.model, path)
        return any(adapters.calls_its_base(module) and down != [adapters.BASE] for module, down in above)

    def heads(self) -> set[Module]:
        getters = [getattr(module, "get_output_embeddings", None) for module in self.paths]
        roots = [getter() for getter in getters if getter]
        for name, child in self.model.named_children():
            if name in _HEADS or (name == "output" and is_linear(child)):
                roots.append(child)
        return {module for root in roots if isinstance(root, Module) for module in root.modules()}

    def obstacle(self, layer: Module) -> Reason | None:
        if isinstance(layer, Linear):
            return _CONVERTED
        weight = layer._parameters.get("weight")
        is_narrow = weight is not None and not is_wide_float(weight)
        if is_narrow or any(hasattr(layer, name) for name in (*_PACKED, "quantization_scheme")):
            return _FOREIGN
        for path in self.paths[layer]:
            if reader := weight_reader(self.model, path):
                return Reason(f"left alone, because {reader} reads its weight")
        if type(layer) is not torch.nn.Linear and not is_conv1d(layer) and not _is_falcon_s(layer):
            why = f"left alone, because it is a {type(layer).__name__}, which may compute something else"
            return Reason(why, "if not, swap it with torch_gemm.nn.Linear.from_float")
        if layer._forward_hooks or layer._forward_pre_hooks or hooks.has_foreign_forward(layer):
            return _HOOKED
        if any(hooks.is_offloaded(above) for above in self.around(layer)):
            return _OFFLOADED
        return None if type(weight) is Parameter else _NO_PARAMETER

    def around(self, layer: Module) -> list[Module]:
        return [layer, *(above for path in self.paths[layer] for above, _ in ancestors(self.model, path))]

    def sharers(self, layer: Module) -> list[Module]:
        return self.holders[id(layer.weight)]

    def swap(self, layer: Module) -> None:
        """Layers that share its weight go with it."""
        old = [other for other in self.sharers(layer) if other in self.precisions]
        new = [self.converted(other) for other in old]
        for before, after in zip(old, new, strict=True):
            after.weight = new[0].weight
            self.put(after, before)

    def converted(self, layer: Module) -> Linear:
        precision = self.precisions[layer]
        group_size = self.group_size if precision else None
        return Linear.from_float(layer, precision, batch_invariant=self.batch_invariant, group_size=group_size)

    def put(self, new: Linear, old: Module) -> None:
        hooks.place_like(new, old)
        if new.precision and not is_conv1d(old) and self.was_left(old):
            new.was_left = True
        if old in self.routers:
            new.released_precision = self.routers[old]
        for path in self.paths[old]:
            self.model.set_submodule(path, new)
        self.new_layers.add(new)
        self.forget(old)

    def was_left(self, layer: Module) -> bool:
        readers = [weight_reader(self.model, path, in_any_method=True) for path in self.paths[layer]]
        return any(readers) or _is_falcon_s(layer) or "forward" in vars(layer)

    def forget(self, layer: Module) -> None:
        del self.precisions[layer], self.paths[layer]
        for parameter in layer.parameters():
            self.holders[id(parameter)].remove(layer)
