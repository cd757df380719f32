"""A checkpoint's files: which weights they hold in a quantised form, and what their side files say."""

import json
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from torch_gemm.checkpoints import published
from torch_gemm.checkpoints.layers import INPUT_FACTOR
from torch_gemm.checkpoints.schemes import OWN_METHOD, Scheme, Settings, scheme_of
from torch_gemm.formats.base import is_wide_float

# With the method that writes each, where the file does not name it.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
SIDE_FILES["quantization_config.json"] = "gptq"
_MUST_AGREE = ("bits", "group_size", "checkpoint_format", "format", "packing_format", "quant_algo")

# Beside a weight, any of these shows that it is quantised.
_MARKS = {"qweight", "qzeros", "scales", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"}
_MARKS |= {INPUT_FACTOR, f"{published.OWN}precision"}
# Parameters that stack all experts. Their companions' suffixes, and the names that those have for a linear layer.
_STACKS = ("gate_up_proj", "up_proj", "down_proj")
_SUFFIXES = {"": "weight", "_blocks": "weight_packed", "_packed": "weight_packed", "_scale_inv": "weight_scale_inv"}
_SUFFIXES |= dict.fromkeys(("_scale", "_scales"), "weight_scale")


class StoredWeight(NamedTuple):
    """`key` is the name that it would have in floats. `keys` has those of its tensors in the files."""

    key: str
    tensors: dict[str, Tensor]
    keys: list[str]


class Checkpoint:
    """Its tensors map the files, and are read only as they are used."""

    def __init__(self, files: Sequence[str], settings: Any, side_file: Callable[[str], str | None]) -> None:
        self.modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for file in map(str, files):
            for key, tensor in _tensors_in(file).items():
                path, _, name = key.rpartition(".")
                self.modules[path][name] = tensor
        self.scheme: Scheme = scheme_of(settings)
        is_marked = any(_MARKS & tensors.keys() for tensors in self.modules.values())
        if is_marked and self.scheme.method not in ("compressed-tensors", OWN_METHOD):
            self.scheme = scheme_of(_with_side_files(settings, side_file))

    def take_unused(self, has: Callable[[str], bool]) -> dict[str, Tensor]:
        """Static scales of inputs and of the KV cache, by their keys. `has` says whether the model has a key."""
        unused = {}
        for path, tensors in self.modules.items():
            for name in [name for name in tensors if _is_unused(name) and not has(f"{path}.{name}")]:
                unused[f"{path}.{name}"] = tensors.pop(name).clone()
        return unused

    def quantized_weights(self, has: Callable[[str], bool], is_in_model: Callable[[str], bool]) -> list[StoredWeight]:
        """`is_in_model` takes a module's path. What belongs to none, as a layer for speculation, is left alone."""
        weights: dict[str, StoredWeight] = {}
        strays = {}
        for path, tensors in self.modules.items():
            is_joined = path.endswith(".gate_up_proj") and has(f"{path.removesuffix('up_proj')}proj.weight")
            if "format_version" in tensors or (is_joined and not has(f"{path}.weight")):
                raise ValueError(
                    f"tgemm: {path} is as a converted model's state_dict has it. Build the model, convert it with the "
                    "same arguments, and call load_state_dict"
                )
            others = {name: x for name, x in tensors.items() if name != "weight" and not has(f"{path}.{name}")}
            if stacks := [name for name in _STACKS if _is_stack(name, tensors) and has(f"{path}.{name}")]:
                weights |= {f"{path}.{name}": _stack(path, name, tensors, name == stacks[0]) for name in stacks}
            elif not (_MARKS & others.keys() or self._is_narrow(tensors.get("weight"), others)):
                continue
            elif has(f"{path}.weight"):
                own = others | {name: x for name, x in tensors.items() if name == "weight"}
                keys = [f"{path}.{name}" for name in own]
                named = {"weight_scale" if name == "scale" else name: x for name, x in own.items()}
                weights[f"{path}.weight"] = StoredWeight(f"{path}.weight", named, keys)
            elif is_in_model(path):
                strays[path] = others or tensors
        for path, tensors in strays.items():
            _fold_into_next_layer(path, tensors, list(weights.values()))
        return list(weights.values())

    def float_weights(self) -> list[StoredWeight]:
        tensors = {f"{path}.weight": own["weight"] for path, own in self.modules.items() if "weight" in own}
        return [StoredWeight(key, {"weight": x}, [key]) for key, x in tensors.items()]

    def _is_narrow(self, weight: Tensor | None, others: dict[str, Tensor]) -> bool:
        """Without a config or a scale, fp8 is a type like any other, which the library casts."""
        if weight is None or is_wide_float(weight) or weight.itemsize > 1:
            return False
        return not weight.is_floating_point() or bool(others) or self.scheme.method is not None


def _tensors_in(file: str) -> dict[str, Tensor]:
    if not file.endswith(".safetensors"):
        tensors: dict[str, Tensor] = torch.load(file, "cpu", mmap=zipfile.is_zipfile(file))
        return tensors
    try:
        return safetensors.torch.load_file(file)
    except safetensors.SafetensorError as error:
        raise ValueError(f"tgemm: {file} is damaged: {error}") from None


def _with_side_files(settings: Settings | None, side_file: Callable[[str], str | None]) -> Settings | None:
    for name, method in SIDE_FILES.items():
        if (file := side_file(name)) is None:
            continue
        try:
            side = json.loads(Path(file).read_text(encoding="utf-8"))
            side = {"quant_method": (settings or {}).get("quant_method", method), **side.get("quantization", side)}
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"tgemm: {name} is no dictionary in JSON: {error}") from None
        given = {key: value for key, value in (settings or {}).items() if value is not None}
        for key in given.keys() & _MUST_AGREE:
            if side.get(key) not in (None, given[key]):
                what = f"{key}, the layout's version," if "format" in key else key
                raise ValueError(f"tgemm: {what} is {side[key]!r} in {name} and {given[key]!r} in the config")
        settings = side | given
    return settings


