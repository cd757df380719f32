"""How a layer takes a state dict, whose tensors may have another form than its own."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_gemm.formats.base import STORED_NAMES, Weight, is_wide_float, refuse_casts
from torch_gemm.formats.published import GROUP_SIZE
from torch_gemm.nn import loading

if TYPE_CHECKING:
    from torch_gemm.nn.linear import Linear

WEIGHT_BUFFERS = STORED_NAMES[1:]


def as_stored(layer: "Linear", tensors: Mapping[str, Any]) -> dict[str, Any]:
    own = loading.with_own_names(tensors)
    if returns_to_floats(layer, own):
        return own
    if regains_precision(layer, own):
        sizes = layer.in_features, len(layer.weight), layer.bias is not None
        return as_stored(type(layer)(*sizes, "meta", layer.input_dtype, precision=layer.released_precision), tensors)
    if "weight" in own and own["weight"].dim() > layer.weight.dim():  # gathered from ColwiseParallel's gated layer
        own = {name: tensor.flatten(0, 1) if tensor.dim() > 1 else tensor for name, tensor in own.items()}
    if "channel_scale" in own and not layer.format.calibrates:
        raise ValueError(f"tgemm: the checkpoint is calibrated, expected a layer in 'fp8' or 'int8', not {layer}")
    # A weight that came later would pass for an uncalibrated one.
    if "channel_scale" in own and "weight" not in own:
        raise ValueError("tgemm: channel_scale comes without its weight. Load all the files as one dictionary")
    own = layer.format.load(own, layer._stored(), layer._dtype)
    refuse_casts(own, dict(layer.named_parameters(recurse=False)))
    if "weight" in own and layer.precision is not None:
        own["weight"] = own["weight"].contiguous()
        marker: Any = layer.format_version if layer.sharded else loading.format_version(own["weight"].device)
        own["format_version"] = marker
    return own


def returns_to_floats(layer: "Linear", tensors: Mapping[str, Any]) -> bool:
    weight = tensors.get("weight")
    is_float = weight is not None and is_wide_float(weight)
    return layer.was_left and is_float and layer.precision is not None and not layer.sharded


def regains_precision(layer: "Linear", tensors: Mapping[str, Any]) -> bool:
    weight = tensors.get("weight")
    return (
        layer.precision is None
        and layer.released_precision is not None
        and weight is not None
        and not is_wide_float(weight)
    )


def take_released_precision(layer: "Linear") -> None:
    layer.precision, layer._dtype = layer.released_precision, layer.input_dtype
    layer._store(layer.format.quantize(layer.weight, None), layer.bias)


def drop_precision(layer: "Linear", weight: Tensor) -> None:
    layer.precision, layer.format_version, layer._fed = None, None, ()
    setattr(layer, GROUP_SIZE, None)
    del layer._parameters[loading.MARKER]
    layer._store(Weight(torch.empty_like(weight, dtype=layer._dtype, device=layer.weight.device)), layer.bias)


def form_of(layer: "Linear") -> list[object]:
    """The buffers that loading may add, drop or replace, even without `assign`."""
    return [layer.channel_scale] if layer.group_size is None else [layer._buffers[name] for name in WEIGHT_BUFFERS]


def make_room_for(layer: "Linear", tensors: Mapping[str, Tensor]) -> None:
    """The layer ends up calibrated exactly if the checkpoint's was, and with its groups, zero points and order."""
    assert layer.weight_scale is not None
    if "channel_scale" not in tensors:
        layer.channel_scale = None
    elif layer.channel_scale is None:
        layer.channel_scale = layer.weight_scale.new_ones(layer.in_features)
    if layer.group_size is None or layer.sharded:
        return
    size = layer.group_size if tensors[GROUP_SIZE].is_meta else int(tensors[GROUP_SIZE])
    if size != layer.group_size:
        layer.group_size, layer.weight_scale = size, None
    for name in WEIGHT_BUFFERS:
        new, old = tensors.get(name), layer._buffers[name]
        if new is None or old is None or (new.shape, new.dtype) != (old.shape, old.dtype):
            setattr(layer, name, None if new is None else torch.empty_like(new, device=layer.weight.device))
