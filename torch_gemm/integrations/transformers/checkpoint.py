"""Which of a model's layers a checkpoint holds in a quantised form, from its files' headers alone."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor
from torch.nn import Module
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from torch_gemm.checkpoints import published
from torch_gemm.formats.base import is_wide_float
from torch_gemm.integrations.transformers.experts import holds_experts
from torch_gemm.nn.linear import is_linear

# How the names of a quantised tensor and its companions end.
_QUANTISED = ("qweight", "qzeros", "scales", "_packed", "_blocks", "weight_scale", "_scale_inv", "weight_zero_point")


Stored = dict[str, dict[str, Tensor]]


class Quantized(NamedTuple):
    """By each layer's path, its tensors on the meta device."""

    linear: Stored
    experts: Stored


def quantized_layers(model: Any, files: list[str], key_mapping: dict[str, str] | None) -> Quantized:
    """Any other quantised tensor is refused."""
    names = _Names(model, key_mapping)
    own, layers, modules = names.own, {}, _headers(files)
    experts = _take_experts(modules, model, names)
    for stored_path, tensors in modules.items():
        if "format_version" in tensors or (stored_path.endswith(".gate_up_proj") and not names.has(stored_path)):
            raise ValueError(
                f"tgemm: {stored_path} is as a converted model's state_dict has it, which release 0.1.0 saved. Build "
                "the model, convert it with the same arguments, and call load_state_dict"
            )
        target, is_rearranged = names.of(f"{stored_path}.weight")
        path = target.removesuffix(".weight")
        if target in own and path != target and not is_rearranged and is_linear(model.get_submodule(path)):
            # A subclass may have more parameters.
            if _is_quantized(
                {name: x for name, x in tensors.items() if name == "weight" or f"{path}.{name}" not in own}
            ):
                layers[path] = tensors
            continue
        for name, tensor in tensors.items():
            key = f"{stored_path}.{name}".lstrip(".")
            target, _ = names.of(key)
            is_narrowed = target in own and own[target].is_floating_point() and not is_wide_float(tensor)
            if is_narrowed or (target not in own and name.endswith(_QUANTISED) and _is_for(model, target)):
                what = "experts of this layout" if "expert" in key else "tensors outside plain linear layers"
                raise ValueError(f"tgemm: the checkpoint has {key}, and quantised {what} are not supported")
    return Quantized(layers, experts)


def _take_experts(modules: Stored, model: Module, names: "_Names") -> Stored:
    """If any are quantised, the float ones come too, as transformers then joins none of them."""
    paths = {path for path, module in model.named_modules() if holds_experts(module)}
    found: Stored = defaultdict(dict)
    sources, any_quantized = [], False
    for stored_path, tensors in modules.items():
        above, below = (
            match.groups() if (match := re.fullmatch(r"(.*)\.(\d+\.\w+)", stored_path)) else (stored_path, "")
        )
        if (path := names.of_module(above, "down_proj")) in paths:
            found[path] |= {f"{below}.{name}".lstrip("."): tensor for name, tensor in tensors.items()}
            sources.append(stored_path)
            stacked = any(name.endswith("_blocks") or name.startswith(published.OWN) for name in tensors)
            any_quantized |= _is_quantized(tensors) if below else stacked
    for stored_path in sources if any_quantized else ():
        del modules[stored_path]
    return dict(found) if any_quantized else {}


class _Names:
    """transformers' way from a checkpoint's names to the model's."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None) -> None:
        conversions = get_model_conversion_mapping(model, key_mapping)
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.prefix, self.own = model.base_model_prefix, model.state_dict()

    def of(self, key: str) -> tuple[str, bool]:
        """And whether the tensor is split, joined or reordered on the way."""
        name, converter = rename_source_key(key, self.renamings, self.converters, self.prefix, self.own)
        return (key, False) if name not in self.own and key in self.own else (name, converter is not None)

    def of_module(self, path: str, parameter: str) -> str:
        """One that has this parameter in the model, whatever it has in the checkpoint."""
        name, _ = rename_source_key(f"{path}.{parameter}", self.renamings, [], self.prefix, self.own)
        return str(name).removesuffix(f".{parameter}")

    def has(self, path: str) -> bool:
        return self.of(f"{path}.weight")[0] in self.own


def _headers(files: list[str]) -> dict[str, dict[str, Tensor]]:
    """By the path of the module that holds them."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in (file for file in files if str(file).endswith((".safetensors", ".bin"))):
        try:
            tensors = load_state_dict(file, map_location="meta")
        except SafetensorError as error:
            raise ValueError(f"tgemm: {file} is damaged: {error}") from None
        for key, tensor in tensors.items():
            path, _, name = key.rpartition(".")
            modules[path][name] = tensor
    return modules


def _is_quantized(tensors: dict[str, Tensor]) -> bool:
    own = published.with_own_names(tensors)
    return bool(own.keys() - {"weight", "bias"}) or ("weight" in own and not is_wide_float(own["weight"]))


def _is_for(model: Module, key: str) -> bool:
    """Whether a tensor with no place in the model belongs to one of its parts, and not to a layer that it lacks."""
    *path, _ = key.split(".")
    for name in path:
        if (child := model._modules.get(name)) is None:
            return "expert" in type(model).__name__.lower() or any(x is not None for x in model._parameters.values())
        model = child
    return True
