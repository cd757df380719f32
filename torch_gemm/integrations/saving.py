"""`save_pretrained` writes a state dict, and a converted model's would load as another model.

So the method of transformers' and diffusers' models is wrapped. One that holds none of our layers passes through.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from torch_gemm.checkpoints import compressed_tensors, published
from torch_gemm.checkpoints.schemes import Settings
from torch_gemm.checkpoints.state_dicts import VERSION, tensors_of
from torch_gemm.formats.base import Weight
from torch_gemm.nn.experts import Experts
from torch_gemm.nn.halves import Half
from torch_gemm.nn.linear import LinearFromConv1D, LinearLayer
from torch_gemm.nn.module import Quantizable


def wrap_save_pretrained(base: Any, rearranged_names: Callable[[Any], list[str]] | None = None) -> None:
    """A library that gives `rearranged_names` also reads compressed-tensors' format."""
    own_method = base.save_pretrained

    @wraps(own_method)
    def save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
        # With an adapter loaded, transformers saves that alone.
        saves_adapter = getattr(model, "_hf_peft_config_loaded", False) and rearranged_names
        if saves_adapter or not any(isinstance(module, Quantizable) for module in model.modules()):
            return own_method(model, *arguments, **options)
        rearranged = rearranged_names(model) if rearranged_names else []
        has_experts = any(isinstance(module, Experts) for module in model.modules())
        # Given compressed-tensors' config, transformers takes all that it rearranges, such as experts, for quantised.
        compresses = bool(rearranged_names) and not rearranged and not has_experts
        folder = _Folder(model, options.pop("state_dict", None), compresses)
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
        modules = list(model.named_modules(remove_duplicate=False))
        self.halves = [(path, half) for path, half in modules if isinstance(half, Half)]
        for path, layer in modules:
            if isinstance(layer, LinearLayer):
                self._rewrite(path, layer)
            elif isinstance(layer, Experts) and layer.precision:
                self._rewrite_experts(path, layer)

    def quantization_config(self) -> Settings:
        layers = [path for path, module in self.model.named_modules() if isinstance(module, torch.nn.Linear)]
        in_floats = [path for path in layers if path not in self.schemes and f"{path}.weight" in self.tensors]
        return compressed_tensors.config_of(self.schemes, in_floats)

    def _rewrite(self, path: str, layer: LinearLayer) -> None:
        parts = list(self._parts_of(path, layer))
        if layer.precision is None and parts[0][0] == path:
            return
        if layer.sharded or layer.weight.is_meta:
            raise ValueError(f"tgemm: {path} is sharded or offloaded, expected it whole. Save the model before that")
        for name in (*layer.as_saved("weight"), "bias"):
            self.tensors.pop(f"{path}.{name}", None)
        for part, weight, bias in parts:
            tensors = self._tensors_of(part, layer, weight) if layer.precision else {"weight": weight.values}
            for name, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
                self.tensors[f"{part}.{name}"] = tensor.detach().to("cpu", copy=part != path).contiguous()

    def _parts_of(self, path: str, layer: LinearLayer) -> Iterator[tuple[str, Weight, Tensor | None]]:
        """The original's layers that this one stands for."""
        halves = [(part, half.is_up) for part, half in self.halves if half.joined is layer]
        if not halves:
            yield path, layer.stored()[1], layer.bias
        for part, is_up in halves:
            yield part, layer.stored()[1].half(is_up), None if layer.bias is None else layer.bias.chunk(2)[is_up]

    def _rewrite_experts(self, path: str, layer: Experts) -> None:
        """Others read the floats, under the original's names, and we the rest."""
        if getattr(layer, "is_shard", False) or layer.down_proj.is_meta:
            raise ValueError(f"tgemm: {path} is sharded or offloaded, expected it whole. Save the model before that")
        own = {key: tensor for name in layer.weight_names for key, tensor in layer.as_saved(name).items()}
        for name in own:
            del self.tensors[f"{path}.{name}"]
        del own[VERSION]
        floats = {name: getattr(layer, name).cpu().dequantized() for name in layer.weight_names}
        tensors = floats | published.as_own(str(layer.precision), own)
        self.tensors |= {f"{path}.{name}": tensor.cpu().contiguous() for name, tensor in tensors.items()}

    def _tensors_of(self, path: str, layer: LinearLayer, weight: Weight) -> dict[str, Tensor]:
        self.quantized.append(path)
        is_conv1d = layer.transposed or isinstance(layer, LinearFromConv1D)  # which compressed-tensors does not know
        if self.compresses and not is_conv1d and (written := compressed_tensors.written(layer.format, weight)):
            self.schemes[path] = written.scheme
            return written.tensors
        # Others read the floats, and we the rest.
        values = layer.format.dequantize(weight).to(layer.input_dtype)
        stored = {name: tensor for name, tensor in tensors_of(weight).items() if name != VERSION}
        return {"weight": values.t() if is_conv1d else values, **published.as_own(str(layer.precision), stored)}


def _same(given: dict[str, Tensor], own: dict[str, Tensor]) -> bool:
    pairs = ((given[name].reshape(-1).view(torch.uint8), x.reshape(-1).view(torch.uint8)) for name, x in own.items())
    return all(theirs.to(ours.device).equal(ours) for theirs, ours in pairs)
