"""`save_pretrained` writes a state dict, and a converted model's would load as another model.

So the method of transformers' and diffusers' models is wrapped. One that holds none of our layers passes through.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_gemm.convert.fused import JOINED, FusedMlp
from torch_gemm.formats import published
from torch_gemm.formats.base import Weight
from torch_gemm.nn.adapters import BASE
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.linear import Linear
from torch_gemm.pretrained import compressed_tensors, experts
from torch_gemm.pretrained.schemes import Settings


def correct_transformers(modeling_utils: Any) -> None:
    _wrap(modeling_utils.PreTrainedModel, is_transformers=True)


def correct_diffusers(modeling_utils: Any) -> None:
    _wrap(modeling_utils.ModelMixin, is_transformers=False)


def _wrap(base: Any, is_transformers: bool) -> None:
    own_method = base.save_pretrained

    @wraps(own_method)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        # With an adapter loaded, transformers saves that alone.
        if getattr(model, "_hf_peft_config_loaded", False) and is_transformers:
            return own_method(model, *arguments, **options)
        if not any(isinstance(module, (Linear, Experts)) for module in model.modules()):
            return own_method(model, *arguments, **options)
        rearranged = _rearranged_names(model) if is_transformers else []
        has_experts = any(isinstance(module, Experts) for module in model.modules())
        # Given compressed-tensors' config, transformers takes all that it rearranges, such as experts, for quantised.
        folder = _Folder(
            model, options.pop("state_dict", None), compresses=is_transformers and not rearranged and not has_experts
        )
        with ExitStack() as undo:
            vars(model)["state_dict"] = lambda: dict(folder.tensors)
            undo.callback(vars(model).pop, "state_dict")
            if folder.schemes:
                model.config.quantization_config = folder.quantization_config()
                undo.callback(delattr, model.config, "quantization_config")
            if any(re.search(name, f"{path}.weight") for name in rearranged for path in folder.quantized):
                options["save_original_format"] = False
            return own_method(model, *arguments, **options)

    base.save_pretrained = save_pretrained


class _Folder:
    """A model's tensors under its original's names. Making it writes nothing, and it raises what there is to raise."""

    def __init__(self, model: Any, given: dict[str, Tensor] | None, compresses: bool) -> None:
        self.model, self.tensors = model, model.state_dict()
        self.schemes: dict[str, Settings] = {}
        self.quantized: list[str] = []
        if given is not None and (given.keys() != self.tensors.keys() or not _same(given, self.tensors)):
            raise ValueError(
                "tgemm: state_dict differs from the converted model's. Load it into the model, and save that"
            )
        self.compresses = compresses and getattr(model.config, "quantization_config", None) is None
        for path, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, Linear):
                self._rewrite(path, layer)
            elif isinstance(layer, Experts) and layer.precision:
                self._rewrite_experts(path, layer)

    def quantization_config(self) -> Settings:
        layers = [path for path, module in self.model.named_modules() if isinstance(module, torch.nn.Linear)]
        in_floats = [path for path in layers if path not in self.schemes and f"{path}.weight" in self.tensors]
        return compressed_tensors.config_of(self.schemes, in_floats)

    def _rewrite(self, path: str, layer: Linear) -> None:
        parts = list(_parts_of(self.model, path, layer))
        if layer.precision is None and len(parts) == 1:
            return
        if layer.sharded or layer.weight.is_meta:
            raise ValueError(f"tgemm: {path} is sharded or offloaded, expected it whole. Save the model before that")
        for name in layer.state_dict(keep_vars=True):
            del self.tensors[f"{path}.{name}"]
        for part, weight, bias in parts:
            tensors = self._tensors_of(part, layer, weight) if layer.precision else {"weight": weight.values}
            for name, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
                copy = tensor.detach().to("cpu", copy=len(parts) > 1)
                self.tensors[f"{part}.{name}"] = copy.contiguous()

    def _rewrite_experts(self, path: str, layer: Experts) -> None:
        if layer.is_shard or layer.down_proj.is_meta:
            raise ValueError(f"tgemm: {path} is sharded or offloaded, expected it whole. Save the model before that")
        for name in (*layer.projections, *dict(layer.named_buffers(recurse=False))):
            self.tensors.pop(f"{path}.{name}", None)
        self.tensors |= {f"{path}.{name}": x.detach().cpu().contiguous() for name, x in experts.as_saved(layer).items()}

    def _tensors_of(self, path: str, layer: Linear, weight: Weight) -> dict[str, Tensor]:
        self.quantized.append(path)
        # compressed-tensors knows no Conv1D.
        if self.compresses and not layer.was_conv1d and (written := compressed_tensors.written(layer.format, weight)):
            self.schemes[path] = written.scheme
            return written.tensors
        # Others read the floats, and we the rest.
        values = layer.format.dequantize(weight).to(layer.input_dtype)
        stored = weight.by_name()
        if weight.group_size is not None:
            stored[published.GROUP_SIZE] = torch.tensor(weight.group_size, dtype=torch.int32)
        return {"weight": values.t() if layer.was_conv1d else values, **published.as_own(str(layer.precision), stored)}


def _parts_of(model: Module, path: str, layer: Linear) -> Iterator[tuple[str, Weight, Tensor | None]]:
    """The original's layers that this one stands for."""
    above, _, name = path.removesuffix(f".{BASE}").rpartition(".")
    owner = model.get_submodule(above)
    if name != JOINED or not isinstance(owner, FusedMlp) or owner._gate_and_up is None:
        yield path, layer._stored(), layer.bias
        return
    for i, half in enumerate(owner._gate_and_up):
        bias = None if layer.bias is None else layer.bias.chunk(2)[i]
        yield f"{above}.{owner._path_of_base(half)}".lstrip("."), layer._stored().half(i), bias


def _same(given: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    pairs = ((given[name].reshape(-1).view(torch.uint8), x.reshape(-1).view(torch.uint8)) for name, x in own.items())
    return all(theirs.to(ours.device).equal(ours) for theirs, ours in pairs)


def _rearranged_names(model: Any) -> list[str]:
    """Patterns of the weights that transformers splits or reorders into their publisher's form. Scales would not be."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    converters = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    return [name for each in converters for name in each.target_patterns]
