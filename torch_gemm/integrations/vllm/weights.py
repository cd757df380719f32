"""From the tensors that vLLM's own methods create and load to one of our weights, and its place in vLLM's layer."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_gemm.checkpoints.layers import spread_scales_of_parts
from torch_gemm.checkpoints.reading import read_published
from torch_gemm.checkpoints.state_dicts import form_of
from torch_gemm.formats.base import STORED_NAMES, Format, Weight
from torch_gemm.ops.calls import SCALE_BLOCK

# vLLM's mark on a layer whose weights are processed. Reloading them takes it away.
PROCESSED = "_already_called_process_weights_after_loading"

# The names of a weight's values. vLLM's LoRA looks for them, so they stay.
_VALUES = ("weight", "weight_packed", "qweight")
_SAME_FOR_ALL_PARTS = {"weight_shape", "g_idx", "weight_g_idx"}
_FIRST_PARTS = (None, 0, "q", "w1", "w2")


def load_shared_tensors_once(layer: torch.nn.Module) -> None:
    """In reloading, vLLM counts elements to know when a layer is whole. One that each part brings ends it early."""

    def once(loader: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(loader)
        def load(*args: Any, **kwargs: Any) -> Any:
            given = signature(loader).bind(*args, **kwargs).arguments
            part = given.get("shard_id", given.get("loaded_shard_id"))
            return loader(*args, **kwargs) if part in _FIRST_PARTS or isinstance(part, tuple) else True

        return load

    parameters: Any = layer.named_parameters(recurse=False)
    for name, parameter in parameters:
        if name.removeprefix("w13_") in _SAME_FOR_ALL_PARTS:
            parameter.weight_loader = once(parameter.weight_loader)


def _refuse_loading(expert_map: Tensor | None, *_: Any, expert_id: int = 0, **__: Any) -> bool:
    if expert_map is not None and expert_map[expert_id] < 0:
        return False  # it is another rank's
    raise RuntimeError("tgemm: the layer's weights are repacked and cannot be written in place. Call reload_weights")


class Source(NamedTuple):
    """What a method of vLLM's knows of its tensors, beside their shapes."""

    kind: str
    settings: Any

    @classmethod
    def of(cls, method: Any, layer: Any) -> "Source":
        if type(method).__name__ == "CompressedTensorsLinearMethod":
            method = layer.scheme
        elif type(method).__name__ == "INCLinearMethod":
            inner = (getattr(method.scheme, name, None) for name in ("inner_method", "linear_method"))
            method = next(filter(None, inner), method.scheme)
        is_apart = type(method).__name__.startswith(("AutoGPTQ", "AutoAWQ"))
        return cls(type(method).__name__, method.quant_config if is_apart else method)

    @property
    def reorders_inputs(self) -> bool:
        says = {name: getattr(self.settings, name, None) for name in ("desc_act", "has_g_idx", "actorder")}
        return bool(says["desc_act"] or says["has_g_idx"] or says["actorder"] == "group")

    def read(
        self, given: dict[str, Tensor], parts: Sequence[int], inputs: int, dtype: torch.dtype
    ) -> tuple[Format, Weight]:
        """`parts` has the rows of each of the checkpoint's layers that vLLM has joined. It raises `ValueError`."""
        tensors, rows = dict(given), sum(parts)
        if self.kind.startswith("AutoGPTQ"):
            # vLLM takes only symmetric ones, whose bytes are compressed-tensors' transposed.
            if not self.settings.is_sym:
                raise ValueError("tgemm: it is asymmetric GPTQ")
            del tensors["qzeros"]
            tensors["weight_packed"], tensors["weight_scale"] = tensors.pop("qweight").t(), tensors.pop("scales").t()
        for name in ("weight_shape", "g_idx_sort_indices", *("g_idx", "weight_g_idx") * (not self.reorders_inputs)):
            tensors.pop(name, None)
        if "weight_packed" in tensors:
            tensors["weight_shape"] = torch.tensor([rows, inputs], device="cpu")
        spread_scales_of_parts(tensors, parts)
        block = getattr(self.settings, "weight_block_size", None)
        if block and (list(block) != [SCALE_BLOCK] * 2 or any(part % SCALE_BLOCK for part in parts[:-1])):
            raise ValueError(f"tgemm: its scales are for blocks of {block}, in parts of {parts[0]} rows")

        precision = "fp8_weight" if self.kind == "CompressedTensorsW8A16Fp8" else None
        is_integer = "qweight" in given or ("weight_packed" in given and given["weight_packed"].dtype == torch.int32)
        format, weight = read_published(tensors, precision, self.settings.group_size if is_integer else None, None)
        if (found := [len(weight.values), format.inputs_of(weight)]) != [rows, inputs]:
            raise ValueError(f"tgemm: its tensors hold a weight of {found}, not of {[rows, inputs]}")
        return format, format.fit(weight, dtype, gated=False)


class Place:
    """The parameters of a layer that hold a weight. Reloading and sleeping keep only what is registered."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self.names: tuple[str | None, ...] = ()
        self.group_size: int | None = None
        self.form: dict[str, Any] = {}

    def loaded(self, layer: torch.nn.Module) -> dict[str, Any]:
        """The parameters as vLLM has loaded them, without the prefix or the bias."""
        found = dict(layer.named_parameters(recurse=False))
        own = {name.removeprefix(self.prefix): x for name, x in found.items() if name.startswith(self.prefix)}
        return {name: parameter for name, parameter in own.items() if name != "bias"}

    def store(self, layer: torch.nn.Module, weight: Weight) -> None:
        """In place of the loaded parameters."""
        if self.form and self.form != form_of(weight):
            raise RuntimeError(f"tgemm: the reloaded weight is {form_of(weight)}, expected the first one's {self.form}")
        loaded = self.loaded(layer)
        names = next(name for name in _VALUES if name in loaded), *STORED_NAMES[1:]
        self.names = tuple(None if x is None else self.prefix + name for name, x in zip(names, weight, strict=False))
        self.group_size, self.form = weight.group_size, form_of(weight)
        # In reloading, vLLM still looks up what a layer does not need once it is done, so the old names stay.
        tensors: dict[Any, Any] = {self.prefix + name: weight.values.new_empty(0) for name in loaded}
        tensors |= {name: x for name, x in zip(self.names, weight, strict=False) if name}
        for name in tensors.keys() - {self.prefix + name for name in _SAME_FOR_ALL_PARTS}:
            parameter: Any = torch.nn.Parameter(tensors[name], requires_grad=False)
            parameter.weight_loader = partial(_refuse_loading, getattr(layer, "expert_map", None))
            setattr(layer, name, parameter)

    def weight(self, layer: torch.nn.Module) -> Weight:
        fields: list[Any] = [None if name is None else getattr(layer, name) for name in self.names]
        return Weight(*fields, self.group_size)  # type: ignore[call-arg]