def _is_unused(name: str) -> bool:
    return any(name.removeprefix(f"{stack}_") in published.UNUSED for stack in _STACKS)


def _is_stack(name: str, tensors: dict[str, Tensor]) -> bool:
    is_narrow = name in tensors and not is_wide_float(tensors[name])
    return is_narrow or any(each in tensors for each in (f"{name}_blocks", f"{name}_packed", published.OWN + name))


def _stack(path: str, name: str, tensors: dict[str, Tensor], is_first: bool) -> StoredWeight:
    if published.OWN + name in tensors:
        own = {key: x for key, x in tensors.items() if key.startswith(published.OWN)}
        return StoredWeight(f"{path}.{name}", own, [f"{path}.{key}" for key in (name, *(own if is_first else ()))])
    suffixes = [key.removeprefix(name) for key in tensors if key.startswith(name) and key != f"{name}_bias"]
    named = {_SUFFIXES.get(suffix, suffix[1:]): tensors[name + suffix] for suffix in suffixes}
    return StoredWeight(f"{path}.{name}", named, [f"{path}.{name}{suffix}" for suffix in suffixes])


def _fold_into_next_layer(path: str, tensors: dict[str, Tensor], weights: list[StoredWeight]) -> None:
    """AutoAWQ divides some activations by `scales`. Any other tensor outside a layer is refused."""
    parent, scales = path.rpartition(".")[0], tensors.get("scales", torch.empty(()))
    siblings = [each for each in weights if each.key.rsplit(".", 2)[0] == parent and "qweight" in each.tensors]
    readers = [each for each in siblings if each.tensors["qweight"].shape[:1] == scales.shape]
    if tensors.keys() != {"scales"} or len(readers) != 1:
        raise ValueError(f"tgemm: the checkpoint has {path}.{next(iter(tensors))}, which belongs to none of the layers")
    readers[0].tensors[INPUT_FACTOR] = scales.float().reciprocal()
    readers[0].keys.append(f"{path}.scales")
